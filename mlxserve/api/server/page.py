"""Serves the web page: the files of mlxserve/ui, which hold no secret and so need no key."""

import hashlib
from pathlib import Path

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parents[2] / "ui"
# The system's MIME table is not used: some call a script plain text, which browsers refuse.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Trusted Types are required and none can be made, so no string can be inserted as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    # Always revalidate, so that an upgrade never leaves a browser with old and new modules mixed.
    "cache-control": "no-cache",
}

# By URL path. A request only picks from this table, and never names a file.
FILES = {"/": _FOLDER / "index.html"} | {
    f"/ui/{file.relative_to(_FOLDER).as_posix()}": file
    for file in sorted(_FOLDER.rglob("*"))
    if file.suffix in _TYPES and file.suffix != ".html"
}


def routes() -> list[Route]:
    return [_route(path, file) for path, file in FILES.items()]


def _route(path: str, file: Path) -> Route:
    content = file.read_bytes()
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}

    async def serve(request: HttpRequest) -> Response:
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[file.suffix])

    return Route(path, serve, methods=["GET"])
