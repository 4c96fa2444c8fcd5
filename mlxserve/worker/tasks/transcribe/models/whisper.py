"""Whisper, run a layer and a token at a time, since its own `generate` cannot be interrupted."""

from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_audio.stt.models.whisper import audio, timing, whisper
from mlx_audio.stt.models.whisper.decoding import compression_ratio
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES
from mlx_audio.utils import apply_quantization
from msgspec.structs import replace
from transformers import AutoTokenizer

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.weights import weight_files
from mlxserve.protocol.notices import Notice
from mlxserve.protocol.transcription import RATE, Segment, TranscriptionOptions, Word
from mlxserve.worker.tasks.transcribe.commits import Samples
from mlxserve.worker.tasks.transcribe.models.base import SpeechModel
from mlxserve.worker.tasks.transcribe.models.whisper_batch import WhisperRow, decode_step
from mlxserve.worker.tasks.transcribe.models.whisper_layers import (
    WhisperLayers,
    WindowCache,
    window_bytes,
)
from mlxserve.worker.tasks.transcribe.models.whisper_tokens import TimestampRules, split_segments
from mlxserve.worker.tasks.transcribe.passes import Resumable
from mlxserve.worker.tasks.transcribe.windowed import EncodedWindow, LanguagePrior

# Text that compresses this well is a loop. Whisper's own 2.4 takes a speaker's refrain for one.
_MAX_COMPRESSION_RATIO = 4.0
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
_MULTILINGUAL_VOCABULARY = 51865
# The start of the earlier text, the start of the transcript, its language and its task.
_CONTROL_TOKENS = 4


class Whisper(SpeechModel):
    """The adapter for Whisper, with its own decoding loop."""

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        self._dims = whisper.ModelDimensions.from_dict(checkpoint.config)
        self._multilingual = self._dims.n_vocab >= _MULTILINGUAL_VOCABULARY
        self.supported_options = [
            "words",
            "prompt",
            "keywords",
            "language",
            "languages",
            "temperature",
        ]
        self.languages = ["en"]
        if self._multilingual:
            self.supported_options.append("translate")
            # The newest models have one language more, and one token more.
            self.languages = list(LANGUAGES)[: 99 + self._dims.n_vocab - _MULTILINGUAL_VOCABULARY]
        self._hf_tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self._rules = TimestampRules(self._tokenizer("en", False), self._dims.n_vocab)
        self.context_length, self.end_token = self._dims.n_text_ctx, self._rules.end
        self._max_hint_tokens: int = self._dims.n_text_ctx // 2 - _CONTROL_TOKENS

    def load(self, float32: bool) -> None:
        super().load(float32)
        self._layers = WhisperLayers(self._module)
        self.window_bytes = window_bytes(self._dims, self._dtype)

    def _build(self, folder: Path, float32: bool) -> Any:
        """Build and load the model.

        The library's loader always casts to float16, which is ten times slower on a CPU.
        """
        module = whisper.Model(self._dims, mx.float32 if float32 else mx.float16)
        stored: dict[str, Any] = {}
        for file in weight_files(folder):
            stored |= mx.load(str(file))  # type: ignore[arg-type]
        heads = stored.pop("alignment_heads", None)
        weights = module.sanitize(stored)
        # It is tied to the token embeddings.
        weights.pop("proj_out.weight", None)
        apply_quantization(module, self._checkpoint.config, weights)
        module.load_weights(list(weights.items()), strict=True)
        listed = read_json(folder / "generation_config.json", required=False).get("alignment_heads")
        if heads is not None:
            listed = heads.tolist()
        if listed:
            module.set_alignment_heads(listed)
        return module

    def notices(self, options: TranscriptionOptions) -> list[Notice]:
        count = len(self._hint(options))
        if count <= self._max_hint_tokens:
            return []
        field = "prompt" if options.prompt else "keywords"
        cause = f"the hints have {count} tokens, and the model reads {self._max_hint_tokens}"
        return [Notice.about(field, cause, lead="left out the start of ")]

    def encode(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[EncodedWindow]:
        features = yield from self._layers.encode(self._spectrogram(samples))
        cache = self._layers.make_cache(features)
        language = options.language
        if not language:
            language = self._detect_language(cache, options.languages or self.languages, prior)
        decoding = self._transcribe(features, cache, len(samples), language, options)
        return EncodedWindow(language, decoding)

    def decode_step(self, rows: Sequence[WhisperRow]) -> None:
        decode_step(self._layers, self._rules, rows)

    def _transcribe(
        self,
        features: mx.array,
        cache: WindowCache,
        num_samples: int,
        language: str,
        options: TranscriptionOptions,
    ) -> Resumable[list[Segment]]:
        """Decode one window, and retry at higher temperatures while the text loops."""
        hint = self._hint(options)[-self._max_hint_tokens :]
        tokenizer = self._tokenizer(language, options.translate)
        fallbacks = [
            fallback for fallback in _FALLBACK_TEMPERATURES if fallback > options.temperature
        ]
        for temperature in (options.temperature, *fallbacks):
            whole = yield from self._decode(cache, tokenizer, hint, temperature)
            if whole.compression_ratio < _MAX_COMPRESSION_RATIO:
                break
        cache.release()
        truncated = len(whole.tokens) == self._dims.n_text_ctx // 2
        spans = split_segments(whole.tokens, tokenizer, num_samples / RATE, truncated)
        segments = [
            replace(whole, start=start, end=end, tokens=tokens, text=self.detokenize(tokens))
            for start, end, tokens in spans
        ]
        if options.words and segments:
            yield None
            segments = self._with_words(segments, features, _count_frames(num_samples), tokenizer)
        return segments

    def _tokenizer(self, language: str, translate: bool) -> Any:
        task = "translate" if translate else "transcribe"
        count = len(self.languages)
        return whisper.HFTokenizerWrapper(
            self._hf_tokenizer, self._multilingual, count, language, task
        )

    def detokenize(self, tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token < self._rules.end]
        return str(self._hf_tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False))

    def _spectrogram(self, samples: Samples) -> mx.array:
        """The encoder's input. It is padded, and not the samples, which would come out as "you"."""
        mel = audio.log_mel_spectrogram(samples, self._dims.n_mels, padding=audio.N_FFT)
        padded: mx.array = audio.pad_or_trim(
            mel[: _count_frames(len(samples))], audio.N_FRAMES, axis=0
        )
        return padded[None].astype(self._dtype)

    def _hint(self, options: TranscriptionOptions) -> list[int]:
        """The prompt and the keywords, which Whisper takes as the text before its window."""
        text = (options.prompt or "").strip()
        if options.keywords:
            text = f"{text} {', '.join(options.keywords)}.".strip()
        if not text:
            return []
        # Text only: a control token that was typed in the prompt must not act as one.
        tokens = self._hf_tokenizer.encode(
            " " + text, add_special_tokens=False, split_special_tokens=True
        )
        return [token for token in tokens if token < self._rules.end]

    def _detect_language(
        self, cache: WindowCache, candidates: Collection[str], prior: LanguagePrior | None
    ) -> str:
        """Return the likeliest of the candidates."""
        if not self._multilingual:
            return "en"
        tokenizer = self._tokenizer("en", False)
        (hidden,) = self._layers.decode([mx.array([tokenizer.sot])], [cache])
        logits = self._layers.logits(hidden)[0]
        listed = zip(tokenizer.all_language_codes, tokenizer.all_language_tokens, strict=False)
        tokens: dict[str, int] = {code: token for code, token in listed if code in candidates}
        probabilities = mx.softmax(logits[mx.array(list(tokens.values()))])
        if prior and prior.code in tokens:
            probabilities[list(tokens).index(prior.code)] *= prior.weight
        return list(tokens)[int(probabilities.argmax())]

    def _decode(
        self, cache: WindowCache, tokenizer: Any, hint: list[int], temperature: float
    ) -> Resumable[Segment]:
        """Decode a window into one segment, with its tokens and scores but no times yet."""
        cache.clear_text()
        row = WhisperRow(cache, tokenizer, hint, temperature, self._dims.n_text_ctx // 2)
        yield row
        return Segment(
            start=0,
            end=0,
            text="",
            tokens=row.tokens,
            temperature=temperature,
            avg_logprob=row.total_logprob / (len(row.tokens) + 1),
            compression_ratio=compression_ratio(self.detokenize(row.tokens)),
            no_speech_prob=float(row.no_speech_prob),
        )

    def _with_words(
        self, segments: list[Segment], features: mx.array, frames: int, tokenizer: Any
    ) -> list[Segment]:
        """Add word timestamps, from the decoder's cross-attention."""
        # The library would run the encoder again. It is given one that has been run.
        encoded = SimpleNamespace(
            alignment_heads=self._module.alignment_heads,
            forward_with_cross_qk=lambda _, tokens: self._module.decoder(tokens, features)[::2],
        )
        aligned: list[dict[str, Any]] = [
            {"seek": 0, "start": segment.start, "end": segment.end, "tokens": segment.tokens}
            for segment in segments
        ]
        timing.add_word_timestamps(
            segments=aligned,
            model=encoded,
            tokenizer=tokenizer,
            mel=features[0],
            num_frames=frames,
            last_speech_timestamp=0.0,
        )
        return [
            replace(
                segment,
                start=min(segment.start, float(times["start"])),
                words=[
                    Word(word["word"].strip(), word["start"], word["end"])
                    for word in times["words"]
                ],
            )
            for segment, times in zip(segments, aligned, strict=True)
        ]


def _count_frames(num_samples: int) -> int:
    """How many frames of the spectrogram hold audio."""
    return max(num_samples // int(audio.HOP_LENGTH), 2)
