"""Checks a checkpoint and reads its settings, before any loader sees it."""

import contextlib
import glob
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from mlxserve.core import wire
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.request import Sampling
from mlxserve.core.settings import Settings
from mlxserve.hub.detect import speech_family
from mlxserve.hub.files import broken, read_json, weight_files

# Float32 weights "fit" if they leave this share of the memory limit for caches.
_CACHE_SHARE = 0.4


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    sampling: Sampling
    end_tokens: frozenset[int]
    stored_bytes: int
    float32_bytes: int

    def wants_float32(self, settings: Settings, on_cpu: bool) -> bool:
        """On the CPU only float32 reaches BLAS, which is tens of times faster than other types."""
        fits = self.float32_bytes <= settings.memory_bytes * (1 - _CACHE_SHARE)
        return settings.dtype == "float32" or (settings.dtype == "auto" and on_cpu and fits)

    def part(self, share: float) -> "Checkpoint":
        """As large as one machine's part of it."""
        stored, float32 = int(self.stored_bytes * share), int(self.float32_bytes * share)
        return replace(self, stored_bytes=stored, float32_bytes=float32)

    def weight_bytes(self, float32: bool) -> int:
        return self.float32_bytes if float32 else self.stored_bytes


def inspect(folder: Path, trust_remote_code: bool) -> Checkpoint:
    config = read_json(folder / "config.json")
    config["model_type"] = speech_family(config) or config.get("model_type")
    if not isinstance(config["model_type"], str):
        raise broken(folder / "config.json", "has no `model_type`")
    for key in ("quantization", "text_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise broken(folder / "config.json", f"`{key}` is not a JSON object")
    if not trust_remote_code:
        _refuse_own_code(folder, config)
    generation = read_json(folder / "generation_config.json", required=False)
    files = weight_files(folder)
    return Checkpoint(
        folder=folder,
        config=config,
        sampling=_default_sampling(folder, generation),
        end_tokens=_end_tokens(generation, config, config.get("text_config") or {}),
        stored_bytes=sum(file.stat().st_size for file in files),
        float32_bytes=4 * sum(_count_parameters(file, config) for file in files),
    )


@contextlib.contextmanager
def loadable(folder: Path, trust_remote_code: bool) -> Iterator[Path]:
    """The folder as it is safe to hand to a loader: if need be, another that links to its files.

    Loaders take a path for a pattern, and find no weights in `Qwen [4bit]`. And a few of mlx-vlm's
    run a checkpoint's code whatever they are told, so they are not shown any.
    """
    hidden = set() if trust_remote_code else set(folder.glob("*.py"))
    if not hidden and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix=wire.scratch_prefix(os.getpid())) as scratch:
        for file in set(folder.iterdir()) - hidden:
            Path(scratch, file.name).symlink_to(file.absolute())
        yield Path(scratch)


def _refuse_own_code(folder: Path, config: dict[str, Any]) -> None:
    """Refuse only what cannot load without its code: many merely mention some in `auto_map`."""
    tokenizer = read_json(folder / "tokenizer_config.json", required=False)
    if config.get("model_file"):
        file = "config.json"
    elif tokenizer.get("auto_map") and not (folder / "tokenizer.json").exists():
        file = "tokenizer_config.json"
    else:
        return
    raise ServeError(
        f"{folder / file} asks to run the checkpoint's own Python code; "
        "allow that with --trust-remote-code",
        Fault.UNSUPPORTED,
    )


def _default_sampling(folder: Path, generation: dict[str, Any]) -> Sampling:
    values = {key: value for key, value in generation.items() if value is not None}
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return msgspec.convert(values, Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise broken(folder / "generation_config.json", str(error)) from None


def _end_tokens(*tables: dict[str, Any]) -> frozenset[int]:
    listed = [table.get("eos_token_id") for table in tables]
    flat = [token for each in listed for token in (each if isinstance(each, list) else [each])]
    return frozenset(token for token in flat if isinstance(token, int))


def _count_parameters(file: Path, config: dict[str, Any]) -> int:
    """Reading the header also finds a file that is cut short."""
    bits = (config.get("quantization") or {}).get("bits", 4)
    per_element = {"U32": 32 / bits, "I32": 32 / bits, "U8": 8 / bits}
    if file.suffix == ".npz":
        return int(file.stat().st_size * (8 / bits if config.get("quantization") else 0.5))
    try:
        with safe_open(file, framework="numpy") as tensors:
            slices = [tensors.get_slice(name) for name in tensors.keys()]  # noqa: SIM118
            return int(
                sum(math.prod(s.get_shape()) * per_element.get(s.get_dtype(), 1) for s in slices)
            )
    except (SafetensorError, OSError) as error:
        raise broken(file, f"is truncated or damaged ({error})") from None
