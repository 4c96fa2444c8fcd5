"""Finds a command's model on this user's running server, and sends requests to it there."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import Any

import httpx
import msgspec
import psutil

from mlxserve.api.manage.match import Match, MatchBody
from mlxserve.cli.address import reachable_url
from mlxserve.cli.conversation import encoded
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError, Wording, describe
from mlxserve.router.process import spawn
from mlxserve.settings.declared import flag_name
from mlxserve.settings.sources import Config

# A server that cannot match a model in this long is no quicker than a copy of one's own.
_MATCH_SECONDS = 10


class ServedModel:
    """A model behind the HTTP API, under the name that the server has for it."""

    def __init__(
        self,
        url: str,
        key: str | None,
        name: str,
        max_batch: int,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.max_batch = max_batch
        self._name = name
        self._client = _client(url, key, transport)

    async def post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        return await self._client.post(path, content=self._encoded(body))

    @contextlib.asynccontextmanager
    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[httpx.Response]:
        """Like `post`, but the reply is not read yet, and a refusal is raised."""
        async with self._client.stream("POST", path, content=self._encoded(body)) as response:
            if not response.is_success:
                await response.aread()
                raise error_in(response.json())
            yield response

    async def call(self, path: str, body: dict[str, Any]) -> None:
        """Send a request whose reply says only whether it succeeded."""
        async with self.stream(path, body) as response:
            await response.aread()

    async def aclose(self) -> None:
        await self._client.aclose()

    def _encoded(self, body: dict[str, Any]) -> bytes:
        return encoded(body | {"model": self._name})


async def find_served(config: Config, entry: Entry) -> ServedModel | None:
    """The model on a running server, if that has the same checkpoint and the same settings."""
    settings = config.settings()
    if (url := _own_listener(settings.port)) is None:
        return None
    try:
        async with _client(url, settings.api_key) as client:
            body = msgspec.json.encode(MatchBody.of(entry, config))
            response = await client.post("/models/match", content=body, timeout=_MATCH_SECONDS)
        if not response.is_success:
            raise error_in(response.json())
    except (httpx.HTTPError, ServeError) as error:
        note(f"Not using the server at {url}: {describe(error)}")
        return None
    match = msgspec.json.decode(response.content, type=Match)
    if match.differs:
        flags = ", ".join(map(flag_name, match.differs))
        note(f"Not using the server at {url}: its {match.model} differs in {flags}")
        return None
    note(f"Using the server at {url}")
    spawn.end_unused()
    return ServedModel(url, settings.api_key, match.model, match.max_batch)


def _own_listener(port: int) -> str | None:
    """The URL at which an mlxserve of this user's listens on the port, if one does.

    Nobody asked for a server here, so a prompt must not go to whatever else may hold the port.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real != os.getuid():
                continue
            if not any(PurePath(word).name == "mlxserve" for word in process.cmdline()):
                continue
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                    return reachable_url(connection.laddr.ip, port)
    return None


def error_in(reply: dict[str, Any]) -> ServeError:
    """The error that a reply holds, in OpenAI's format or in Anthropic's, which has no code."""
    error = reply["error"]
    wording = msgspec.convert(error.get("wording"), Wording | None)
    fault = Fault(error.get("code", Fault.INVALID))
    return ServeError(wording or error["message"], fault, error.get("param"))


def _client(
    url: str, key: str | None, transport: httpx.AsyncBaseTransport | None = None
) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url,
        headers={b"authorization": f"Bearer {key}".encode()} if key else {},
        transport=transport,
        # A load or a prefill can take minutes, and the server has limits of its own.
        timeout=None,
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
    )
