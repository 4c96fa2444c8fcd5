"""What is particular to each family: its arguments, and what it needs beside its weights."""

import copy
import importlib.util
import re
from collections.abc import Generator
from typing import Any, ClassVar

import mlx.core as mx
from cachetools import LRUCache

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import broken, has_vocabulary
from mlxserve.hub.checkpoint.voices import DEFAULT_VOICE
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.synthesis import SynthesisRequest
from mlxserve.worker.tasks.speak.model import TtsModel


class Qwen3Tts(TtsModel):
    """Qwen3-TTS: CustomVoice has named voices, VoiceDesign makes one up from instructions."""

    # Six frames of 80 ms. The codec runs once for each such group.
    _STREAMING_SECONDS = 0.5
    # It can miss its end token and babble for minutes. This allows far more than slow speech needs.
    _MIN_FRAMES, _FRAMES_PER_CHARACTER = 100, 8
    _PLAIN_VOICE = "A clear, natural voice, speaking calmly."

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        kind, size = map(checkpoint.config.get, ("tts_model_type", "tts_model_size"))
        self._is_design = kind == "voice_design"
        # The 0.6B CustomVoice would drop them without a word.
        self.takes_instructions = self._is_design or (kind == "custom_voice" and size != "0b6")

    def _arguments(self, request: SynthesisRequest) -> dict[str, Any]:
        frames = self._MIN_FRAMES + self._FRAMES_PER_CHARACTER * len(request.text)
        configured = (self._module.generate_config or {}).get("max_new_tokens")
        instructions = request.instructions or None
        if instructions is None and self._is_design:
            instructions = self._PLAIN_VOICE
        return {
            "voice": None if request.voice == DEFAULT_VOICE else request.voice,
            "instruct": instructions,
            "max_tokens": min(frames, configured or frames),
            "stream": True,
            "streaming_interval": self._STREAMING_SECONDS,
        }

    def _finish_building(self, module: Any, printed: str) -> None:
        # Its loader prints these failures, and goes on.
        if module.tokenizer is None or module.speech_tokenizer is None:
            raise ServeError(printed)
        # It also wraps the codec in mx.compile, which streaming bypasses and casting trips over.
        codec = module.speech_tokenizer
        codec.decoder = codec.decoder.streaming_step.__self__


class PocketTts(TtsModel):
    """Pocket TTS, which streams a frame of 80 ms at a time.

    A voice is a prompt of some 10 s, which `generate` would prefill again for every sentence.
    So its KV cache is kept, and the library's loop is entered after that step.
    """

    # About 6 MB each.
    _CACHED_VOICES = 4

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        # The library would download the one that config.json names.
        if not has_vocabulary(checkpoint.folder):
            raise broken(checkpoint.folder / "tokenizer.json", "is missing")
        self._voice_caches: LRUCache[str | None, list[Any]] = LRUCache(self._CACHED_VOICES)

    def _generate(self, request: SynthesisRequest) -> Generator[mx.array, None, None]:
        layers = self._voice_caches.get(request.voice)
        if layers:
            # The prefill draws once, and a seed must give the same sound without it.
            mx.random.normal()
        else:
            prompt = self._module._resolve_audio_prompt(request.voice, None, False)
            layers = self._module.get_state_for_audio_prompt(prompt)["flow_cache"]
            self._voice_caches[request.voice] = layers
        state = {"flow_cache": copy.deepcopy(layers)}
        yield from self._module.generate_audio_stream(state, request.text)


class Kokoro(TtsModel):
    """Kokoro, which makes a whole sentence in one pass. A voice's first letter is its language."""

    takes_speed = True
    # By module, the packages that turn each language into phonemes. misaki's own extra for English
    # would bring PyTorch, and misaki would install spaCy's English model in mid-request.
    _ESPEAK = (("phonemizer", "phonemizer-fork"), ("espeakng_loader", "espeakng-loader"))
    _ENGLISH = (
        *_ESPEAK,
        ("num2words", "num2words"),
        ("spacy", "spacy"),
        ("en_core_web_sm", "spaCy's en_core_web_sm"),
    )
    _PACKAGES: ClassVar = {
        "a": _ENGLISH,
        "b": _ENGLISH,
        "j": (("pyopenjtalk", "misaki[ja]"),),
        "z": (("pypinyin", "misaki[zh]"),),
    }

    def validate(self, request: SynthesisRequest) -> SynthesisRequest:
        request = super().validate(request)
        needed = (("misaki", "misaki"), *self._PACKAGES.get(_language(request), self._ESPEAK))
        missing = [name for module, name in needed if not importlib.util.find_spec(module)]
        if missing:
            message = f"Kokoro's voice {request.voice} needs these installed beside mlxserve: "
            raise ServeError(message + ", ".join(missing), Fault.UNSUPPORTED, "model")
        return request

    def _arguments(self, request: SynthesisRequest) -> dict[str, Any]:
        return {"voice": request.voice, "speed": request.speed, "lang_code": _language(request)}


def _language(request: SynthesisRequest) -> str:
    """Kokoro's code for the voice's language. A voice that is not named as af_heart is English."""
    named = re.match(r"([abefhijpz])[fm]_", request.voice or "")
    if named is None:
        return "a"
    return named[1]


# By `model_type`. Any other family needs no arguments.
ADAPTERS: dict[str, type[TtsModel]] = {
    "qwen3_tts": Qwen3Tts,
    "pocket_tts": PocketTts,
    "kokoro": Kokoro,
}
