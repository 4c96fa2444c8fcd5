"""Recognises a text-to-speech checkpoint, and lists its voices from its files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.files import broken, read_json
from mlxserve.protocol.errors import field_error

# mlx-audio's text-to-speech families that the worker's adapter serves, by `model_type`.
_FAMILIES = ("kokoro", "pocket_tts", "qwen3_tts", "soprano")
# A voice that is a file, by its path in the checkpoint.
VOICE_FILE = re.compile(r"(?:voices|embeddings)/([\w-]+)\.safetensors|(default)-voice\.safetensors")
# The one voice of a model that has no others.
DEFAULT_VOICE = "default"
# The families' own defaults, in order of preference.
_PREFERRED = (DEFAULT_VOICE, "af_heart", "alba", "ryan")
# Each with the letter that Kokoro's names have for a voice like it.
_OPENAI_VOICES = {
    **dict.fromkeys(("alloy", "coral", "marin", "nova", "sage", "shimmer"), "f"),
    **dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), "m"),
}
_MAX_SHOWN = 12


def tts_family(config: dict[str, Any]) -> str | None:
    """The mlx-audio family of a text-to-speech checkpoint, or None for any other."""
    if config.get("model_type") in _FAMILIES:
        return str(config["model_type"])
    # Kokoro's checkpoints, and some of Pocket TTS's, state no `model_type`.
    if "flow_lm" in config and "mimi" in config:
        return "pocket_tts"
    if {"istftnet", "plbert", "vocab"} <= config.keys():
        return "kokoro"
    return None


@dataclass(frozen=True)
class Voices:
    """The names of a model's voices."""

    names: list[str]

    @property
    def default(self) -> str:
        return next((name for name in _PREFERRED if name in self.names), self.names[0])

    def find(self, asked: str | None) -> str:
        """The listed name for a request's `voice`.

        The request's own text must go no further: mlx-audio would open it as a path or a URL.
        """
        wanted = (asked or DEFAULT_VOICE).casefold()
        for name in self.names:
            if name.casefold() == wanted:
                return name
        if wanted == DEFAULT_VOICE:
            return self.default
        if wanted in _OPENAI_VOICES:
            return self._stand_in(wanted)
        shown = ", ".join(self.names[:_MAX_SHOWN])
        if len(self.names) > _MAX_SHOWN:
            shown += ", and more that GET /v1/audio/voices and `mlxserve speak --list-voices` list"
        raise field_error("voice", f"is not one of this model's: {shown}")

    def _stand_in(self, openai_name: str) -> str:
        """The voice for one of OpenAI's names. They are spread out, so that two agents differ."""
        # Kokoro has several of them, such as af_alloy and am_onyx.
        for name in self.names:
            if re.fullmatch(f"[ab][fm]_{openai_name}", name):
                return name
        gender = _OPENAI_VOICES[openai_name]
        # Its other voices speak other languages, so it lends only those that are English.
        english = [name for name in self.names if re.match(r"[ab][fm]_", name)]
        alike = [name for name in english if name[1] == gender] or english or self.names
        ordered = sorted(alike, key=lambda name: name != self.default)
        return ordered[sorted(_OPENAI_VOICES).index(openai_name) % len(ordered)]


def read_voices(folder: Path) -> Voices:
    """List the voices of a text-to-speech checkpoint. Raises if it needs some and has none."""
    config = read_json(folder / "config.json")
    family = tts_family(config)
    if family not in ("kokoro", "pocket_tts"):
        talker = config.get("talker_config")
        speakers = talker.get("spk_id") if isinstance(talker, dict) else None
        return Voices(sorted(speakers or [DEFAULT_VOICE]))
    files = (*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors"))
    found = (VOICE_FILE.fullmatch(file.relative_to(folder).as_posix()) for file in files)
    names = {match[1] or match[2] for match in found if match}
    if names:
        return Voices(sorted(names))
    missing = folder / ("voices" if family == "kokoro" else "embeddings")
    raise broken(missing, "holds no voice as a .safetensors file: download the model again")
