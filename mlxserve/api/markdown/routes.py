"""POST /ui/markdown, and the process that renders for it.

Rendering is pure Python on text that a model wrote. On a thread it would hold the interpreter's
lock against every stream, and a regular expression that backtracks could not be stopped.
"""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import msgspec
from starlette.responses import Response

from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.router.router import Router


class MarkdownBody(msgspec.Struct):
    """The body of /ui/markdown."""

    text: Annotated[str, msgspec.Meta(max_length=1_000_000)]


class Renderer:
    """The rendering process, started on demand. It takes and gives one line of JSON at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._process: subprocess.Popen[bytes] | None = None

    async def render(self, text: str) -> bytes:
        """Return the reply's JSON, or nothing if the text is too costly to render."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, text)

    def _exchange(self, text: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mlxserve.api.markdown"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Ctrl-C belongs to the front. The process ends when its input closes.
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(text) + b"\n")
            self._process.stdin.flush()
        reply: bytes = self._process.stdout.readline()
        if not reply.endswith(b"\n"):
            self._process.communicate()
            return b""
        return reply.strip()


async def render(router: Router, call: HttpCall, body: MarkdownBody) -> Response:
    """Render Markdown as a tree of elements, for the web page."""
    renderer: Renderer = call.app.state.markdown
    text = body.text
    if reply := await renderer.render(text):
        return Response(reply, media_type="application/json")
    return json_response({"blocks": [{"line": 0, "node": ["p", {"class": "plain"}, text]}]})
