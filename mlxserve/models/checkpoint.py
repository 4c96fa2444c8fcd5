"""A checkpoint as a worker opens it: judged, measured, and made safe to hand to a loader."""

import contextlib
import glob
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mlxserve.hub.checkpoint.contents import is_opened_folder
from mlxserve.hub.checkpoint.files import broken, matching
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.weights import INDEX, USUAL_NAMES, Listing, weight_files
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
    """Yield a path that is safe to hand to any loader: the folder, or links to its files.

    Each library picks weight files by a rule of its own, so it sees only those that count, under
    names that all of them look for. Loaders treat a path as a glob pattern, and so find no weights
    in `Qwen [4bit]`. And a few of mlx-vlm's run a checkpoint's code whatever they are told, so
    untrusted code is left out.
    """
    visible = visible_files(folder, trust_remote_code)
    is_plain = visible == {file.name: file for file in folder.glob("[!.]*")}
    if is_plain and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with linked(visible) as view:
        yield view


def visible_files(folder: Path, trust_remote_code: bool) -> dict[str, Path]:
    """The files and subfolders that a loader may see, by the name that it sees each under."""
    listing = Listing.of_folder(folder)
    weights = listing.weights()
    visible = {}
    for file in folder.glob("[!.]*"):
        if file.suffix in (".safetensors", ".npz") or file.name == INDEX:
            continue
        if file.suffix == ".py" and not trust_remote_code:
            continue
        # mlx-vlm's loader of encoders would add a training run's `checkpoint-500` to the weights.
        if is_opened_folder(file.name) or not any(file.glob("*.safetensors")):
            visible[file.name] = file
    for name in weights:
        if "/" not in name and matching([name], USUAL_NAMES, "*.npz"):
            visible[name] = folder / name
        elif len(weights) == 1:
            visible["model.safetensors"] = folder / name
        else:
            visible[f"model-{name.replace('/', '-')}"] = folder / name
    if listing.indexed == set(weights) and listing.indexed <= visible.keys():
        visible[INDEX] = folder / INDEX
    return visible


@contextlib.contextmanager
def linked(files: dict[str, Path]) -> Iterator[Path]:
    """Yield a scratch folder that holds a link to each of these files, under the name given."""
    with scratch_folder() as scratch:
        for name, file in files.items():
            Path(scratch, name).symlink_to(file.absolute())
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
