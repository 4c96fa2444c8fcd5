"""`mlxserve serve`."""

import argparse
import asyncio
import contextlib
import errno
import ipaddress
import logging
import signal
import socket
import time
from importlib.util import find_spec
from types import FrameType

import uvicorn

from mlxserve.api import connections
from mlxserve.api.app import create_app
from mlxserve.api.traffic import Traffic
from mlxserve.cli.resolve import resolve_model, resolve_transcriber, with_draft_folders
from mlxserve.cli.welcome import welcome
from mlxserve.core.config import Config
from mlxserve.core.disk_cache import DiskCacheFolder
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.entry import Entry
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.loader import MediaLoader
from mlxserve.router.resident import State
from mlxserve.router.router import Router

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 3600
_GRPC_MODULES = ("grpc", "grpc_health", "grpc_reflection")


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    check_settings(settings)
    # Before any download, so that a port in use fails at once.
    with listen(settings.host, settings.port) as listener:
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who can reach this machine can use this server: set --api-key")
        only = resolve_model(settings) if settings.model else None
        asyncio.run(_serve(listener, router_for(config, only)))


def check_settings(settings: Settings) -> None:
    if settings.grpc_port is not None:
        require_grpc("--grpc-port")
    for name in ("hostfile", "adapter"):
        if getattr(settings, name) and not settings.model:
            raise ServeError(
                f"--{name} is for one model: add -m, or set it in that model's section"
            )


def require_grpc(user: str) -> None:
    if not all(map(find_spec, _GRPC_MODULES)):
        raise ServeError(f"{user} needs the `grpc` extra: in the clone, uv tool install '.[grpc]'")


def router_for(config: Config, only: Entry | None) -> Router:
    settings = config.settings()
    allowlist = Allowlist(settings.video_dir_allowlist)
    for warning in allowlist.warnings:
        log.warning("%s", warning)
    return Router(
        with_draft_folders(config),
        MediaLoader(settings, allowlist),
        only,
        resolve_transcriber(settings),
    )


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ServeError(f"port {port} is in use: choose another with --port") from None
        raise ServeError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    def __init__(self, router: Router) -> None:
        self.traffic = Traffic(router.settings)
        # What listens beside it, and stops with it.
        self.beside = contextlib.AsyncExitStack()
        self._draining_wanted = False
        connections.allow_many()
        super().__init__(
            uvicorn.Config(
                create_app(router, self.traffic),
                **connections.protocols(router.settings.client_timeout),
                proxy_headers=False,
                lifespan="off",
                # An append of 15 MiB, in base64.
                ws_max_size=21 * 2**20,
                # A sender that is being slowed has its pongs waiting behind its sound.
                ws_ping_interval=None,
                ws_per_message_deflate=False,
                log_config=None,
                access_log=False,
                # Longer than clients keep an idle connection, so none is closed as they reuse it.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=5,
            )
        )
        self._router = router

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C, or a second signal, does not wait."""
        self._draining_wanted = sig == signal.SIGTERM and not self.should_exit
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.traffic.draining = True
        deadline = time.monotonic() + self._router.settings.drain_timeout
        while self._draining_wanted and self.traffic.requests and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        # First, so that open streams end with an error event and are not waited for.
        await self._router.close()
        await self.beside.aclose()
        with contextlib.suppress(OSError):
            DiskCacheFolder(self._router.settings).prune()
        await super().shutdown(sockets)


async def _serve(listener: socket.socket, router: Router) -> None:
    server = Server(router)
    host, port = listener.getsockname()[:2]
    if (grpc_port := router.settings.grpc_port) is not None:
        from mlxserve.api.openengine.server import serving

        grpc = serving(router, server.traffic, host, grpc_port)
        log.info("OpenEngine over gRPC is on %s", await server.beside.enter_async_context(grpc))
    tending = asyncio.create_task(_tend(router, host, port))
    pruning = asyncio.create_task(_prune(DiskCacheFolder(router.settings)))

    def stop_if_failed(task: asyncio.Task[None]) -> None:
        server.should_exit |= not task.cancelled() and task.exception() is not None

    tending.add_done_callback(stop_if_failed)
    try:
        await server.serve([listener])
        if tending.done():
            tending.result()
    finally:
        tending.cancel()
        pruning.cancel()
        await router.close()


async def _prune(folder: DiskCacheFolder) -> None:
    """Prompts must expire even while no model is writing any."""
    while True:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(folder.prune)
        await asyncio.sleep(_PRUNE_SECONDS)


async def _tend(router: Router, host: str, port: int) -> None:
    """Log each change of a model's state, and reload a pinned one whose worker has died.

    With -m, /health fails until then, so a load balancer would never send a request that does.
    """
    reloads: dict[str, asyncio.Task[None]] = {}
    loaded: set[str] = set()
    with router.status.watch() as changes, contextlib.ExitStack() as stack:
        await _start(router, host, port)
        stack.callback(lambda: [task.cancel() for task in reloads.values()])
        preloading = asyncio.create_task(_preload(router))
        stack.callback(preloading.cancel)
        while status := await changes.get():
            entry, died = status.entry, status.state is State.UNLOADED and status.failure
            if died:
                log.warning("%s", status.failure)
            else:
                log.info("%s: %s", entry.id, status.state)
            pinned = entry is router.only or entry.settings(router.config).pin
            if died and pinned and entry.id in loaded:
                reloads[entry.id] = asyncio.create_task(_reload(router, entry))
            (loaded.add if status.state is State.LOADED else loaded.discard)(entry.id)


async def _reload(router: Router, entry: Entry) -> None:
    while router.status.of(entry).failure:
        try:
            await router.workers.load(entry)
        except ServeError as error:
            if error.fault not in (Fault.UNAVAILABLE, Fault.INTERNAL):
                return
            await asyncio.sleep(error.retry_seconds)


async def _preload(router: Router) -> None:
    for entry in (await router.registry.rescan()).entries:
        if entry.settings(router.config).preload:
            try:
                await router.workers.load(entry)
            except ServeError as error:
                log.warning("%s was not preloaded: %s", entry.id, error)


async def _start(router: Router, host: str, port: int) -> None:
    if router.settings.disk_cache_size != 0:
        where = DiskCacheFolder(router.settings).path
        log.info("Prompts are cached in %s for a week; `mlxserve cache clear` empties it", where)
    catalog = await router.registry.rescan()
    for warning in catalog.warnings:
        log.warning("%s", warning)
    log.info("%s", welcome(catalog.entries, host, port, bool(router.settings.api_key)))
    if router.only:
        try:
            await router.workers.load(router.only)
        except ServeError as error:
            # A model that cannot load ends the server. A load that was only interrupted does not.
            if error.fault is not Fault.UNAVAILABLE:
                raise
        return
    for pattern, model in router.settings.alias:
        if catalog.find(model) is None:
            log.warning("--alias %s: %s", pattern, catalog.not_found(model).message)
    router.residency.keep_spare()
