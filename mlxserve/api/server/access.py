"""Access control: checks of the Host and Origin headers, CORS, keys and the owner's token.

Listening on loopback is not enough, since any web page can reach a port on this machine, by address
or by DNS rebinding.
"""

import fnmatch
from collections.abc import Callable, Iterable
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.api.server import page
from mlxserve.api.server.client import identify, identify_person
from mlxserve.api.server.key import authenticate
from mlxserve.api.server.revocation import Revocable
from mlxserve.protocol.client import CLIENT, PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.sources import Config
from mlxserve.system.machine import is_localhost, is_own_name, parse_address

_DESKTOP_SCHEMES = ("app", "tauri", "vscode-file", "vscode-webview")
# A browser cannot give a socket a header, so OpenAI's clients offer the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
_IS_OWNER = "mlxserve.is_owner"


class AccessControl:
    """ASGI middleware that refuses a bad host, origin or key, and answers CORS preflights.

    It also identifies the client of each request.
    """

    def __init__(
        self, app: ASGIApp, config: Config, refusal: Callable[[ServeError, str], ASGIApp]
    ) -> None:
        self._app = app
        self._refusal = refusal
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        key = None
        # A connection's next request may inherit the context of its last.
        PERSON.set(None)
        try:
            self._check_host(headers.get("host"))
            site = ""
            if origin := headers.get("origin"):
                if _is_other_site(origin, headers.get("host", "")):
                    self._check_site(origin)
                    site = origin.lower()
                send = _with_cors_headers(origin, send)
            elif headers.get("sec-fetch-site") == "cross-site" and scope["query_string"]:
                # A page's images and links carry no origin, and could have a model loaded.
                raise ServeError("a page sent this with no `Origin` to check", Fault.FORBIDDEN)
            if scope.get("method") == "OPTIONS" and "access-control-request-method" in headers:
                app = _preflight(headers)
            elif not _is_public(scope):
                others = _subprotocol_keys(scope.get("subprotocols") or [])
                scope[_IS_OWNER], key = authenticate(self._config, headers, others)
            if key:
                PERSON.set(key.name)
                CLIENT.set(identify_person(key.name))
                app = Revocable(app, self._config, key, self._refusal)
            else:
                CLIENT.set(self._identify(scope, headers, site))
        except ServeError as error:
            app = self._refusal(error, scope["path"])
        await app(scope, receive, send)

    def _check_host(self, host: str | None) -> None:
        """Refuse a host name that is not this machine's, which is how DNS rebinding shows."""
        name = _hostname(f"//{host}")
        settings = self._config.settings()
        allowed = (settings.host, *settings.allowed_host)
        if host and not (parse_address(name) or _matches(name, allowed) or is_own_name(name)):
            shown = (name or host)[:200]
            message = f"the host {shown!r} is not allowed: add --allowed-host {shown}"
            raise ServeError(message, Fault.FORBIDDEN)

    def _check_site(self, origin: str) -> None:
        """Refuse another site's page, unless --cors-origin allows it."""
        allowed = (pattern.rstrip("/") for pattern in self._config.settings().cors_origin)
        if not _matches(origin, allowed):
            message = (
                f"the origin {origin[:200]!r} is not allowed: add --cors-origin {origin[:200]}"
            )
            raise ServeError(message, Fault.FORBIDDEN)

    def _identify(self, scope: Scope, headers: Headers, site: str) -> str:
        peer = scope["client"][0] if scope.get("client") else "unknown"
        host = _hostname(f"//{headers.get('host', '')}")
        return identify(self._config.settings(), peer, headers.items(), host, site)


def _is_other_site(origin: str, host: str) -> bool:
    """Whether an origin is none of a loopback page, our own page and a desktop app."""
    scheme, _, authority = origin.lower().partition("://")
    if scheme not in ("http", "https"):
        return scheme not in _DESKTOP_SCHEMES
    name = _hostname(origin)
    address = parse_address(name)
    is_loopback = address.is_loopback if address else is_localhost(name)
    return not is_loopback and authority != host.lower()


def is_owner(scope: Scope) -> bool:
    """Whether a request that was admitted came with the owner's token."""
    return bool(scope.get(_IS_OWNER))


def _is_public(scope: Scope) -> bool:
    """Whether a request needs no key: a plain /health, or the page, which asks for the key."""
    if scope["path"] in page.FILES:
        return scope.get("method") in ("GET", "HEAD")
    return scope["path"] == "/health" and not scope["query_string"]


def _subprotocol_keys(protocols: list[str]) -> list[str]:
    """Return the keys that a WebSocket's subprotocols may hold."""
    named = [protocol.removeprefix(_KEY_PROTOCOL) for protocol in protocols]
    # A subprotocol cannot hold `=` or `/`, so such a key comes percent-encoded.
    return [*named, *(unquote(key, "latin-1") for key in named)]


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _matches(text: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(text.lower(), pattern.lower()) for pattern in patterns)


def _preflight(headers: Headers) -> Response:
    granted = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=granted)


def _with_cors_headers(origin: str, send: Send) -> Send:
    added = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"*"),
        (b"vary", b"origin"),
    ]

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_with_headers
