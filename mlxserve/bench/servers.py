"""The servers that the benchmark starts: ours, and the two that come with the model libraries."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.bench.process import free_port, launch
from mlxserve.hub.catalog.tunings import copy_tunings
from mlxserve.settings.declared import Settings


@dataclass
class ServerProcess:
    """A server that can be stopped and started, keeping its port and its disk cache."""

    name: str
    command: list[str]
    variables: dict[str, str]
    port: int = field(default_factory=free_port)
    grpc_port: int | None = None
    pid: int | None = None
    _running: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self) -> None:
        command = [*self.command, "--host", "127.0.0.1", "--port", str(self.port)]
        if self.grpc_port:
            command.append(f"--grpc-port={self.grpc_port}")
        self.pid = self._running.enter_context(launch(command, self.port, self.variables))

    def stop(self) -> None:
        self._running.close()

    def __enter__(self) -> "ServerProcess":
        self.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._running.__exit__(*details)  # type: ignore[arg-type]


def ours(flags: list[str], scratch: Path, settings: Settings) -> ServerProcess:
    """Return an mlxserve server with these flags and the owner's tunings, caching in `scratch`."""
    copy_tunings(settings, scratch / "mlxserve")
    keyless = ["--api-key=", "--no-named-keys"]
    command = [sys.executable, "-P", "-m", "mlxserve", "serve", *keyless, *flags]
    return ServerProcess("mlxserve", command, {"MLXSERVE_CACHE_DIR": str(scratch / "mlxserve")})


def peer(name: str, weights: Path, scratch: Path) -> ServerProcess:
    """Return the server of mlx-lm or mlx-vlm."""
    # mlx-vlm's prefix cache, and its tier on disk.
    variables = {"APC_ENABLED": "1", "APC_DISK_PATH": str(scratch / name), "HF_HUB_OFFLINE": "1"}
    return ServerProcess(
        f"{name}.server", _library(name, "server", "--model", str(weights)), variables
    )


def for_a_cpu(library: str, source: Path, target: Path) -> Path:
    """Convert a checkpoint to float32, with image splitting off, and return the copy."""
    command = _library(library, "convert", "--hf-path", str(source), "--mlx-path", str(target))
    subprocess.run([*command, "--dtype", "float32", "--dequantize"], check=True, stdout=sys.stderr)
    for file in target.glob("*processor_config.json"):
        file.write_text(file.read_text().replace('splitting": true', 'splitting": false'))
    return target


def _library(name: str, *arguments: str) -> list[str]:
    """Return a library's own command, run with the same BLAS that our workers choose.

    It also gets uvicorn's listen backlog. With the standard library's, which is 5, mlx-lm's server
    resets many of the connections in a burst.
    """
    code = (
        "import socketserver; socketserver.TCPServer.request_queue_size = 2048; "
        "from mlxserve.worker.device import load_fast_blas; load_fast_blas(); "
        f"import runpy; runpy.run_module('{name}', run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", code, *arguments]
