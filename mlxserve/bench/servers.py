"""The servers that the benchmark starts: ours, and the two that come with the model libraries."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.bench.process import free_port, launch

PEERS = ("mlx_lm", "mlx_vlm")


@dataclass
class Server:
    """It keeps its port and its disk cache when it is started again."""

    name: str
    command: list[str]
    variables: dict[str, str]
    port: int = field(default_factory=free_port)
    grpc_port: int | None = None
    _pid: int | None = None
    _running: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def process(self) -> int | None:
        return self._pid

    def start(self) -> None:
        command = [*self.command, "--host", "127.0.0.1", "--port", str(self.port)]
        command += [f"--grpc-port={self.grpc_port}"] if self.grpc_port else []
        self._pid = self._running.enter_context(launch(command, self.port, self.variables))

    def stop(self) -> None:
        self._running.close()

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._running.__exit__(*details)  # type: ignore[arg-type]


def ours(flags: list[str], scratch: Path) -> Server:
    command = [sys.executable, "-P", "-m", "mlxserve", "serve", "--api-key=", *flags]
    return Server("mlxserve", command, {"MLXSERVE_CACHE_DIR": str(scratch / "mlxserve")})


def peer(name: str, weights: Path, scratch: Path) -> Server:
    # mlx-vlm's prefix cache, and its tier on disk.
    variables = {"APC_ENABLED": "1", "APC_DISK_PATH": str(scratch / name), "HF_HUB_OFFLINE": "1"}
    return Server(f"{name}.server", _library(name, "server", "--model", str(weights)), variables)


def for_a_cpu(library: str, source: Path, target: Path) -> Path:
    """A copy in float32, which does not cut each picture into tiles."""
    command = _library(library, "convert", "--hf-path", str(source), "--mlx-path", str(target))
    subprocess.run([*command, "--dtype", "float32", "--dequantize"], check=True, stdout=sys.stderr)
    for file in target.glob("*processor_config.json"):
        file.write_text(file.read_text().replace('splitting": true', 'splitting": false'))
    return target


def _library(name: str, *arguments: str) -> list[str]:
    """Its own command line, after the same choice of BLAS that our workers make."""
    code = (
        "from mlxserve.worker.device import load_fast_blas; load_fast_blas(); "
        f"import runpy; runpy.run_module('{name}', run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", code, *arguments]
