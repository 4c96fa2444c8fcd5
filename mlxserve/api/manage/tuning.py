"""The routes with which the owner tunes a model from the page."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from mlxserve.api.manage.models import NameBody
from mlxserve.api.manage.rights import UNLOCK
from mlxserve.api.server.access import is_owner
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.tuning import DEFAULT_SECONDS
from mlxserve.router.router import Router
from mlxserve.router.tuning.background import BackgroundTuner


class TuneBody(NameBody):
    """The body of POST /models/tune."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = DEFAULT_SECONDS


async def start(router: Router, call: HttpCall) -> Response:
    """POST /models/tune: begin a tuning, which goes on after the reply."""
    tuner = _tuner_for(call)
    body = await call.decoded(TuneBody)
    entry = await router.registry.find(body.model)
    tuner.start(entry, entry.settings(router.config), body.seconds)
    return json_response({"tuning": tuner.status}, 202)


async def status(router: Router, call: HttpCall) -> Response:
    """GET /models/tuning: the progress of the tuning, or the result of the last one."""
    tuner = _tuner_for(call)
    return json_response({"tuning": tuner.status})


async def cancel(router: Router, call: HttpCall) -> Response:
    """POST /models/tune/cancel: stop the tuning, which leaves the old result in place."""
    tuner = _tuner_for(call)
    await tuner.cancel()
    return json_response({"success": True})


def _tuner_for(call: HttpCall) -> BackgroundTuner:
    """The server's tuner, if this client is the owner."""
    if not is_owner(call.scope):
        raise ServeError(f"only the owner may tune a model: {UNLOCK}", Fault.FORBIDDEN)
    tuner: BackgroundTuner = call.app.state.tuner
    return tuner
