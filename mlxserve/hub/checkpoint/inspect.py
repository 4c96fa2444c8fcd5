"""Judges a checkpoint from its files: what it is, and what would stop it from loading.

The catalog, the commands, a pull and the worker all ask here, and so all give the same verdict.
"""

import os
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint import detect, files, voices, weights
from mlxserve.hub.checkpoint.drafters import drafter_kind
from mlxserve.hub.checkpoint.files import broken, read_json
from mlxserve.hub.checkpoint.footprint import CacheShape, cache_shape
from mlxserve.hub.checkpoint.libraries import mlx_lm_builds
from mlxserve.hub.checkpoint.model_config import precision, text_setting
from mlxserve.hub.checkpoint.quantization import Loader, why_unreadable
from mlxserve.hub.checkpoint.support import DIFFUSION, why_unsupported
from mlxserve.hub.names import HUB_PREFIX, USE_MLX, gguf_refusal
from mlxserve.protocol.capabilities import TaskName, UnsupportedInputs
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import Sampling

# What a diffusers pipeline has in the place of config.json.
_PIPELINE_INDEX = "model_index.json"
_WHISPER_MULTILINGUAL_VOCABULARY = 51865
_WHISPER_TOKENIZERS = ("tokenizer.json", "vocab.json")


@dataclass
class Verdict:
    """What a checkpoint's files say about it. A fault leaves the facts that were read before it."""

    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    task: TaskName = "chat"
    # Its `model_type`, which for some speech checkpoints is inferred.
    family: str = ""
    drafter_kind: str | None = None
    precision: str | None = None
    context_length: int | None = None
    unsupported_inputs: UnsupportedInputs = field(default_factory=detect.text_only)
    cache_shape: CacheShape = field(default_factory=CacheShape)
    stored_bytes: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    # The file that asks to run the checkpoint's own Python code, if it cannot load without.
    remote_code_file: Path | None = None
    # Why its family cannot do its task here, however sound its files are.
    unsupported: str | None = None
    # The first file found to be missing or damaged.
    fault: ServeError | None = None

    def refusal(self, trust_remote_code: bool) -> ServeError | None:
        """Why a worker with this setting would not open its files, or None if it would."""
        if self.remote_code_file and not trust_remote_code:
            return ServeError(needs_trust(self.remote_code_file), Fault.UNSUPPORTED)
        return self.fault


def needs_trust(file: Path) -> str:
    """The message for a checkpoint that cannot load without its own code."""
    return (
        f"{files.shown(file)} asks to run the checkpoint's own Python code; "
        "allow that with --trust-remote-code"
    )


def inspect_checkpoint(
    folder: Path,
    name: str = "",
    task: TaskName | None = None,
    remote_sizes: Mapping[str, int] | None = None,
) -> Verdict:
    """Judge the checkpoint in a folder. A fault is returned in the verdict, never raised.

    It reads only configs and headers, so it takes milliseconds whatever the model's size. `name`
    is sometimes the only clue to the task, and `task` overrides the guess. Before a download,
    `remote_sizes` lists the repository's files, and the folder holds only its configs.
    """
    verdict = Verdict(folder)
    if (folder / _PIPELINE_INDEX).exists() and not (folder / "config.json").exists():
        verdict.unsupported = DIFFUSION
        return verdict
    try:
        _read_config(verdict, name, task)
        _check_config(verdict)
        verdict.unsupported = why_unsupported(
            verdict.task, verdict.family, verdict.config, verdict.drafter_kind
        )
        verdict.remote_code_file = detect.remote_code_file(folder, verdict.config)
        verdict.sampling, verdict.end_tokens = detect.generation_defaults(folder, verdict.config)
        if remote_sizes is None:
            _check_contents(verdict)
        else:
            names = weights.Listing.of_names(remote_sizes, folder).complete_weights(folder)
            names += files.matching(remote_sizes, f"{weights.CODEC}/*.safetensors")
            verdict.stored_bytes = sum(remote_sizes[name] for name in names)
        if not verdict.unsupported:
            verdict.unsupported = why_unreadable(folder, verdict.config, _loader(verdict))
        _require_vocabulary(verdict)
        _require_normalisation(verdict)
    except ServeError as error:
        verdict.fault = error
    except OSError as error:
        verdict.fault = broken(Path(error.filename or folder), f"cannot be read ({error.strerror})")
    return verdict


def _read_config(verdict: Verdict, name: str, task: TaskName | None) -> None:
    folder = verdict.folder
    config = verdict.config = read_json(folder / "config.json")
    verdict.drafter_kind = drafter_kind(folder)
    verdict.task = task or (
        "drafter" if verdict.drafter_kind else detect.task_of(name, folder, config)
    )
    verdict.context_length = detect.input_length(folder, config)
    family = detect.speech_family(config) or voices.tts_family(config)
    family = family or config.get("model_type") or config.get("speculators_model_type")
    verdict.family = family if isinstance(family, str) else ""
    verdict.precision = precision(config)
    verdict.unsupported_inputs = detect.unsupported_inputs(folder, config)
    if verdict.family not in detect.ENCODERS:
        verdict.cache_shape = cache_shape(config)


def _loader(verdict: Verdict) -> Loader:
    """The library whose loader a worker gives this checkpoint to."""
    if verdict.task in ("speech", "tts"):
        return "mlx_audio"
    if verdict.task == "drafter":
        return "mlx_vlm"
    if verdict.task != "chat":
        is_decoder = verdict.family == "qwen3_vl" or (verdict.task, verdict.family) == (
            "rerank",
            "qwen3",
        )
        return "mlx_lm" if is_decoder else "mlx"
    takes_media = {"image", "audio"} - verdict.unsupported_inputs.keys()
    if takes_media or not mlx_lm_builds(verdict.config | {"model_type": verdict.family}):
        return "mlx_vlm"
    return "mlx_lm"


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
        weights.weight_files(verdict.folder / weights.CODEC)


def _check_contents(verdict: Verdict) -> None:
    """Measure the weights, and check that they and the tokenizer are whole."""
    weight_files = weights.weight_files(verdict.folder)
    verdict.stored_bytes = sum(file.stat().st_size for file in weight_files)
    for file in weight_files:
        check_weights(file)
    weights.require_distinct_tensors(verdict.folder)
    if verdict.family == "voxtral_realtime":
        _require_mistral_names(weight_files[0])
    if (tokenizer := verdict.folder / "tokenizer.json").exists() and not _ends_an_object(tokenizer):
        read_json(tokenizer)


def _ends_an_object(file: Path) -> bool:
    """Whether a JSON file ends as it should. Parsing a tokenizer's 30 MB would slow every scan."""
    with file.open("rb") as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - 64, 0))
        return stream.read().rstrip().endswith(b"}")


def check_weights(file: Path) -> None:
    """Raise unless a weight file is whole."""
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


def _require_mistral_names(file: Path) -> None:
    if any("audio_tower." in name for name in files.read_header(file)[0]):
        raise broken(
            file,
            "names its tensors as transformers does, and mlx-audio reads only those of "
            "consolidated.safetensors: pull the model again",
        )


def _require_normalisation(verdict: Verdict) -> None:
    """Without it SenseVoice would run all the same, and transcribe badly."""
    file = verdict.folder / "am.mvn"
    if verdict.family == "sensevoice" and not (file.exists() or verdict.config.get("cmvn_means")):
        raise broken(file, "is missing: pull the model again")


def _require_vocabulary(verdict: Verdict) -> None:
    folder, file = verdict.folder, verdict.folder / "tokenizer.json"
    if verdict.family == "whisper":
        if source := tokenizer_source(verdict.config, os.listdir(folder)):  # noqa: PTH208
            raise broken(
                file,
                "is missing, as in many conversions: pull the model again, or copy it and "
                f"tokenizer_config.json from {source}",
            )
    elif not _may_lack_vocabulary(verdict) and not files.has_vocabulary(folder):
        raise broken(file, "is missing")


def _may_lack_vocabulary(verdict: Verdict) -> bool:
    """Whether its vocabulary may be in its config, in a form of its own, or its target's."""
    if verdict.task == "speech":
        return verdict.family != "voxtral_realtime"
    return verdict.task == "drafter" or verdict.family == "kokoro" or bool(verdict.remote_code_file)


def tokenizer_source(config: dict[str, Any], names: Collection[str]) -> str | None:
    """The repository that has the tokenizer, for a conversion of Whisper whose files lack it."""
    if detect.speech_family(config) != "whisper" or files.matching(names, *_WHISPER_TOKENIZERS):
        return None
    size = text_setting(config, "n_vocab", "vocab_size") or _WHISPER_MULTILINGUAL_VOCABULARY
    if size > _WHISPER_MULTILINGUAL_VOCABULARY:
        return "openai/whisper-large-v3"
    if size == _WHISPER_MULTILINGUAL_VOCABULARY:
        return "openai/whisper-tiny"
    return "openai/whisper-tiny.en"


def is_checkpoint(children: list[Path]) -> bool:
    """Whether a folder with these contents is meant as a checkpoint.

    A partial one counts, so that a request for it can name what is missing.
    """
    names = [child.name for child in children]
    if weights.named_like_weights(names) or weights.INDEX in names or _PIPELINE_INDEX in names:
        return True
    # A stray config.json must not hide the models beside it, and GGUF cannot be served.
    return "config.json" in names and not any(
        child.suffix == ".gguf"
        or child.name == "adapter_config.json"
        or child.name.startswith(HUB_PREFIX)
        or (child.is_dir() and any(child.glob("**/model*.safetensors")))
        for child in children
    )


def looks_downloaded(folder: Path) -> bool:
    """Whether every file that a download brings is present, though it may be damaged."""
    try:
        weights.weight_files(folder)
        config = read_json(folder / "config.json")
    except ServeError:
        return False
    if family := voices.tts_family(config):
        # Kokoro has no tokenizer, and Pocket TTS may have no config for its own.
        return family == "kokoro" or files.has_vocabulary(folder)
    # Parakeet's vocabulary is in its config, and MLX's conversions of Whisper often have none.
    if detect.speech_family(config) == "parakeet" or "n_audio_state" in config:
        return True
    if drafter_kind(folder):
        # It uses its target's tokenizer.
        return True
    configured = any((folder / name).exists() for name in ("tokenizer_config.json", "tekken.json"))
    return configured and files.has_vocabulary(folder)


def check_listing(repository: str, listing: weights.Listing) -> None:
    """Refuse a repository on the Hub whose file names show that it holds no checkpoint."""
    names = listing.names
    if listing.weights() and "config.json" in names:
        return
    if _PIPELINE_INDEX in names:
        raise ServeError(f"{repository} cannot run: {DIFFUSION}", Fault.UNSUPPORTED)
    if files.matching(names, "*.gguf"):
        raise ServeError(gguf_refusal(repository))
    if "adapter_config.json" in names:
        raise ServeError(
            f"{repository} is a LoRA adapter, not a model: pull its base model, and fetch the "
            f"adapter with `hf download {repository} --local-dir FOLDER`"
        )
    missing = "model.safetensors" if "config.json" in names else "config.json"
    raise ServeError(f"{repository} has no {missing}, so mlxserve cannot load it: {USE_MLX}")
