"""The table of routes, and the ASGI application that serves them."""

import contextlib
import functools
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp
from starlette.websockets import WebSocket

from mlxserve.api.dialects import embeddings, models, rerank, tokens
from mlxserve.api.dialects.anthropic import routes as anthropic
from mlxserve.api.dialects.anthropic.replies import error_body as anthropic_error_body
from mlxserve.api.dialects.llama_server import routes as llama_server
from mlxserve.api.dialects.ollama import manage as ollama_manage
from mlxserve.api.dialects.ollama import models as ollama_models
from mlxserve.api.dialects.ollama import presets as ollama_presets
from mlxserve.api.dialects.ollama import routes as ollama
from mlxserve.api.dialects.ollama.replies import error_body as ollama_error_body
from mlxserve.api.dialects.openai import audio, synthesis
from mlxserve.api.dialects.openai import routes as openai
from mlxserve.api.dialects.realtime.connection import serve_socket
from mlxserve.api.dialects.responses import routes as responses
from mlxserve.api.dialects.responses.store import ResponseStore
from mlxserve.api.manage import health, match, rights
from mlxserve.api.manage import models as manage_models
from mlxserve.api.manage import presets as manage_presets
from mlxserve.api.manage import requests as manage_requests
from mlxserve.api.manage import settings as manage_settings
from mlxserve.api.manage import tuning as manage_tuning
from mlxserve.api.markdown import routes as markdown
from mlxserve.api.openapi import describe_routes
from mlxserve.api.server import page
from mlxserve.api.server.access import AccessControl
from mlxserve.api.server.handlers import Handler
from mlxserve.api.server.http import (
    Endpoint,
    ErrorShape,
    HttpCall,
    error_body,
    error_response,
    json_response,
)
from mlxserve.api.server.traffic import AccessLog, Traffic
from mlxserve.protocol.errors import ServeError
from mlxserve.router.library import Library
from mlxserve.router.live_settings import LiveSettings
from mlxserve.router.router import Router
from mlxserve.router.tuning.background import BackgroundTuner


async def openapi(router: Router, call: HttpCall) -> Response:
    """This description of the routes."""
    return json_response(_description())


ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", openai.chat_completions),
    ("POST", "/v1/chat/completions/input_tokens", tokens.input_tokens),
    ("POST", "/v1/completions", openai.completions),
    ("POST", "/v1/responses", responses.create),
    ("POST", "/v1/responses/input_tokens", responses.input_tokens),
    ("POST", "/v1/responses/compact", responses.compact),
    ("GET", "/v1/responses/{id}", responses.retrieve),
    ("GET", "/v1/responses/{id}/input_items", responses.input_items),
    ("DELETE", "/v1/responses/{id}", responses.delete),
    ("POST", "/v1/messages", anthropic.messages),
    ("POST", "/v1/messages/count_tokens", anthropic.count_tokens),
    ("POST", "/v1/embeddings", embeddings.embeddings),
    ("POST", "/v1/rerank", rerank.rerank),
    ("POST", "/v2/rerank", rerank.cohere_rerank),
    # llama-server's other names for /v1/rerank.
    ("POST", "/v1/reranking", rerank.rerank),
    ("POST", "/rerank", rerank.rerank),
    ("POST", "/reranking", rerank.rerank),
    ("POST", "/v1/audio/transcriptions", audio.transcriptions),
    ("POST", "/v1/audio/translations", audio.translations),
    ("POST", "/v1/audio/subtitles", audio.subtitles),
    ("POST", "/v1/audio/speech", synthesis.speech),
    ("GET", "/v1/audio/voices", synthesis.voices),
    ("POST", "/api/chat", ollama.chat),
    ("POST", "/api/generate", ollama.generate),
    ("POST", "/api/embed", ollama.embed),
    ("POST", "/api/embeddings", ollama.embeddings),
    ("GET", "/api/tags", ollama_models.tags),
    ("POST", "/api/show", ollama_models.show),
    ("GET", "/api/ps", ollama_models.ps),
    ("GET", "/api/version", ollama_models.version),
    ("POST", "/api/pull", ollama_manage.pull),
    ("POST", "/api/create", ollama_presets.create),
    ("POST", "/api/copy", ollama_presets.copy),
    ("DELETE", "/api/delete", ollama_manage.delete),
    ("GET", "/v1/models", models.list_models),
    ("GET", "/v1/models/{name:path}", models.get_model),
    ("GET", "/models", models.list_models),
    ("POST", "/models/load", models.load),
    ("POST", "/models/unload", models.unload),
    ("POST", "/models/match", match.match),
    ("GET", "/models/sse", models.watch),
    ("GET", "/models/suggestions", manage_models.suggest),
    ("POST", "/models/search", manage_models.search),
    ("POST", "/models/preview", manage_models.preview),
    ("POST", "/models/pull", manage_models.pull),
    ("POST", "/models/pull/cancel", manage_models.cancel),
    ("GET", "/models/pulls", manage_models.pulls),
    ("POST", "/models/delete", manage_models.delete),
    ("POST", "/models/tune", manage_tuning.start),
    ("POST", "/models/tune/cancel", manage_tuning.cancel),
    ("GET", "/models/tuning", manage_tuning.status),
    ("GET", "/models/settings", manage_settings.read),
    ("POST", "/models/settings", manage_settings.write),
    ("GET", "/requests", manage_requests.in_progress),
    ("POST", "/requests/cancel", manage_requests.cancel),
    ("GET", "/models/presets", manage_presets.read),
    ("POST", "/models/presets", manage_presets.write),
    ("POST", "/models/presets/delete", manage_presets.delete),
    ("GET", "/settings", manage_settings.file_state),
    ("POST", "/settings/apply", manage_settings.apply),
    ("GET", "/access", rights.access),
    ("GET", "/health", health.health),
    ("GET", "/metrics", health.metrics),
    ("GET", "/openapi.json", openapi),
    ("GET", "/props", models.props),
    ("POST", "/tokenize", tokens.tokenize),
    ("POST", "/detokenize", tokens.detokenize),
    ("POST", "/apply-template", tokens.apply_template),
    ("POST", "/ui/markdown", markdown.render),
    ("POST", "/completion", llama_server.completion),
    ("POST", "/completions", llama_server.completion),
    ("POST", "/infill", llama_server.infill),
    # llama-server has these without /v1 too.
    ("POST", "/chat/completions", openai.chat_completions),
    ("POST", "/responses", responses.create),
    ("POST", "/audio/transcriptions", audio.transcriptions),
    ("POST", "/embeddings", embeddings.unversioned_embeddings),
    ("POST", "/embedding", embeddings.unversioned_embeddings),
]


def create_app(router: Router, traffic: Traffic, live_settings: LiveSettings) -> ASGIApp:
    """Build the application: the routes, inside access control, inside the access log."""

    async def realtime(socket: WebSocket) -> None:
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(traffic.socket())
            except ServeError as error:
                await socket.send_denial_response(error_response(error))
            else:
                await serve_socket(router, socket)

    routes: list[BaseRoute] = [
        Route(path, Endpoint(router, handler, traffic, _error_shape(path)), methods=[method])
        for method, path, handler in ROUTES
    ]
    routes.append(WebSocketRoute("/v1/realtime", realtime))
    routes += page.routes()
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.state.traffic = traffic
    app.state.live_settings = live_settings
    app.state.library = Library(router)
    app.state.tuner = BackgroundTuner(router.residency)
    app.state.markdown = markdown.Renderer()
    app.state.responses = ResponseStore(router.settings.response_store_size)
    return AccessLog(AccessControl(app, router.config, _refusal), router)


@functools.cache
def _description() -> dict[str, Any]:
    return describe_routes(ROUTES, _error_shape)


def _refusal(error: ServeError, path: str) -> Response:
    return error_response(error, shape=_error_shape(path))


def _error_shape(path: str) -> ErrorShape:
    """Return the error format of the dialect that a path belongs to."""
    if path.startswith("/api/"):
        return ollama_error_body
    if "/v1/messages" in path:
        return anthropic_error_body
    return error_body


async def _no_such_route(request: HttpRequest, error: Exception) -> Response:
    """Answer a 404 or 405, suggesting a route that differs only in its method or in `/v1`."""
    assert isinstance(error, HTTPException)
    requested = request.url.path
    similar = [
        f"{method} {path}"
        for method, path, _ in ROUTES
        if path in (requested, f"/v1{requested}", requested.removeprefix("/v1"))
    ]
    hint = f"; did you mean {similar[0]}?" if similar else ""
    problem = ServeError(f"no route {request.method} {requested}{hint}")
    return error_response(problem, error.status_code, _error_shape(requested))
