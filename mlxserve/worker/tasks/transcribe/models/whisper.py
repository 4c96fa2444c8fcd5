"""Whisper, run a layer and a token at a time, since its own `generate` cannot be interrupted."""

from collections.abc import Collection, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn.layers.activations import gelu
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
from mlxserve.worker.tasks.transcribe.commits import Resumable, Samples
from mlxserve.worker.tasks.transcribe.models.base import SpeechModel
from mlxserve.worker.tasks.transcribe.models.whisper_tokens import TimestampRules, split_segments
from mlxserve.worker.tasks.transcribe.windowed import LanguagePrior, WindowResult

# Text that compresses this well is a loop. Whisper's own 2.4 takes a speaker's refrain for one.
_MAX_COMPRESSION_RATIO = 4.0
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
_MULTILINGUAL_VOCABULARY = 51865
# The start of the earlier text, the start of the transcript, its language and its task.
_CONTROL_TOKENS = 4


class _LaunchedStep(NamedTuple):
    """A decode step's results, which the device may still be computing."""

    token: mx.array
    logprob: mx.array
    logits: mx.array


class Whisper(SpeechModel):
    """The adapter for Whisper, with its own decoding loop."""

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        self._dims = whisper.ModelDimensions.from_dict(checkpoint.config)
        self._multilingual = self._dims.n_vocab >= _MULTILINGUAL_VOCABULARY
        # The newest models have one language more, and one token more.
        count = self._dims.n_vocab - _MULTILINGUAL_VOCABULARY + 99 if self._multilingual else 1
        self.languages = list(LANGUAGES)[:count]
        self.supported_options = [
            "words",
            "prompt",
            "keywords",
            "language",
            "languages",
            "temperature",
            *["translate"] * self._multilingual,
        ]
        self._hf_tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self._rules = TimestampRules(self._tokenizer("en", False), self._dims.n_vocab)
        self.context_length, self.end_token = self._dims.n_text_ctx, self._rules.end
        self._max_hint_tokens: int = self._dims.n_text_ctx // 2 - _CONTROL_TOKENS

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
        if listed := listed if heads is None else heads.tolist():
            module.set_alignment_heads(listed)
        return module

    def notices(self, options: TranscriptionOptions) -> list[Notice]:
        if (count := len(self._hint(options))) <= self._max_hint_tokens:
            return []
        field = "prompt" if options.prompt else "keywords"
        cause = f"the hints have {count} tokens, and the model reads {self._max_hint_tokens}"
        return [Notice.about(field, cause, lead="left out the start of ")]

    def recognize(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[WindowResult]:
        """Transcribe one window, and retry at higher temperatures while the text loops."""
        features, frames = yield from self._encode(samples)
        candidates = options.languages or self.languages
        language = options.language or self._detect_language(features, candidates, prior)
        hint = self._hint(options)[-self._max_hint_tokens :]
        tokenizer = self._tokenizer(language, options.translate)
        fallbacks = [
            fallback for fallback in _FALLBACK_TEMPERATURES if fallback > options.temperature
        ]
        for temperature in (options.temperature, *fallbacks):
            whole = yield from self._decode(features, tokenizer, hint, temperature)
            if whole.compression_ratio < _MAX_COMPRESSION_RATIO:
                break
        truncated = len(whole.tokens) == self._dims.n_text_ctx // 2
        spans = split_segments(whole.tokens, tokenizer, len(samples) / RATE, truncated)
        segments = [
            replace(whole, start=start, end=end, tokens=tokens, text=self.detokenize(tokens))
            for start, end, tokens in spans
        ]
        if options.words and segments:
            yield
            segments = self._with_words(segments, features, frames, tokenizer)
        return WindowResult(segments, language)

    def _tokenizer(self, language: str, translate: bool) -> Any:
        task = "translate" if translate else "transcribe"
        count = len(self.languages)
        return whisper.HFTokenizerWrapper(
            self._hf_tokenizer, self._multilingual, count, language, task
        )

    def detokenize(self, tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token < self._rules.end]
        return str(self._hf_tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False))

    def _encode(self, samples: Samples) -> Resumable[tuple[mx.array, int]]:
        """Run the encoder. Returns its output, and how many frames hold audio.

        The spectrogram is padded and not the samples, since padded samples are transcribed as
        "you".
        """
        mel = audio.log_mel_spectrogram(samples, self._dims.n_mels, padding=audio.N_FFT)
        frames = max(len(samples) // audio.HOP_LENGTH, 2)
        hidden = audio.pad_or_trim(mel[:frames], audio.N_FRAMES, axis=0)[None].astype(self._dtype)
        encoder = self._module.encoder
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(hidden))))
        hidden += whisper.sinusoids(*hidden.shape[1:]).astype(self._dtype)
        for block in encoder.blocks:
            mx.eval(hidden)
            yield
            hidden, _, _ = block(hidden)
        return encoder.ln_post(hidden), frames

    def _hint(self, options: TranscriptionOptions) -> list[int]:
        """The prompt and the keywords, which Whisper takes as the text before its window."""
        keywords = ", ".join(options.keywords) + "." if options.keywords else ""
        text = f"{(options.prompt or '').strip()} {keywords}".strip()
        if not text:
            return []
        # Text only: a control token that was typed in the prompt must not act as one.
        tokens = self._hf_tokenizer.encode(
            " " + text, add_special_tokens=False, split_special_tokens=True
        )
        return [token for token in tokens if token < self._rules.end]

    def _detect_language(
        self, features: mx.array, candidates: Collection[str], prior: LanguagePrior | None
    ) -> str:
        """Return the likeliest of the candidates."""
        if not self._multilingual:
            return "en"
        tokenizer = self._tokenizer("en", False)
        logits = self._module.logits(mx.array([[tokenizer.sot]]), features)[0, 0]
        listed = zip(tokenizer.all_language_codes, tokenizer.all_language_tokens, strict=False)
        tokens: dict[str, int] = {code: token for code, token in listed if code in candidates}
        probabilities = mx.softmax(logits[mx.array(list(tokens.values()))].astype(mx.float32))
        if prior and prior.code in tokens:
            probabilities[list(tokens).index(prior.code)] *= prior.weight
        return list(tokens)[int(probabilities.argmax())]

    def _decode(
        self, features: mx.array, tokenizer: Any, hint: list[int], temperature: float
    ) -> Resumable[Segment]:
        """Decode a window into one segment, with its tokens and scores but no times yet."""
        limit = self._dims.n_text_ctx // 2
        prefix = list(tokenizer.sot_sequence)
        if hint:
            prefix = [tokenizer.sot_prev, *hint, *prefix]
        tokens: list[int] = []
        total, no_speech = 0.0, 0.0
        steps = self._launch_steps(features, prefix, temperature, limit)
        pending = next(steps, None)
        while step := pending:
            # Launch the next step before reading this one, so that the device works meanwhile.
            pending = next(steps, None)
            if not tokens and tokenizer.no_speech is not None:
                at_start = step.logits[0, prefix.index(tokenizer.sot)].astype(mx.float32)
                no_speech = float(mx.softmax(at_start)[tokenizer.no_speech])
            token = int(step.token)
            total += float(step.logprob)
            if token == self._rules.end:
                break
            tokens.append(token)
            yield
        ratio = compression_ratio(self.detokenize(tokens))
        return Segment(
            0, 0, "", [], tokens, temperature, total / (len(tokens) + 1), ratio, no_speech
        )

    def _launch_steps(
        self, features: mx.array, prefix: list[int], temperature: float, limit: int
    ) -> Iterator[_LaunchedStep]:
        """Launch one decode step each time that it is advanced, and never wait for the device."""
        random = np.random.default_rng(0)
        inputs, cache, state = mx.array([prefix]), None, None
        for _ in range(limit):
            logits, cache, _ = self._module.decoder(inputs, features, cache)
            scores = logprobs = self._rules.logprobs(logits[0, -1].astype(mx.float32), state)
            if temperature:
                noise = random.gumbel(size=logprobs.size) * temperature
                scores = logprobs + mx.array(noise.astype(np.float32))
            token = mx.argmax(scores)
            step = _LaunchedStep(token, logprobs[token], logits)
            mx.async_eval(step.token, step.logprob)
            yield step
            inputs, state = token.reshape(1, 1), self._rules.advance(state, token)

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
