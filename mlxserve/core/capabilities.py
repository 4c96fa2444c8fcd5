"""What a checkpoint takes as input, read from its files. Whatever is in doubt is not supported."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from mlxserve.core.checkpoint import read_json, weight_files
from mlxserve.core.errors import ServeError

_PLACEHOLDER_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")
_TOWER = re.compile(r"(^|\.)(vision(_\w+)?|visual|vit|vpm)\.")
# The engine puts a picture's features in the place of its tokens. These attend to them otherwise.
_NOT_IN_PLACE = ("florence2", "mllama", "paligemma")
_MAX_HEADER_BYTES = 100 * 2**20


def blind_because(folder: Path, config: dict[str, Any]) -> str | None:
    """Why the model cannot take pictures, if it cannot."""
    if not config.get("vision_config"):
        return "its config.json describes no vision tower"
    if picture_token(config) is None or config.get("model_type") in _NOT_IN_PLACE:
        return "its family does not give a picture tokens of its own in the prompt"
    try:
        processor = read_json(folder / "preprocessor_config.json", required=False) or read_json(
            folder / "processor_config.json", required=False
        ).get("image_processor")
        if not processor:
            return "it has no preprocessor_config.json"
        if not any(_has_tower(file, file.stat().st_mtime_ns) for file in weight_files(folder)):
            return "its weights hold no vision tower"
    except (ServeError, OSError, ValueError, TypeError) as error:
        return f"its files cannot be read ({error})"
    return None


def picture_token(config: dict[str, Any]) -> int | None:
    ids = (config.get(key) for key in _PLACEHOLDER_KEYS)
    return next((each for each in ids if isinstance(each, int) and each >= 0), None)


@functools.lru_cache(maxsize=4096)
def _has_tower(file: Path, modified: int) -> bool:
    """By hand, since the safetensors library would bring NumPy into the front for this."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return any(map(_TOWER.search, json.loads(stream.read(min(size, _MAX_HEADER_BYTES)))))
