"""A checkpoint as a worker opens it: judged, measured, and made safe to hand to a loader."""

import contextlib
import glob
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mlxserve.hub.checkpoint.files import broken, weight_files
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.protocol.request import Sampling
from mlxserve.settings.declared import Settings
from mlxserve.system.scratch import scratch_folder

# Float32 weights "fit" if they leave this share of the memory limit for caches.
_CACHE_SHARE = 0.4


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has passed inspection, with its defaults and the size of its weights."""

    folder: Path
    config: dict[str, Any]
    sampling: Sampling
    end_tokens: frozenset[int]
    stored_bytes: int
    float32_bytes: int

    def wants_float32(self, settings: Settings, on_cpu: bool) -> bool:
        """Whether to convert the weights to float32 when they load.

        On the CPU only float32 reaches BLAS, which is tens of times faster than other types.
        """
        fits = self.float32_bytes <= settings.memory_bytes * (1 - _CACHE_SHARE)
        return settings.dtype == "float32" or (settings.dtype == "auto" and on_cpu and fits)

    def part(self, share: float) -> "Checkpoint":
        """A copy whose sizes are those of one machine's shard."""
        stored, float32 = int(self.stored_bytes * share), int(self.float32_bytes * share)
        return replace(self, stored_bytes=stored, float32_bytes=float32)

    def weight_bytes(self, float32: bool) -> int:
        return self.float32_bytes if float32 else self.stored_bytes


def inspect(folder: Path, trust_remote_code: bool) -> Checkpoint:
    """Read what a worker needs of a checkpoint, or raise the reason that it cannot load."""
    verdict = inspect_checkpoint(folder)
    if refusal := verdict.refusal(trust_remote_code):
        raise refusal
    parameters = sum(_count_parameters(file, verdict.config) for file in weight_files(folder))
    return Checkpoint(
        folder=folder,
        config=verdict.config | {"model_type": verdict.family},
        sampling=verdict.sampling,
        end_tokens=verdict.end_tokens,
        stored_bytes=verdict.stored_bytes,
        float32_bytes=4 * parameters,
    )


@contextlib.contextmanager
def loadable(folder: Path, trust_remote_code: bool) -> Iterator[Path]:
    """Yield a path that is safe to hand to a loader: the folder, or links to its files.

    Loaders treat a path as a glob pattern, and so find no weights in `Qwen [4bit]`. And a few of
    mlx-vlm's run a checkpoint's code whatever they are told, so untrusted code is left out.
    """
    hidden = set() if trust_remote_code else set(folder.glob("*.py"))
    if not hidden and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with scratch_folder() as scratch:
        for file in set(folder.iterdir()) - hidden:
            Path(scratch, file.name).symlink_to(file.absolute())
        yield Path(scratch)


def _count_parameters(file: Path, config: dict[str, Any]) -> int:
    """Estimate the parameters in a weight file, unpacking those that are quantized."""
    bits = (config.get("quantization") or {}).get("bits", 4)
    per_element = {"U32": 32 / bits, "I32": 32 / bits, "U8": 8 / bits}
    if file.suffix == ".npz":
        return int(file.stat().st_size * (8 / bits if config.get("quantization") else 0.5))
    try:
        with safe_open(file, framework="numpy") as tensors:
            slices = [tensors.get_slice(name) for name in tensors.keys()]  # noqa: SIM118
            return int(
                sum(
                    math.prod(tensor.get_shape()) * per_element.get(tensor.get_dtype(), 1)
                    for tensor in slices
                )
            )
    except (SafetensorError, OSError) as error:
        raise broken(file, f"is truncated or damaged ({error})") from None
