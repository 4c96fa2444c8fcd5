"""The adapter over mlx-audio's speech-to-text models."""

import inspect
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES
from mlx_audio.stt.utils import load_model
from mlx_lm.utils import dequantize_model

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.models.loading import load_weights
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import Notice
from mlxserve.protocol.transcription import RATE, Segment, TranscriptionOptions, Word
from mlxserve.worker.tasks.transcribe.commits import AudioDecoder, Samples
from mlxserve.worker.tasks.transcribe.passes import Resumable
from mlxserve.worker.tasks.transcribe.vad import VoiceDetector
from mlxserve.worker.tasks.transcribe.windowed import EncodedWindow, LanguagePrior, WindowedDecoder

# For families whose own default would cut a window's text short.
_MAX_TOKENS = 1024
# To Granite, `language` is one to translate into.
_LANGUAGE_OPTIONS = {
    "canary": ["source_lang", "target_lang"],
    "granite_speech": ["source_language"],
}
# The TranscriptionOptions that each family's `generate` has a use for.
_FAMILY_OPTIONS = {
    "canary": ["language"],
    "cohere_asr": ["language"],
    "granite_speech": ["language", "keywords"],
    "parakeet": ["words"],
    "parakeet_tdt": ["words"],
    "qwen3_asr": ["language", "keywords"],
    "sensevoice": ["language"],
}


class SpeechModel:
    """The base of the speech adapters. By default a model is decoded in windows.

    It is made without weights, so that a request can be checked before they are loaded.
    """

    # Set by a family whose segments come with their tokens.
    context_length: int | None = None
    end_token: int | None = None
    # Set at loading by a family that batches: the memory of one window in the batch.
    window_bytes: int | None = None

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        self._checkpoint = checkpoint
        self._trusted = trusted
        # The TranscriptionOptions that it supports, and its languages if it lists them.
        self.supported_options: Collection[str] = ()
        self.languages: Collection[str] = ()

    def load(self, float32: bool) -> None:
        def build(folder: Path, **_: Any) -> Any:
            return self._build(folder, float32)

        self._module = load_weights(
            self._checkpoint, float32, self._trusted, build, dequantize_model
        )
        arrays: Any = tree_flatten(self._module.parameters())
        self._dtype = next(
            array.dtype for _, array in arrays if mx.issubdtype(array.dtype, mx.floating)
        )
        self.dtype = str(self._dtype).removeprefix("mlx.core.")
        self._detector = VoiceDetector()

    def detokenize(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def decoder(self, options: TranscriptionOptions) -> AudioDecoder:
        """A decoder for one new stream of audio."""
        return WindowedDecoder(self, self._detector, options)

    def notices(self, options: TranscriptionOptions) -> list[Notice]:
        """Say which of a request's hints the model will not get. It transcribes without them."""
        return [
            Notice.about(name, "this model takes no such hint", lead="left out ")
            for name in ("language", "languages", "keywords")
            if getattr(options, name) and name not in self.supported_options
        ]

    def encode(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[EncodedWindow]:
        """Begin to transcribe one window."""
        raise NotImplementedError

    def decode_step(self, rows: Sequence[Any]) -> None:
        """Decode one more token, in one pass, of rows that its windows have yielded."""
        raise NotImplementedError

    def _build(self, folder: Path, float32: bool) -> Any:
        # Without these it would skip missing layers, and guess the family from the folder.
        family = self._checkpoint.config["model_type"]
        return load_model(folder, lazy=True, strict=True, model_type=family, model_name_parts=[""])


class GenericSpeechModel(SpeechModel):
    """Any family, through its own `generate`, which cannot be paused within a window."""

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        self._family = checkpoint.config["model_type"]
        self.supported_options = _FAMILY_OPTIONS.get(self._family, [])
        if self._family == "voxtral":
            raise ServeError(
                "this Voxtral needs PyTorch, which mlxserve does not use: try Voxtral Realtime",
                Fault.UNSUPPORTED,
                "model",
            )

    def encode(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[EncodedWindow]:
        yield from ()
        return EncodedWindow(options.language, self._generate(samples, options))

    def _generate(
        self, samples: Samples, options: TranscriptionOptions
    ) -> Resumable[list[Segment]]:
        yield from ()
        offered = {"max_tokens": _MAX_TOKENS, "dtype": self._dtype}
        if options.keywords:
            offered["hotwords"] = options.keywords
        code = options.language
        if code:
            name = LANGUAGES[code].title() if self._family == "qwen3_asr" else code
            offered |= dict.fromkeys(_LANGUAGE_OPTIONS.get(self._family, ["language"]), name)
        accepted = inspect.signature(self._module.generate).parameters
        result = self._module.generate(
            mx.array(samples),
            **{name: value for name, value in offered.items() if name in accepted},
        )
        if hasattr(result, "sentences"):
            return [_to_segment(sentence, options.words) for sentence in result.sentences]
        return [Segment(0, len(samples) / RATE, " " + result.text.strip())]


def _to_segment(sentence: Any, with_words: bool) -> Segment:
    """Convert one of Parakeet's aligned sentences, joining its tokens into words."""
    words: list[Word] = []
    tokens = sentence.tokens if with_words else []
    for token in tokens:
        if words and not token.text.startswith(" "):
            words[-1] = Word(words[-1].word + token.text, words[-1].start, token.end)
        else:
            words.append(Word(token.text.strip(), token.start, token.end))
    return Segment(sentence.start, sentence.end, " " + sentence.text.strip(), words)
