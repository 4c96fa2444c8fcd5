"""What every rank does to become part of a group, the first as much as the others."""

import os
import signal
import socket
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from mlxserve import __version__
from mlxserve.engine.distributed import messages
from mlxserve.engine.distributed.split import divide
from mlxserve.hub.checkpoint.fingerprint import fingerprint
from mlxserve.hub.checkpoint.weights import weight_files
from mlxserve.models.checkpoint import inspect
from mlxserve.models.loading import convert_to_float16
from mlxserve.models.text import TextModel
from mlxserve.protocol.errors import ServeError
from mlxserve.system.scratch import scratch_folder

# MLX waits for its neighbours for ever.
_MEETING_SECONDS = 60


def introduce(folder: Path, ips: list[str]) -> messages.Introduced:
    """Say which code and weights this rank has, and where it will listen."""
    if not folder.is_dir():
        raise ServeError(
            f"{folder} does not exist: copy the model there, or set the host's `model`"
        )
    digest = fingerprint([folder / "config.json", *weight_files(folder)])
    versions = f"mlxserve {__version__}, mlx {version('mlx')} and mlx-lm {version('mlx-lm')}"
    return messages.Introduced(versions, digest, list(map(_free_address, ips)))


def _free_address(ip: str) -> str:
    """A port of the system's choosing, so that several groups can share their machines."""
    try:
        with socket.create_server((ip, 0)) as probe:
            return f"{ip}:{probe.getsockname()[1]}"
    except OSError as error:
        raise ServeError(f"{ip} is not an IPv4 address of its own ({error.strerror})") from None


def join(folder: Path, rank: int, command: messages.Join) -> TextModel:
    """Meet the others, and load this rank's share."""
    with scratch_folder() as scratch:
        os.environ.update(command.variables, MLX_RANK=str(rank))
        for name, content in command.files.items():
            Path(scratch, name).write_text(content)
            os.environ[name] = str(Path(scratch, name))
        signal.alarm(_MEETING_SECONDS)
        try:
            group = mx.distributed.init(strict=True, backend=command.backend)
        finally:
            signal.alarm(0)
    trusted = command.settings.trust_remote_code
    checkpoint = inspect(folder, trusted)
    model = TextModel(
        checkpoint, command.float32, trusted, lambda module: divide(module, command.mode, group)
    )
    if command.settings.dtype == "float16":
        convert_to_float16(model.language_model)
    return model
