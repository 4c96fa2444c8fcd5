"""Judges a checkpoint from its files: what it is, and what would stop it from loading.

The catalog, the commands and the worker all ask here, so they differ only in how deep they look.
"""

import zipfile
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from mlxserve.core.capabilities import TaskName, UnsupportedInputs
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.footprint import kv_elements_per_token
from mlxserve.core.model_config import precision
from mlxserve.core.request import Sampling
from mlxserve.hub import detect, files, voices
from mlxserve.hub.files import broken, read_json
from mlxserve.hub.names import HUB_PREFIX, USE_MLX, gguf_refusal


class Depth(IntEnum):
    """How much of a checkpoint to read. Each level includes those before it."""

    # config.json, and the weights' names and sizes. Cheap enough for every scan of the catalog.
    CONFIG = 1
    # The weights' headers, the generation config, and whether it needs its own code.
    WEIGHTS = 2
    # The tokenizer's and the processor's files. A worker stops short of this: its libraries parse
    # them anyway, and a model whose processor is broken still serves text.
    EVERYTHING = 3


@dataclass
class Verdict:
    """What a checkpoint's files say about it. A fault leaves the facts that were read before it."""

    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    task: TaskName = "chat"
    # Its `model_type`, which for some speech checkpoints is inferred.
    family: str = ""
    precision: str | None = None
    context_length: int | None = None
    unsupported_inputs: UnsupportedInputs = field(default_factory=detect.text_only)
    kv_elements_per_token: int = 0
    stored_bytes: int = 0
    # The next three are read from Depth.WEIGHTS on.
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    # The file that asks to run the checkpoint's own Python code, if it cannot load without.
    remote_code_file: Path | None = None
    # The first thing found that would stop it from loading.
    fault: ServeError | None = None

    def refusal(self, trust_remote_code: bool) -> ServeError | None:
        """Why a worker with this setting would not load it, or None if it would try."""
        if self.remote_code_file and not trust_remote_code:
            return ServeError(
                f"{self.remote_code_file} asks to run the checkpoint's own Python code; "
                "allow that with --trust-remote-code",
                Fault.UNSUPPORTED,
            )
        return self.fault


def inspect_checkpoint(folder: Path, depth: Depth, name: str = "") -> Verdict:
    """Judge the checkpoint in a folder. A fault is returned in the verdict, never raised.

    `name` is the model's name in the catalog, which is sometimes the only clue to its task.
    """
    verdict = Verdict(folder)
    try:
        _read_config(verdict, name)
        weights = files.weight_files(folder)
        verdict.stored_bytes = sum(file.stat().st_size for file in weights)
        _check_config(verdict)
        if depth >= Depth.WEIGHTS:
            verdict.remote_code_file = detect.remote_code_file(folder, verdict.config)
            verdict.sampling, verdict.end_tokens = detect.generation_defaults(
                folder, verdict.config
            )
            for file in weights:
                _check_weights(file)
        if depth >= Depth.EVERYTHING:
            _check_tokenizer_and_processor(verdict)
    except ServeError as error:
        verdict.fault = error
    except OSError as error:
        verdict.fault = broken(error.filename or folder, f"cannot be read ({error.strerror})")
    return verdict


def _read_config(verdict: Verdict, name: str) -> None:
    folder = verdict.folder
    config = verdict.config = read_json(folder / "config.json")
    verdict.task = detect.task_of(name, folder, config)
    verdict.context_length = detect.input_length(folder, config)
    family = detect.speech_family(config) or voices.tts_family(config) or config.get("model_type")
    verdict.family = family if isinstance(family, str) else ""
    verdict.precision = precision(config)
    verdict.unsupported_inputs = detect.unsupported_inputs(folder, config)
    if verdict.family not in detect.ENCODERS:
        verdict.kv_elements_per_token = kv_elements_per_token(config)


def _check_config(verdict: Verdict) -> None:
    file = verdict.folder / "config.json"
    if not verdict.family:
        raise broken(file, "has no `model_type`")
    for key in ("quantization", "text_config"):
        if not isinstance(verdict.config.get(key) or {}, dict):
            raise broken(file, f"`{key}` is not a JSON object")
    if verdict.task == "tts":
        voices.read_voices(verdict.folder)
    if verdict.family == "qwen3_tts":
        files.weight_files(verdict.folder / files.CODEC)


def _check_weights(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(8) == b"version ":
            raise broken(file, "is only a Git LFS pointer, which `git lfs pull` would fill")
    if not (zipfile.is_zipfile(file) if file.suffix == ".npz" else _has_all_tensors(file)):
        raise broken(file, "is truncated or damaged")


def _has_all_tensors(file: Path) -> bool:
    """Whether a safetensors file is exactly as long as its header says."""
    tensors, start = files.read_header(file)
    try:
        length = max((int(tensor["data_offsets"][1]) for tensor in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError):
        return False
    return start + length == file.stat().st_size


def _check_tokenizer_and_processor(verdict: Verdict) -> None:
    for name in ("preprocessor_config.json", "tokenizer.json"):
        read_json(verdict.folder / name, required=False)
    # Parakeet and Kokoro have theirs in the config, and a checkpoint's own code may look anywhere.
    elsewhere = verdict.family in ("parakeet", "kokoro") or verdict.remote_code_file
    if not elsewhere and not files.has_vocabulary(verdict.folder):
        raise broken(verdict.folder / "tokenizer.json", "is missing")


def is_checkpoint(children: list[Path]) -> bool:
    """Whether a folder with these contents is meant as a checkpoint.

    A partial one counts, so that a request for it can name what is missing.
    """
    if files.select_weights(child.name for child in children):
        return True
    # A stray config.json must not hide the models beside it, and GGUF cannot be served.
    return any(child.name == "config.json" for child in children) and not any(
        child.suffix == ".gguf"
        or child.name == "adapter_config.json"
        or child.name.startswith(HUB_PREFIX)
        or (child.is_dir() and any(child.glob("**/model*.safetensors")))
        for child in children
    )


def looks_downloaded(folder: Path) -> bool:
    """Whether every file that a download brings is present, though it may be damaged."""
    try:
        files.weight_files(folder)
        config = read_json(folder / "config.json")
    except ServeError:
        return False
    if family := voices.tts_family(config):
        # Kokoro has no tokenizer, and Pocket TTS may have no config for its own.
        return family == "kokoro" or files.has_vocabulary(folder)
    # Parakeet's vocabulary is in its config, and MLX's conversions of Whisper often have none.
    if detect.speech_family(config) == "parakeet" or "n_audio_state" in config:
        return True
    configured = any((folder / name).exists() for name in ("tokenizer_config.json", "tekken.json"))
    return configured and files.has_vocabulary(folder)


def check_listing(repository: str, names: list[str]) -> None:
    """Refuse a repository on the Hub whose file names show that it holds no checkpoint."""
    if files.select_weights(names) and "config.json" in names:
        return
    if files.matching(names, "*.gguf"):
        raise ServeError(gguf_refusal(repository))
    if "adapter_config.json" in names:
        raise ServeError(
            f"{repository} is a LoRA adapter, not a model: pull its base model, and fetch the "
            f"adapter with `hf download {repository} --local-dir FOLDER`"
        )
    missing = "model.safetensors" if "config.json" in names else "config.json"
    raise ServeError(f"{repository} has no {missing}, so mlxserve cannot load it: {USE_MLX}")
