"""The drafters that known publishers have made, and the models that each was trained for.

A model is known by its name, since its shape is also that of its base model and of every
fine-tune, whose text a drafter would guess badly.
"""

import re
from typing import NamedTuple

# By the maker's name for a model, with the best drafter first.
_DRAFTERS = {
    "Qwen/Qwen3.8-27B": (
        "incoai/Qwen3.8-27B-DFlash2",
        "z-lab/Qwen3.8-27B-DFlash2",
        "mlx-community/Qwen3.8-27B-MTP-4bit",
    ),
    "Qwen/Qwen3.6-27B": ("mlx-community/Qwen3.6-27B-MTP-4bit",),
    "Qwen/Qwen3.6-35B-A3B": ("mlx-community/Qwen3.6-35B-A3B-MTP-4bit",),
    "Qwen/Qwen3.5-4B": ("mlx-community/Qwen3.5-4B-MTP-4bit",),
    "Qwen/Qwen3.5-9B": ("mlx-community/Qwen3.5-9B-MTP-4bit",),
    "Qwen/Qwen3.5-27B": ("z-lab/Qwen3.5-27B-DFlash",),
    "Qwen/Qwen3.5-35B-A3B": ("z-lab/Qwen3.5-35B-A3B-DFlash",),
    "Qwen/Qwen3.5-122B-A10B": ("z-lab/Qwen3.5-122B-A10B-DFlash",),
    "Qwen/Qwen3-4B": ("deepseek-ai/dspark_qwen3_4b_block7", "z-lab/Qwen3-4B-DFlash-b16"),
    "Qwen/Qwen3-8B": ("deepseek-ai/dspark_qwen3_8b_block7", "z-lab/Qwen3-8B-DFlash-b16"),
    "Qwen/Qwen3-14B": ("deepseek-ai/dspark_qwen3_14b_block7",),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("z-lab/Qwen3-Coder-30B-A3B-DFlash",),
    "Qwen/Qwen3-Coder-Next": ("z-lab/Qwen3-Coder-Next-DFlash",),
    "google/gemma-4-E2B-it": ("mlx-community/gemma-4-E2B-it-assistant-bf16",),
    "google/gemma-4-E4B-it": ("mlx-community/gemma-4-E4B-it-assistant-bf16",),
    "google/gemma-4-12B-it": ("mlx-community/gemma-4-12B-it-assistant-bf16",),
    "google/gemma-4-26B-A4B-it": ("mlx-community/gemma-4-26B-A4B-it-assistant-bf16",),
    "google/gemma-4-31B-it": ("mlx-community/gemma-4-31B-it-assistant-bf16",),
    # Training for quantization made other weights, which have assistants of their own.
    "google/gemma-4-26B-A4B-it-qat": ("mlx-community/gemma-4-26B-A4B-it-qat-assistant-4bit",),
    "google/gemma-4-31B-it-qat": ("mlx-community/gemma-4-31B-it-qat-assistant-4bit",),
    "meta-llama/Llama-3.1-8B-Instruct": ("z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",),
}
# Their authors measured these as a third faster than the model's own MTP head.
_FASTER_THAN_OWN_HEAD = ("incoai/Qwen3.8-27B-DFlash2", "z-lab/Qwen3.8-27B-DFlash2")

# Publishers whose copy of a model keeps the original's name only if it has the same weights.
CONVERTERS = ("mlx-community", "lmstudio-community", "unsloth", "nvidia", "redhatai")
# What a conversion adds to a name. Any other word may mean other weights.
_FORMAT = r"\d+-?bit|b?fp?16|fp8|(mx|nv)fp[48]|q\d|int[48]|mlx|dwq|awq|gptq|optiq|ud|dynamic"
_CONVERSION = re.compile(rf"(meta-)?(?P<model>.+?)(-({_FORMAT}))*")


class Published(NamedTuple):
    """A drafter's repository on the Hub."""

    repository: str
    is_faster_than_own_head: bool


def drafters_for(name: str) -> list[Published]:
    """The drafters for `org/name` or `org/name@revision`, with the best first."""
    publisher, _, own_name = name.partition("@")[0].casefold().partition("/")
    conversion = _CONVERSION.fullmatch(own_name)
    if conversion is None:
        return []
    for original, repositories in _DRAFTERS.items():
        maker, _, model = original.casefold().partition("/")
        if model == conversion["model"] and publisher in (maker, *CONVERTERS):
            return [Published(found, found in _FASTER_THAN_OWN_HEAD) for found in repositories]
    return []


def is_published_drafter(name: str) -> bool:
    """Whether `org/name` or `org/name@revision` is one of these drafters."""
    wanted = name.partition("@")[0].casefold()
    return any(wanted in map(str.casefold, repositories) for repositories in _DRAFTERS.values())
