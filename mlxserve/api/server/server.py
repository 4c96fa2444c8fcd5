"""Runs the HTTP and gRPC servers beside the supervisor, and shuts them down in order."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from mlxserve.api.app import create_app
from mlxserve.api.server import connections
from mlxserve.api.server.acceptor import Acceptor
from mlxserve.api.server.traffic import Traffic
from mlxserve.hub.catalog.entry import Entry
from mlxserve.router.live_settings import LiveSettings
from mlxserve.router.router import Router
from mlxserve.router.supervisor import prune_disk_cache, supervise
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.system.exhaustion import raise_file_limit

log = logging.getLogger(__name__)


class HTTPServer(uvicorn.Server):
    """Uvicorn with our app, draining requests at SIGTERM before it stops the workers."""

    def __init__(self, router: Router) -> None:
        self.traffic = Traffic(router.config)
        self.live_settings = LiveSettings(router)
        # Other listeners, such as gRPC's, which stop when this does.
        self.side_servers = contextlib.AsyncExitStack()
        self._should_drain = False
        raise_file_limit()
        super().__init__(
            uvicorn.Config(
                create_app(router, self.traffic, self.live_settings),
                **connections.protocols(router.settings.client_timeout),
                proxy_headers=False,
                lifespan="off",
                # Room for a Realtime append of 15 MiB, in base64.
                ws_max_size=21 * 2**20,
                ws_per_message_deflate=False,
                log_config=None,
                access_log=False,
                # Longer than clients keep an idle connection, so none is closed as they reuse it.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=5,
            )
        )
        self._router = router

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        (listener,) = sockets
        await super().startup([])
        protocol = functools.partial(
            self.config.http_protocol_class,  # type: ignore[call-arg]
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )
        self._router.loops.start("accepting connections", Acceptor(listener, protocol).accept)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down. Only a first SIGTERM drains: Ctrl-C or a second signal does not."""
        self._should_drain = sig == signal.SIGTERM and not self.should_exit
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.traffic.draining = True
        deadline = time.monotonic() + self._router.settings.drain_timeout
        while self._should_drain and self.traffic.requests and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        # First, so that open streams end with an error event and are not waited for.
        await self._router.close()
        await self.side_servers.aclose()
        with contextlib.suppress(OSError):
            DiskCacheFolder(self._router.settings).prune()
        await self._close_connections(sockets)

    async def _close_connections(self, sockets: list[socket.socket] | None) -> None:
        await super().shutdown(sockets)


class BackgroundServer(HTTPServer):
    """A server inside another command, which leaves the signals to that command.

    It stops at once. Uvicorn looks at `should_exit` every 0.1 s and then sleeps for 0.1 s more,
    which every such command would wait for.
    """

    def __init__(self, router: Router) -> None:
        super().__init__(router)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        # Uvicorn's loop keeps the Date header current.
        ticking = asyncio.create_task(super().main_loop())
        try:
            await self._stopping.wait()
        finally:
            ticking.cancel()

    async def _close_connections(self, sockets: list[socket.socket] | None) -> None:
        if self.server_state.tasks:
            # A reply is still being written.
            await super()._close_connections(sockets)
            return
        for connection in list(self.server_state.connections):
            connection.shutdown()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(
    listener: socket.socket, router: Router, on_ready: Callable[[list[Entry]], None]
) -> None:
    """Serve until a signal arrives or the supervisor fails. `on_ready` is `supervise`'s."""
    server = HTTPServer(router)
    host = listener.getsockname()[0]
    grpc_port = router.settings.grpc_port
    if grpc_port is not None:
        from mlxserve.api.dialects.openengine.server import serving

        grpc = serving(router, server.traffic, host, grpc_port)
        address = await server.side_servers.enter_async_context(grpc)
        log.info("OpenEngine over gRPC is on %s", address)
    supervising = asyncio.create_task(supervise(router, on_ready))
    router.loops.start("pruning the disk cache", lambda: prune_disk_cache(router.settings))
    router.loops.start("watching the settings file", server.live_settings.poll)

    def stop_if_failed(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception() is not None:
            server.should_exit = True

    supervising.add_done_callback(stop_if_failed)
    try:
        await server.serve([listener])
        if supervising.done():
            supervising.result()
    finally:
        supervising.cancel()
        await router.close()
