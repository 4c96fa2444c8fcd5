"""The client of the HTTP API, for the commands and the benchmark.

It asks no more of a server than OpenAI's conventions, since the benchmark measures others too.
"""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import httpx
import msgspec
from websockets.exceptions import WebSocketException

from mlxserve.protocol.errors import Fault, ServeError, Wording, plain_cause

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

Json = dict[str, Any]

_CONNECT_SECONDS = 10
_MAX_QUOTED_CHARACTERS = 400


class NoAnswer(ServeError):
    """The server could not be reached, or its answer broke off. `__cause__` says how."""

    @property
    def is_absent(self) -> bool:
        """Whether nothing listens at the address."""
        return isinstance(self.__cause__, httpx.ConnectError)


class ForeignAnswer(ServeError):
    """What answered does not follow the API's conventions."""


class ApiClient:
    """Sends requests to one server, and raises its refusals as ServeError.

    With `model`, every body names that model. There is no `timeout` by default, since a load or a
    prefill can take minutes and the server has limits of its own.
    """

    def __init__(
        self, url: str, key: str | None, model: str | None = None, timeout: float | None = None
    ) -> None:
        self.url = url
        self.model = model
        self._authorization = {"authorization": f"Bearer {key}"} if key else {}
        with self._connection_errors():
            self.http = httpx.AsyncClient(
                base_url=url,
                headers=httpx.Headers(self._authorization, encoding="utf-8"),
                timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
                limits=httpx.Limits(max_connections=None),
                # A proxy that is meant for the internet cannot reach this machine's ports.
                trust_env=False,
                # Loading the certificates is slow, and plain HTTP never uses them.
                verify=not url.startswith("http://"),
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.http.aclose()

    async def get(self, path: str) -> Any:
        """The JSON at a path."""
        return _json(await self._checked("GET", path))

    async def get_text(self, path: str) -> str:
        return (await self._checked("GET", path)).text

    async def post(self, path: str, body: Json) -> Any:
        """Send a JSON body, and return the JSON of the reply."""
        return _json(await self._checked("POST", path, **self._json_content(body)))

    async def post_unchecked(self, path: str, body: Json) -> httpx.Response:
        """Like `post`, but it returns the response, whatever its status."""
        with self._connection_errors():
            return await self.http.post(path, **self._json_content(body))

    async def post_form(self, path: str, fields: Json, file: Path | bytes | str) -> httpx.Response:
        """Send a multipart form, whose `file` is a path or a WAV to upload, or else a URL."""
        data = self._named(fields)
        if isinstance(file, str):
            return await self._checked("POST", path, data=data, files={"file": (None, file)})
        if isinstance(file, bytes):
            files = {"file": ("recording.wav", file)}
            return await self._checked("POST", path, data=data, files=files)
        with file.open("rb") as upload:
            return await self._checked("POST", path, data=data, files={"file": upload})

    @contextlib.asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator["ApiSocket"]:
        """Open a WebSocket, with the model in its query."""
        # Imported late, since few commands need it.
        from websockets.asyncio.client import connect

        url = self.http.base_url.join(path).copy_with(params=self._named({}))
        address = "ws" + str(url).removeprefix("http")
        # No pings, since a server that is far behind the audio does not answer them.
        with _socket_errors(self.url):
            link = await connect(
                address, additional_headers=self._authorization, proxy=None, ping_interval=None
            )
        async with link:
            yield ApiSocket(link, self.url)

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """Send a JSON body, and yield the JSON of each server-sent event of the reply."""
        async with self.open_stream(path, body) as response:
            async for payload in _event_payloads(response.aiter_bytes()):
                event = json.loads(payload)
                if event.get("error"):
                    raise _error(event["error"], Fault.INTERNAL)
                yield event

    @contextlib.asynccontextmanager
    async def open_stream(self, path: str, body: Json) -> AsyncIterator[httpx.Response]:
        """Send a JSON body, and give the response before its content is read."""
        with self._connection_errors():
            async with self.http.stream("POST", path, **self._json_content(body)) as response:
                if not response.is_success:
                    await response.aread()
                    raise error_in(response)
                yield response

    async def _checked(self, method: str, path: str, **content: Any) -> httpx.Response:
        with self._connection_errors():
            response = await self.http.request(method, path, **content)
        if not response.is_success:
            raise error_in(response)
        return response

    def _named(self, body: Json) -> Json:
        return body | {"model": self.model} if self.model else body

    def _json_content(self, body: Json) -> dict[str, Any]:
        headers = {"content-type": "application/json"}
        return {"content": encode_body(self._named(body)), "headers": headers}

    @contextlib.contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise NoAnswer(f"no answer from {self.url} ({plain_cause(error)})") from error


class ApiSocket:
    """A WebSocket that carries events in JSON."""

    def __init__(self, link: "ClientConnection", url: str) -> None:
        self._link = link
        self._url = url

    async def send(self, event: Json) -> None:
        with _socket_errors(self._url):
            await self._link.send(encode_body(event), text=True)

    async def receive(self) -> Json:
        """The next event. One that holds an error is raised."""
        with _socket_errors(self._url):
            event: Json = json.loads(await self._link.recv())
        if event.get("error"):
            raise _error(event["error"], Fault.INVALID)
        return event


@contextlib.contextmanager
def _socket_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, WebSocketException) as error:
        raise NoAnswer(f"no answer from {url} ({plain_cause(error)})") from error


def encode_body(body: Json) -> bytes:
    """Encode a body as JSON in UTF-8.

    Input that was not UTF-8 reaches us as lone surrogates, which JSON may not hold, so they are
    replaced.
    """
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def error_in(response: httpx.Response) -> ServeError:
    """The error that a refusal holds, in OpenAI's format or in Anthropic's."""
    fault = Fault.UNAVAILABLE if response.status_code == 503 else Fault.INVALID
    try:
        return _error(response.json()["error"], fault)
    except (ValueError, TypeError, KeyError):
        quoted = response.text[:_MAX_QUOTED_CHARACTERS]
        return ForeignAnswer(f"the server answered {response.status_code}: {quoted}", fault)


def _error(error: Any, default_fault: Fault) -> ServeError:
    """Make an exception of a reply's `error`. Other servers' have other codes, or are only text."""
    if not isinstance(error, dict) or "message" not in error:
        return ForeignAnswer(f"the server failed: {error}", default_fault)
    try:
        fault = Fault(error["code"])
    except (KeyError, ValueError):
        fault = default_fault
    wording = msgspec.convert(error.get("wording"), Wording | None)
    return ServeError(wording or str(error["message"]), fault, error.get("param"))


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        raise ForeignAnswer(f"{response.url} did not answer in JSON") from None


async def _event_payloads(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event, apart from OpenAI's closing [DONE].

    Lines are split as bytes. httpx's `aiter_lines` also splits at characters that an answer may
    hold, such as U+2028.
    """
    unfinished = b""
    async for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            payload = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and payload != b"[DONE]":
                yield payload
