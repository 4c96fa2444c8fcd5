"""Reads a checkpoint's description from its files, with whatever would stop it from loading.

The catalog, the commands, a pull and the worker all ask here, and so they always agree.
"""

import math
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint import detect, files, voices, weights
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.drafters import drafter_kind
from mlxserve.hub.checkpoint.files import broken, read_json
from mlxserve.hub.checkpoint.footprint import cache_shape
from mlxserve.hub.checkpoint.model_config import precision, text_setting
from mlxserve.hub.checkpoint.quantization import Loader, why_unreadable
from mlxserve.hub.checkpoint.support import DIFFUSION, why_unsupported
from mlxserve.hub.names import HUB_PREFIX, USE_MLX, ForeignNameError
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError

# What a diffusers pipeline has in the place of config.json.
_PIPELINE_INDEX = "model_index.json"
_WHISPER_MULTILINGUAL_VOCABULARY = 51865
_WHISPER_TOKENIZERS = ("tokenizer.json", "vocab.json")
# The bits of each type that quantized parameters are packed into.
_PACKED_TYPES = {"U32": 32, "I32": 32, "U8": 8}


def inspect_checkpoint(
    folder: Path,
    name: str = "",
    task: TaskName | None = None,
    remote_sizes: Mapping[str, int] | None = None,
) -> Checkpoint:
    """Describe the checkpoint in a folder. A fault is part of the result, and is never raised.

    It reads only configs and headers, so it takes milliseconds whatever the model's size. `name`
    is sometimes the only clue to the task, and `task` overrides the guess. Before a download,
    `remote_sizes` lists the repository's files, and the folder holds only its configs.
    """
    checkpoint = Checkpoint(folder)
    if (folder / _PIPELINE_INDEX).exists() and not (folder / "config.json").exists():
        checkpoint.unsupported = DIFFUSION
        return checkpoint
    try:
        _read_config(checkpoint, name, task)
        _check_config(checkpoint)
        config = checkpoint.config
        checkpoint.unsupported = why_unsupported(
            checkpoint.task, checkpoint.family, config, checkpoint.drafter_kind
        )
        checkpoint.remote_code_file = detect.remote_code_file(folder, config)
        checkpoint.sampling, checkpoint.end_tokens = detect.generation_defaults(folder, config)
        if remote_sizes is None:
            _check_contents(checkpoint)
        else:
            _measure_download(checkpoint, remote_sizes)
        if not checkpoint.unsupported:
            checkpoint.unsupported = why_unreadable(folder, config, _loader(checkpoint))
        _require_vocabulary(checkpoint)
        _require_normalisation(checkpoint)
    except ServeError as error:
        checkpoint.fault = error.message
    except OSError as error:
        file = Path(error.filename or folder)
        checkpoint.fault = broken(file, f"cannot be read ({error.strerror})").message
    return checkpoint


def _read_config(checkpoint: Checkpoint, name: str, task: TaskName | None) -> None:
    folder = checkpoint.folder
    config = checkpoint.config = read_json(folder / "config.json")
    checkpoint.drafter_kind = drafter_kind(folder)
    if task:
        checkpoint.task = task
    elif checkpoint.drafter_kind:
        checkpoint.task = "drafter"
    else:
        checkpoint.task = detect.task_of(name, folder, config)
    checkpoint.family = detect.family_of(config)
    checkpoint.context_length = detect.input_length(folder, config, checkpoint.task)
    checkpoint.precision = precision(config)
    checkpoint.unsupported_inputs = detect.unsupported_inputs(folder, config)
    if checkpoint.family not in detect.ENCODERS:
        checkpoint.cache_shape = cache_shape(config)
    config["model_type"] = checkpoint.family


def _loader(checkpoint: Checkpoint) -> Loader:
    """The library whose loader a worker gives this checkpoint to."""
    task, family = checkpoint.task, checkpoint.family
    if task in ("speech", "tts", "diarization", "turn"):
        return "mlx_audio"
    if task == "drafter":
        return "mlx_vlm"
    if task in ("embedding", "rerank"):
        is_decoder = family == "qwen3_vl" or (task == "rerank" and family == "qwen3")
        return "mlx_lm" if is_decoder else "mlx"
    takes_media = {"image", "audio"} - checkpoint.unsupported_inputs.keys()
    if takes_media or not checkpoint.is_in_mlx_lm:
        return "mlx_vlm"
    return "mlx_lm"


def _check_config(checkpoint: Checkpoint) -> None:
    file = checkpoint.folder / "config.json"
    if not checkpoint.family:
        raise broken(file, "has no `model_type`")
    for key in ("quantization", "text_config"):
        if not isinstance(checkpoint.config.get(key) or {}, dict):
            raise broken(file, f"`{key}` is not a JSON object")
    if checkpoint.task == "tts":
        voices.read_voices(checkpoint.folder)
    if checkpoint.family == "qwen3_tts":
        weights.weight_files(checkpoint.folder / weights.CODEC)


def _measure_download(checkpoint: Checkpoint, remote_sizes: Mapping[str, int]) -> None:
    folder = checkpoint.folder
    names = weights.Listing.of_names(remote_sizes, folder).complete_weights(folder)
    names += files.matching(remote_sizes, f"{weights.CODEC}/*.safetensors")
    checkpoint.stored_bytes = sum(remote_sizes[name] for name in names)
    # Only the weights' headers would give a better figure.
    checkpoint.float32_bytes = checkpoint.stored_bytes


def _check_contents(checkpoint: Checkpoint) -> None:
    """Measure the weights, and check that they and the tokenizer are whole."""
    weight_files = weights.weight_files(checkpoint.folder)
    checkpoint.stored_bytes = sum(file.stat().st_size for file in weight_files)
    for file in weight_files:
        check_weights(file)
        checkpoint.float32_bytes += 4 * _count_parameters(file, checkpoint.config)
    weights.require_distinct_tensors(checkpoint.folder)
    if checkpoint.family == "voxtral_realtime":
        _require_mistral_names(weight_files[0])
    tokenizer = checkpoint.folder / "tokenizer.json"
    if tokenizer.exists() and not _ends_an_object(tokenizer):
        # Parsing it raises the error that says what is wrong.
        read_json(tokenizer)


def _count_parameters(file: Path, config: dict[str, Any]) -> int:
    """Estimate the parameters in a weight file, unpacking those that are quantized."""
    quantization = config.get("quantization") or {}
    bits = text_setting(quantization, "bits") or 4
    if file.suffix == ".npz":
        bits_per_parameter = bits if quantization else 16
        return file.stat().st_size * 8 // bits_per_parameter
    count = 0
    try:
        for tensor in files.read_header(file)[0].values():
            num_elements = math.prod(map(int, tensor["shape"]))
            if tensor["dtype"] in _PACKED_TYPES:
                count += num_elements * _PACKED_TYPES[tensor["dtype"]] // bits
            else:
                count += num_elements
    except (ValueError, LookupError, TypeError):
        raise broken(file, "is truncated or damaged") from None
    return count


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
    is_whole = zipfile.is_zipfile(file) if file.suffix == ".npz" else _has_all_tensors(file)
    if not is_whole:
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


def _require_normalisation(checkpoint: Checkpoint) -> None:
    """SenseVoice would run without the statistics that normalise its input, but badly."""
    file = checkpoint.folder / "am.mvn"
    if checkpoint.family == "sensevoice" and not (
        file.exists() or checkpoint.config.get("cmvn_means")
    ):
        raise broken(file, "is missing: pull the model again")


def _require_vocabulary(checkpoint: Checkpoint) -> None:
    folder, file = checkpoint.folder, checkpoint.folder / "tokenizer.json"
    if checkpoint.family == "whisper":
        source = tokenizer_source(checkpoint.config, os.listdir(folder))  # noqa: PTH208
        if source:
            raise broken(
                file,
                "is missing, as in many conversions: pull the model again, or copy it and "
                f"tokenizer_config.json from {source}",
            )
    elif not _may_lack_vocabulary(checkpoint) and not files.has_vocabulary(folder):
        raise broken(file, "is missing")


def _may_lack_vocabulary(checkpoint: Checkpoint) -> bool:
    """Whether it needs no tokenizer's file: its vocabulary is elsewhere, or is its target's."""
    if checkpoint.task == "speech":
        return checkpoint.family != "voxtral_realtime"
    return (
        checkpoint.task in ("drafter", "diarization", "turn")
        or checkpoint.family == "kokoro"
        or bool(checkpoint.remote_code_file)
    )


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
    family = voices.tts_family(config)
    if family:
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
        raise ForeignNameError.for_gguf(repository)
    if "adapter_config.json" in names:
        raise ServeError(
            f"{repository} is a LoRA adapter, not a model: pull its base model, and fetch the "
            f"adapter with `hf download {repository} --local-dir FOLDER`"
        )
    missing = "model.safetensors" if "config.json" in names else "config.json"
    raise ServeError(f"{repository} has no {missing}, so mlxserve cannot load it: {USE_MLX}")
