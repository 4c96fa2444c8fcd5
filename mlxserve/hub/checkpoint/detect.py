"""Reads a checkpoint's task, inputs and defaults from its files.

An input whose support is in doubt counts as unsupported.
"""

import functools
import re
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.hub.checkpoint.files import broken, read_header, read_json
from mlxserve.hub.checkpoint.model_config import (
    media_config,
    text_config,
    text_setting,
    trained_context,
)
from mlxserve.hub.checkpoint.voices import tts_family
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.protocol.capabilities import TaskName, UnsupportedInputs
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Sampling

_PLACEHOLDER_KEYS = {
    "image": (
        "image_token_id",
        "image_token_index",
        "media_placeholder_token_id",
        "image_patch_id",
    ),
    "audio": ("audio_token_id", "audio_token_index"),
}
_TOWERS = {
    "image": re.compile(r"(^|\.)(vision(_\w+)?|visual|vit|vpm)\."),
    "audio": re.compile(r"(^|\.)audio_(tower|encoder|model)\."),
}
# These project sound's samples straight into tokens. Any other family's `embed_audio` only follows
# its tower, and is often left behind when that is stripped.
_TOWERLESS_AUDIO = {"gemma4_unified": re.compile(r"(^|\.)embed_audio\.")}
UNSUPPORTED_MEDIA = "its family takes them in a way that mlxserve does not support"
# The engine replaces placeholder tokens' embeddings with media features. These families attend to
# images or place them in another way, or their audio has not been compared with mlx-vlm's.
_UNSUPPORTED_MEDIA_FAMILIES = {
    "image": (
        "cohere_compass",
        "granite_vision",
        "hunyuan_vl",
        "llava_next",
        "mllama",
        "molmo3",
        "molmo_point",
        "phi3_v",
        "phi4mm",
    ),
    "audio": ("gemma3n", "qwen3_omni_moe"),
}
# Families whose config.json names no placeholder for an image, and whose processor shows it.
_UNNAMED_PLACEHOLDER_FAMILIES = (
    "deepseek_vl_v2",
    "deepseekocr",
    "deepseekocr_2",
    "internvl_chat",
    "llava_qwen2",
    "minicpmo",
    "minicpmv4_6",
)
# mlx-audio's speech-to-text families, by `model_type`.
_SPEECH_FAMILIES = (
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
# mlx-audio's families that say who spoke when.
DIARIZERS = ("nemotron_diarization", "sortformer")
# mlx-audio's one family of turn model.
TURN_FAMILY = "smart_turn"
# Encoder-only families, which have no KV cache.
ENCODERS = ("bert", "modernbert", "mpnet", "xlm-roberta")
EMBEDDERS = (*ENCODERS, "gemma3_text", "qwen3", "qwen3_vl")
# In a model's name. "Embedded" is an ordinary word.
_EMBEDS = re.compile(r"embed(ding|der|(?![a-z]))")
# A tokenizer with no limit of its own states an enormous one.
_PLAUSIBLE_CONTEXT = 2**24


def family_of(config: dict[str, Any]) -> str:
    """A checkpoint's `model_type`, which some speech models and drafters leave to be inferred."""
    family = (
        speech_family(config)
        or tts_family(config)
        or config.get("model_type")
        or config.get("speculators_model_type")
    )
    return family if isinstance(family, str) else ""


def task_of(name: str, folder: Path, config: dict[str, Any]) -> TaskName:
    """Infer what a checkpoint is for: to chat, transcribe, speak, embed and so on."""
    if speech_family(config):
        return "speech"
    if tts_family(config):
        return "tts"
    if config.get("model_type") in DIARIZERS:
        return "diarization"
    if config.get("model_type") == TURN_FAMILY:
        return "turn"
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "rerank"
    # A decoder that embeds or ranks has a chat model's config.json, and conversions to MLX often
    # drop the other files that tell them apart. Then only its name does.
    family = config.get("model_type")
    own_name = ""
    if family in ("qwen3", "qwen3_vl"):
        own_name = name.rpartition("/")[2].lower()
    if "rerank" in own_name:
        return "rerank"
    sentence_config = read_json(folder / "config_sentence_transformers.json", required=False)
    if sentence_config.get("model_type") == "CrossEncoder":
        return "rerank"
    if sentence_config or (folder / "modules.json").exists() or _EMBEDS.search(own_name):
        return "embedding"
    is_embeddinggemma = family == "gemma3_text" and config.get("use_bidirectional_attention")
    if is_embeddinggemma or family in ENCODERS:
        return "embedding"
    return "chat"


def speech_family(config: dict[str, Any]) -> str | None:
    """The mlx-audio family of a speech-to-text checkpoint, or None for any other."""
    if config.get("model_type") in _SPEECH_FAMILIES:
        return str(config["model_type"])
    # NeMo's checkpoints, and OpenAI's own for Whisper, state no `model_type`.
    if str(config.get("target")).startswith("nemo.collections.asr"):
        return "parakeet"
    if "n_audio_state" in config:
        return "whisper"
    return None


def unsupported_inputs(folder: Path, config: dict[str, Any]) -> UnsupportedInputs:
    """Why a chat checkpoint cannot take images, and why it cannot take audio."""
    reasons = {kind: _why_unsupported(kind, folder, config) for kind in _TOWERS}
    return {kind: reason for kind, reason in reasons.items() if reason}


def placeholder(kind: str, config: dict[str, Any]) -> int | None:
    """The id of the token that stands for an "image" or for "audio" in a prompt."""
    for key in _PLACEHOLDER_KEYS[kind]:
        token = media_config(config).get(key)
        if isinstance(token, int) and token >= 0:
            return token
    return None


def _why_unsupported(kind: str, folder: Path, config: dict[str, Any]) -> str | None:
    tower = "vision" if kind == "image" else "audio"
    family = config.get("model_type")
    # FastVLM's config.json only names its tower, and Molmo's calls it a ViT.
    keys = [f"{tower}_config", f"mm_{tower}_tower"]
    if kind == "image":
        keys.append("vit_config")
    if not any(media_config(config).get(key) for key in keys):
        return f"its config.json describes no {tower} tower"
    processor_names_it = kind == "image" and family in _UNNAMED_PLACEHOLDER_FAMILIES
    has_placeholder = processor_names_it or placeholder(kind, config) is not None
    if not has_placeholder or family in _UNSUPPORTED_MEDIA_FAMILIES[kind]:
        return UNSUPPORTED_MEDIA
    try:
        missing = _missing_preprocessing(kind, folder)
        if missing:
            return missing
        # Before a download there are no weights to contradict the config.
        towers = [
            _towers(file, str(family), file.stat().st_ctime_ns) for file in find_weights(folder)
        ]
        if towers and not any(kind in kinds for kinds in towers):
            return f"its weights hold no {tower} tower"
    except ServeError as error:
        return f"its files cannot be read ({error})"
    except OSError as error:
        return f"its files cannot be read ({error.strerror})"
    return None


def _missing_preprocessing(kind: str, folder: Path) -> str | None:
    """What a checkpoint lacks of the settings that prepare this kind of media, if anything."""
    preprocessor = read_json(folder / "preprocessor_config.json", required=False)
    processor = read_json(folder / "processor_config.json", required=False)
    if kind == "audio":
        if "feature_size" in preprocessor or processor.get("feature_extractor"):
            return None
        return "its processor_config.json has no `feature_extractor`"
    # The last is DeepSeek's, whose processor has no parts.
    if preprocessor or processor.get("image_processor") or processor.get("candidate_resolutions"):
        return None
    return "it has no preprocessor_config.json"


@functools.lru_cache(maxsize=4096)
def _towers(file: Path, family: str, changed: int) -> set[str]:
    """The kinds of media that a weight file holds a tower for.

    `changed` is only part of the cache key, so that a file which has changed is read again.
    """
    names, _ = read_header(file)
    patterns = _TOWERS | {"audio": _TOWERLESS_AUDIO.get(family, _TOWERS["audio"])}
    return {kind for kind, pattern in patterns.items() if any(map(pattern.search, names))}


def text_only() -> UnsupportedInputs:
    """The unsupported inputs of a checkpoint whose config describes no tower."""
    return unsupported_inputs(Path(), {})


def remote_code_file(folder: Path, config: dict[str, Any]) -> Path | None:
    """The file that asks to run the checkpoint's own Python code, if it cannot load without.

    Many checkpoints mention code in `auto_map` and load well without it.
    """
    tokenizer = read_json(folder / "tokenizer_config.json", required=False)
    if config.get("model_file"):
        return folder / "config.json"
    if tokenizer.get("auto_map") and not (folder / "tokenizer.json").exists():
        return folder / "tokenizer_config.json"
    return None


def generation_defaults(folder: Path, config: dict[str, Any]) -> tuple[Sampling, frozenset[int]]:
    """The checkpoint's default sampling parameters, and every end token that its configs list."""
    file = folder / "generation_config.json"
    generation = read_json(file, required=False)
    values = {key: value for key, value in generation.items() if value is not None}
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        sampling = msgspec.convert(values, Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise broken(file, str(error)) from None
    end_tokens: set[int] = set()
    for table in (generation, config, text_config(config)):
        listed = table.get("eos_token_id")
        if not isinstance(listed, list):
            listed = [listed]
        end_tokens.update(token for token in listed if isinstance(token, int))
    return sampling, frozenset(end_tokens)


def input_length(folder: Path, config: dict[str, Any], task: TaskName) -> int | None:
    """The longest input that the model was trained on, if its files say."""
    positions = trained_context(config)
    if task in ("speech", "tts", "diarization", "turn", "drafter"):
        return positions
    if positions and config.get("model_type") in ("mpnet", "xlm-roberta"):
        # Their position ids start after the padding token's id, which is 1.
        positions -= 2
    limits = [positions]
    if task != "chat":
        # An embedding model is often trained on fewer tokens than it has positions for.
        stated = read_json(folder / "sentence_bert_config.json", required=False)
        limits.append(text_setting(stated, "max_seq_length"))
    if any(limits):
        return min(filter(None, limits))
    tokenizer = read_json(folder / "tokenizer_config.json", required=False)
    length = text_setting(tokenizer, "model_max_length")
    return length if length and length <= _PLAUSIBLE_CONTEXT else None
