"""What a checkpoint takes as input, read from its files. Whatever is in doubt is not supported."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from mlxserve.core.capabilities import TaskName, UnsupportedInputs
from mlxserve.core.errors import ServeError
from mlxserve.core.model_config import text_setting, trained_context
from mlxserve.hub.files import MAX_HEADER_BYTES, read_json, weight_files

_PLACEHOLDER_KEYS = {
    "image": ("image_token_id", "image_token_index", "media_placeholder_token_id"),
    "audio": ("audio_token_id", "audio_token_index"),
}
_TOWERS = {
    "image": re.compile(r"(^|\.)(vision(_\w+)?|visual|vit|vpm)\."),
    "audio": re.compile(r"(^|\.)audio_(tower|encoder|model)\."),
}
# The engine puts features in the place of tokens. These attend to them otherwise, or (Gemma 3n)
# give text other embeddings beside media than alone.
_NOT_IN_PLACE = ("florence2", "gemma3n", "mllama", "paligemma")
# mlx-audio's speech-to-text families, by `model_type`.
_SPEECH = (
    "canary",
    "cohere_asr",
    "glmasr",
    "granite_speech",
    "moonshine",
    "parakeet",
    "parakeet_tdt",
    "qwen3_asr",
    "sensevoice",
    "voxtral",
    "voxtral_realtime",
    "whisper",
)
ENCODERS = ("bert", "modernbert", "xlm-roberta")


def task_of(name: str, folder: Path, config: dict[str, Any]) -> TaskName:
    if speech_family(config):
        return "speech"
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "rerank"
    # A decoder that embeds or ranks has a chat model's config.json, and conversions to MLX often
    # drop the other files that tell them apart. Then only its name does.
    hint = name.rpartition("/")[2].lower() if config.get("model_type") == "qwen3" else ""
    if "rerank" in hint:
        return "rerank"
    described = read_json(folder / "config_sentence_transformers.json", required=False)
    if described.get("model_type") == "CrossEncoder":
        return "rerank"
    marked = described or (folder / "modules.json").exists() or "embed" in hint
    return "embedding" if marked or config.get("model_type") in ENCODERS else "chat"


def speech_family(config: dict[str, Any]) -> str | None:
    if config.get("model_type") in _SPEECH:
        return str(config["model_type"])
    # NeMo's checkpoints, and OpenAI's own for Whisper, state no `model_type`.
    if str(config.get("target")).startswith("nemo.collections.asr"):
        return "parakeet"
    return "whisper" if "n_audio_state" in config else None


def unsupported_inputs(folder: Path, config: dict[str, Any]) -> UnsupportedInputs:
    reasons = {kind: _why_not(kind, folder, config) for kind in _TOWERS}
    return {kind: reason for kind, reason in reasons.items() if reason}


def placeholder(kind: str, config: dict[str, Any]) -> int | None:
    ids = (config.get(key) for key in _PLACEHOLDER_KEYS[kind])
    return next((each for each in ids if isinstance(each, int) and each >= 0), None)


def _why_not(kind: str, folder: Path, config: dict[str, Any]) -> str | None:
    tower = "vision" if kind == "image" else "audio"
    if not config.get(f"{tower}_config"):
        return f"its config.json describes no {tower} tower"
    if placeholder(kind, config) is None or config.get("model_type") in _NOT_IN_PLACE:
        return "its family takes them in a way that mlxserve does not support"
    try:
        alone = read_json(folder / "preprocessor_config.json", required=False)
        joint = read_json(folder / "processor_config.json", required=False)
        if kind == "image" and not (alone or joint.get("image_processor")):
            return "it has no preprocessor_config.json"
        if kind == "audio" and not ("feature_size" in alone or joint.get("feature_extractor")):
            return "its processor_config.json has no `feature_extractor`"
        if not any(kind in _towers(file, file.stat().st_mtime_ns) for file in weight_files(folder)):
            return f"its weights hold no {tower} tower"
    except (ServeError, OSError, ValueError, TypeError) as error:
        return f"its files cannot be read ({error})"
    return None


@functools.lru_cache(maxsize=4096)
def _towers(file: Path, modified: int) -> set[str]:
    """By hand, since the safetensors library would bring NumPy into the front for this.

    `modified` is only part of the key, so that a file which has changed is read again.
    """
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        names = json.loads(stream.read(min(size, MAX_HEADER_BYTES)))
    return {kind for kind, pattern in _TOWERS.items() if any(map(pattern.search, names))}


def input_length(folder: Path, config: dict[str, Any]) -> int | None:
    """The longest input that it was trained on, which is often less than it has positions for."""
    positions = trained_context(config)
    if positions and config.get("model_type") == "xlm-roberta":
        # Its positions are counted on from the padding token's id, which is 1.
        positions -= 2
    stated = read_json(folder / "sentence_bert_config.json", required=False)
    return min(filter(None, (positions, text_setting(stated, "max_seq_length"))), default=None)
