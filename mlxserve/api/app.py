"""The table of routes."""

import functools
from collections import Counter

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute

from mlxserve.api import models, tokens
from mlxserve.api.http import Endpoint, Handler, error_response
from mlxserve.api.openai import audio
from mlxserve.api.openai import routes as openai
from mlxserve.api.realtime.connection import converse
from mlxserve.core.errors import ServeError
from mlxserve.router.router import Router

ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", openai.chat_completions),
    ("POST", "/v1/chat/completions/input_tokens", tokens.input_tokens),
    ("POST", "/v1/completions", openai.completions),
    ("POST", "/v1/audio/transcriptions", audio.transcriptions),
    ("POST", "/v1/audio/translations", audio.translations),
    ("GET", "/v1/models", models.list_models),
    ("GET", "/v1/models/{name:path}", models.get_model),
    ("GET", "/models", models.list_models),
    ("POST", "/models/load", models.load),
    ("POST", "/models/unload", models.unload),
    ("GET", "/models/sse", models.watch),
    ("GET", "/health", models.health),
    ("GET", "/props", models.props),
    ("POST", "/tokenize", tokens.tokenize),
    ("POST", "/detokenize", tokens.detokenize),
    ("POST", "/apply-template", tokens.apply_template),
]


def create_app(router: Router) -> Starlette:
    statuses: Counter[int] = Counter()
    routes: list[BaseRoute] = [
        Route(path, Endpoint(router, handler, statuses), methods=[method])
        for method, path, handler in ROUTES
    ]
    routes.append(WebSocketRoute("/v1/realtime", functools.partial(converse, router)))
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.state.statuses = statuses
    return app


async def _no_such_route(request: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = request.url.path
    near = [f"{method} {path}" for method, path, _ in ROUTES if path in (asked, f"/v1{asked}")]
    hint = f"; did you mean {near[0]}?" if near else ""
    return error_response(ServeError(f"no route {request.method} {asked}{hint}"), error.status_code)
