"""Starts a server to measure, and watches its memory."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import psutil

from mlxserve.protocol.errors import ServeError

_SAMPLE_SECONDS = 0.25


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def launch(command: list[str], port: int, env: Mapping[str, str] | None = None) -> Iterator[int]:
    """Run a server for the length of the block. Yields its process id, once it is listening."""
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env={**os.environ, **(env or {})}
        ) as server,
    ):
        try:
            while server.poll() is None and not _listening(port):
                time.sleep(0.01)
            if server.poll() is None:
                yield server.pid
                return
        except ServeError:
            # A server that exits mid-request knows the cause better than its client does.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(2)
            if server.poll() is None:
                raise
        finally:
            server.terminate()
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines() or ["no output"]
        raise ServeError(f"the server exited: {lines[-1].removeprefix('mlxserve: ')}")


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MemoryWatch:
    """Samples the resident memory of a process and its children, and keeps the largest sum."""

    def __init__(self, process: Callable[[], int | None]) -> None:
        pid = process()
        if pid is not None and not psutil.pid_exists(pid):
            raise ServeError(f"--pid {pid}: there is no such process")
        self._process = process
        self._stop = threading.Event()
        self.peak: int | None = None

    def __enter__(self) -> Self:
        if self._process() is not None:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self._stop.set()

    def _watch(self) -> None:
        while not self._stop.is_set():
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._process())
                total = sum(process.memory_info().rss for process in (root, *root.children(True)))
                self.peak = max(self.peak or 0, total)
            self._stop.wait(_SAMPLE_SECONDS)
