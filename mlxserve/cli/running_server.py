"""Reaches a server that is already running: to manage it, or to use a model that it has."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

import msgspec
import psutil

from mlxserve import __version__
from mlxserve.api.http_client import ApiClient, ForeignAnswer, Json, NoAnswer
from mlxserve.api.server.ports import reachable_url
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.router.process import spawn
from mlxserve.settings.declared import Settings, flag_name
from mlxserve.settings.sources import Config
from mlxserve.system.machine import is_localhost, is_own_address, parse_address
from mlxserve.system.owner import ensure_token, read_token

T = TypeVar("T")

_LIST_SECONDS = 30
# A server that cannot match a model in this long is no quicker than a copy of one's own.
_MATCH_SECONDS = 10


class RunningServer:
    """The server at --host and --port. Each failure to reach it becomes advice."""

    def __init__(self, settings: Settings) -> None:
        self.url = reachable_url(settings.host, settings.port)
        self._settings = settings
        self._key = settings.api_key

    def models(self) -> list[Json]:
        """The objects of GET /models."""
        reply = self._call(lambda client: client.get("/models"), _LIST_SECONDS)
        with contextlib.suppress(TypeError, KeyError):
            models: list[Json] = reply["data"]
            if all(model["owned_by"] == "mlxserve" for model in models):
                return models
        raise self._not_ours_error()

    def unload(self, name: str) -> None:
        # No timeout: the server waits for the model's requests, and has a limit of its own.
        self._call(lambda client: client.post("/models/unload", {"model": name}), None)

    def requests(self) -> list[Json]:
        """The requests in progress: all of them if the server is this user's."""
        listed: list[Json] = self._call_as_owner(lambda client: client.get("/requests"))["data"]
        return listed

    def cancel(self, ids: list[str]) -> dict[str, str]:
        """Cancel these requests. Returns the server's words for each that is not in progress."""

        async def cancel_each(client: ApiClient) -> dict[str, str]:
            missing = {}
            for request_id in ids:
                try:
                    await client.post("/requests/cancel", {"id": request_id})
                except ServeError as error:
                    if error.fault is not Fault.NOT_FOUND:
                        raise
                    # One that has just ended must not keep the others running.
                    missing[request_id] = error.message
            return missing

        return self._call_as_owner(cancel_each)

    def require_ours(self) -> None:
        """Raise unless mlxserve is what answers. Its page is public, so no key is sent."""
        page = self._call(lambda client: client.get_text("/"), _LIST_SECONDS, sends_key=False)
        if "<title>mlxserve</title>" not in page:
            raise self._not_ours_error()

    def _call_as_owner(self, send: Callable[[ApiClient], Awaitable[T]]) -> T:
        """Like `_call`, with the owner's token if this user's own process has the port."""

        async def send_with_token(url: str, token: str) -> T:
            async with ApiClient(url, token, timeout=_LIST_SECONDS) as client:
                return await send(client)

        url = token = None
        if _is_this_machine(self._settings.host):
            url = _own_listener(self._settings.port)
        if url:
            # With nowhere to keep a token, this user still sees their own requests.
            with contextlib.suppress(ServeError):
                token = ensure_token()
        if url and token:
            try:
                return asyncio.run(send_with_token(url, token))
            except ServeError as error:
                # It may have another home folder, and so another token. `_call` words the rest.
                is_refused = error.fault is Fault.UNAUTHORIZED
                is_unanswered = isinstance(error, NoAnswer | ForeignAnswer) or _lacks_route(error)
                if not (is_refused or is_unanswered):
                    raise
        return self._call(send, _LIST_SECONDS)

    def _call(
        self,
        send: Callable[[ApiClient], Awaitable[T]],
        timeout: float | None,
        sends_key: bool = True,
    ) -> T:
        async def connect_and_send() -> T:
            key = self._key if sends_key else None
            try:
                async with ApiClient(self.url, key, timeout=timeout) as client:
                    return await send(client)
            except ServeError as error:
                if key or not _wants_named_key(error) or not _is_this_machine(self._settings.host):
                    raise
                own_url = _own_listener(self._settings.port)
                if own_url is None:
                    raise
            async with ApiClient(own_url, read_token(), timeout=timeout) as client:
                return await send(client)

        try:
            return asyncio.run(connect_and_send())
        except NoAnswer as error:
            if error.is_absent:
                raise ServeError(
                    f"no server is running at {self.url}: start one with `mlxserve serve`, "
                    "or name yours with --host and --port"
                ) from None
            raise ServeError(f"{error.message}: check --host and --port") from None
        except ForeignAnswer:
            raise self._not_ours_error() from None
        except ServeError as error:
            if _lacks_route(error):
                self.require_ours()
                raise _outdated_error(self.url) from None
            if error.fault is not Fault.UNAUTHORIZED:
                raise
            problem = "refused that key" if self._key else "needs its key"
            raise ServeError(f"the server at {self.url} {problem}: set MLXSERVE_API_KEY") from None

    def _not_ours_error(self) -> ServeError:
        return ServeError(f"what answers at {self.url} is not mlxserve: name yours with --port")


def in_memory(models: list[Json]) -> list[Json]:
    """The models in any state but unloaded, without the adapters and presets that they serve."""
    own = [model for model in models if model.get("served_by") in (None, model["id"])]
    return [model for model in own if model["status"]["value"] != "unloaded"]


@dataclass(frozen=True)
class ServedModel:
    """A command's model on a server, under the name that the server has for it."""

    url: str
    key: str | None
    name: str
    max_batch: int

    def connect(self) -> ApiClient:
        return ApiClient(self.url, self.key, self.name)


async def find_served(config: Config, entry: Entry) -> ServedModel | None:
    """The model on this user's server, if that has the same checkpoint and the same settings."""
    # Imported late, since it brings in the whole router, which `ps` and `stop` do not need.
    from mlxserve.api.manage.match import Match, MatchBody

    settings = config.settings()
    url = _own_listener(settings.port)
    if url is None:
        return None

    async def ask(key: str | None) -> Match:
        async with ApiClient(url, key, timeout=_MATCH_SECONDS) as client:
            body = msgspec.to_builtins(MatchBody.of(entry, config))
            return msgspec.convert(await client.post("/models/match", body), Match)

    key = settings.api_key
    try:
        try:
            match = await ask(key)
        except ServeError as error:
            if key or not _wants_named_key(error):
                raise
            key = read_token()
            match = await ask(key)
    except ServeError as error:
        note(f"Not using the server at {url}: {describe(error)}")
        return None
    if match.differs:
        flags = ", ".join(map(flag_name, match.differs))
        note(f"Not using the server at {url}: its {match.model} differs in {flags}")
        return None
    note(f"Using the server at {url}")
    spawn.end_unused()
    return ServedModel(url, key, match.model, match.max_batch)


def apply_settings_now(config: Config) -> bool:
    """Have this user's server apply the settings file, or raise why it cannot.

    Returns False if no server that reads this file was found at --port.
    """
    url = _own_listener(config.settings().port)
    if url is None or config.path is None:
        return False

    async def apply() -> Json:
        async with ApiClient(url, read_token(), timeout=_LIST_SECONDS) as client:
            state: Json = await client.post("/settings/apply", {})
            return state

    try:
        state = asyncio.run(apply())
    except ServeError as error:
        if _lacks_route(error):
            raise _outdated_error(url) from None
        return False
    if Path(state["file"]).resolve() != config.path.resolve():
        return False
    if state["error"]:
        raise ServeError(state["error"])
    return True


def _lacks_route(error: ServeError) -> bool:
    return error.message.startswith("no route ")


def _outdated_error(url: str) -> ServeError:
    """The error for a server that was started before an upgrade, and still runs the old code."""
    return ServeError(
        f"the server at {url} runs an older mlxserve than this command ({__version__}): restart "
        "it, with `mlxserve service restart` if it is the service"
    )


def _wants_named_key(error: ServeError) -> bool:
    """Whether a server with [keys] has refused. Its owner needs none, and sends the token."""
    return error.fault is Fault.UNAUTHORIZED and error.field == "keys"


def _is_this_machine(host: str) -> bool:
    address = parse_address(host)
    if address is None:
        return is_localhost(host)
    return address.is_unspecified or is_own_address(address)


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
