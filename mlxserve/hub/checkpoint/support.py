"""Whether a checkpoint's family can do a task here, from its config alone."""

import re
from typing import Any

from mlxserve.hub.checkpoint import detect, drafters, voices
from mlxserve.hub.checkpoint.libraries import has_model_type, vlm_language_model
from mlxserve.protocol.capabilities import TaskName

DIFFUSION = "it is a diffusion model, and mlxserve runs only those that write a token at a time"
# In the `model_type` of a language model that denoises a whole block of tokens. Moondream is none.
_DIFFUSION_NAME = re.compile(r"diffusion|llada|^dream", re.IGNORECASE)
# Their prompts attend in another way than their replies, which chunks and cached prefixes break.
_PROMPT_APART = ("paligemma", "unlimited-ocr", "unlimited_ocr")
# Modules of mlx-vlm's that name a language model in their source, and cannot continue a prompt.
_ENCODER_DECODERS = ("florence2", "nemotron_parse", "nemotron_parse_v3_5")
_DETECTORS = ("falcon_perception", "rfdetr", "rt_detr_v2", "sam3", "sam3_1", "sam3d_body")
_SCORERS = ("clef", "colidefics3", "colqwen2_5", "d1", "d1_lfm3_vl", "minicpm_ocr_jev")
_ENCODERS = ("lfm2_encoder", "llama_nemotron_vl_embedding")
_IMAGE_GENERATORS = ("mage_flow", "qwen_image")
_NOT_FOR_CHAT = (*_ENCODER_DECODERS, *_DETECTORS, *_SCORERS, *_ENCODERS, *_IMAGE_GENERATORS)


def why_unsupported(
    task: TaskName, family: str, config: dict[str, Any], drafter_kind: str | None
) -> str | None:
    """Why a worker could not run this family for this task, or None if it may."""
    if task == "drafter":
        if drafter_kind in drafters.SUPPORTED:
            return None
        return f"it is a kind of drafter that mlxserve does not run ({drafter_kind})"
    if config.get("model_file"):
        # It brings its own architecture.
        return None
    if _is_diffusion(family, config):
        return DIFFUSION
    named = f"its `model_type` is {family!r}"
    if task == "chat" and family in _ENCODER_DECODERS:
        return f"{named}, an encoder-decoder, and mlxserve chats only with decoders"
    if task == "chat" and family in _PROMPT_APART:
        return f"{named}, which attends to its prompt in another way than to its reply"
    if task == "chat" and not _generates(family, config):
        return f"{named}, which is no chat model that mlx-lm or mlx-vlm has"
    if task in ("embedding", "rerank") and family not in detect.EMBEDDERS:
        return f"{named}, and only {', '.join(detect.EMBEDDERS)} can embed or rank"
    if task == "speech" and _generates(family, config):
        return f"{named}, which is no speech model"
    if task == "turn" and family != detect.TURN_FAMILY:
        return f"{named}, and only {detect.TURN_FAMILY} can tell the end of a turn"
    if task == "diarization" and family not in detect.DIARIZERS:
        return f"{named}, and only {' and '.join(detect.DIARIZERS)} can tell speakers apart"
    if task == "tts" and not voices.tts_family(config):
        return f"{named}, which is no text-to-speech model that mlxserve runs"
    return None


def _generates(family: str, config: dict[str, Any]) -> bool:
    if family in detect.ENCODERS or detect.speech_family(config):
        return False
    if has_model_type("mlx_lm", family):
        return True
    module = vlm_language_model(family.lower())
    return module is not None and module not in _NOT_FOR_CHAT


def _is_diffusion(family: str, config: dict[str, Any]) -> bool:
    # Nemotron's can also decode a token at a time, and does unless its config says otherwise.
    if family == "nemotron_labs_diffusion":
        return bool(config.get("default_generation_mode", "ar") != "ar")
    return "canvas_length" in config or bool(_DIFFUSION_NAME.search(family))
