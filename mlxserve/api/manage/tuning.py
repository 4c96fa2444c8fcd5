"""The routes with which the owner tunes a model from the page."""

from typing import Annotated

import msgspec
from starlette.responses import Response

from mlxserve.api.manage.models import NameBody
from mlxserve.api.manage.rights import UNLOCK
from mlxserve.api.server.access import is_owner
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.tuning import DEFAULT_SECONDS
from mlxserve.router.router import Router
from mlxserve.router.tuning.background import BackgroundTuner


class TuneBody(NameBody):
    """The body of POST /models/tune."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = DEFAULT_SECONDS


def _require_owner(router: Router, call: HttpCall) -> None:
    if not is_owner(call.scope):
        raise ServeError(f"only the owner may tune a model: {UNLOCK}", Fault.FORBIDDEN)


@guarded_by(_require_owner)
async def start(router: Router, call: HttpCall, body: TuneBody) -> Response:
    """Begin a tuning, which goes on after the reply."""
    tuner = _tuner(call)
    entry = (await router.registry.find(body.model)).served_by
    tuner.start(entry, entry.settings(router.config), body.seconds)
    return json_response({"tuning": tuner.status}, 202)


@guarded_by(_require_owner)
async def status(router: Router, call: HttpCall) -> Response:
    """Get the progress of the tuning, or the result of the last one."""
    return json_response({"tuning": _tuner(call).status})


@guarded_by(_require_owner)
async def cancel(router: Router, call: HttpCall) -> Response:
    """Stop the tuning, which leaves the old result in place."""
    await _tuner(call).cancel()
    return json_response({"success": True})


def _tuner(call: HttpCall) -> BackgroundTuner:
    tuner: BackgroundTuner = call.app.state.tuner
    return tuner
