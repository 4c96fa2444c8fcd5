"""Whisper, a layer and a token at a time: its own `generate` cannot be interrupted."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.activations import gelu
from mlx_audio.stt.models.whisper import audio, timing, whisper
from mlx_audio.stt.models.whisper.decoding import compression_ratio
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES
from mlx_audio.utils import apply_quantization
from msgspec.structs import replace
from transformers import AutoTokenizer

from mlxserve.core.speech import RATE, Segment, TranscriptionOptions, Word
from mlxserve.hub.files import broken, read_json, weight_files
from mlxserve.worker.models.checkpoint import Checkpoint
from mlxserve.worker.transcribe.commits import Pass, Samples
from mlxserve.worker.transcribe.models.base import SpeechModel
from mlxserve.worker.transcribe.models.whisper_tokens import Grammar, split_segments
from mlxserve.worker.transcribe.windowed import Recognized

# Text that packs this well is a loop. Whisper's own 2.4 takes a speaker's refrain for one.
_LOOPING = 4.0
_WARMER = (0.2, 0.4, 0.6, 0.8)
_MULTILINGUAL_VOCABULARY = 51865


class Whisper(SpeechModel):
    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        super().__init__(checkpoint, trusted)
        self._dims = whisper.ModelDimensions.from_dict(checkpoint.config)
        self._multilingual = self._dims.n_vocab >= _MULTILINGUAL_VOCABULARY
        # The newest models have one language more, and one token more.
        count = self._dims.n_vocab - _MULTILINGUAL_VOCABULARY + 99 if self._multilingual else 1
        self.languages = list(LANGUAGES)[:count]
        self.honours = ["words", "prompt", "temperature", *["translate"] * self._multilingual]
        if not any(
            (checkpoint.folder / name).exists() for name in ("tokenizer.json", "vocab.json")
        ):
            like = "large-v3" if count > 99 else "tiny" if self._multilingual else "tiny.en"
            raise broken(
                checkpoint.folder / "tokenizer.json",
                "is missing, as in many conversions: copy it and tokenizer_config.json from "
                f"openai/whisper-{like}",
            )
        self._vocabulary = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._grammar = Grammar(self._tokenizer("en", False), self._dims.n_vocab)
        self.context_length, self.end_token = self._dims.n_text_ctx, self._grammar.end

    def _build(self, folder: Path, float32: bool) -> Any:
        """The library's loader always casts to float16, which is ten times slower on a CPU."""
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

    def recognize(self, samples: Samples, options: TranscriptionOptions) -> Pass[Recognized]:
        features, frames = yield from self._encode(samples)
        language = options.language or self._detect_language(features)
        tokenizer = self._tokenizer(language, options.translate)
        warmer = [each for each in _WARMER if each > options.temperature]
        for temperature in (options.temperature, *warmer):
            whole = yield from self._decode(features, tokenizer, options.prompt, temperature)
            if whole.compression_ratio < _LOOPING:
                break
        cut_off = len(whole.tokens) == self._dims.n_text_ctx // 2
        spans = split_segments(whole.tokens, tokenizer, len(samples) / RATE, cut_off)
        segments = [
            replace(whole, start=start, end=end, tokens=tokens, text=self.text_of(tokens))
            for start, end, tokens in spans
        ]
        if options.words and segments:
            yield
            segments = self._with_words(segments, features, frames, tokenizer)
        return Recognized(segments, language)

    def _tokenizer(self, language: str, translate: bool) -> Any:
        task = "translate" if translate else "transcribe"
        count = len(self.languages)
        return whisper.HFTokenizerWrapper(
            self._vocabulary, self._multilingual, count, language, task
        )

    def text_of(self, tokens: list[int]) -> str:
        words = [each for each in tokens if each < self._grammar.end]
        return str(self._vocabulary.decode(words, clean_up_tokenization_spaces=False))

    def _encode(self, samples: Samples) -> Pass[tuple[mx.array, int]]:
        """The spectrogram is padded and not the samples: padded samples are heard as "you"."""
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

    def _detect_language(self, features: mx.array) -> str:
        if not self._multilingual:
            return "en"
        tokenizer = self._tokenizer("en", False)
        logits = self._module.logits(mx.array([[tokenizer.sot]]), features)[0, 0]
        best = int(mx.argmax(logits[mx.array(tokenizer.all_language_tokens)]))
        return str(tokenizer.all_language_codes[best])

    def _decode(
        self, features: mx.array, tokenizer: Any, prompt: str | None, temperature: float
    ) -> Pass[Segment]:
        """All of a window's tokens, with their measures, as one segment that has no times yet."""
        limit = self._dims.n_text_ctx // 2
        given = list(tokenizer.sot_sequence)
        if prompt:
            # Text only: a control token that was typed in the prompt must not act as one.
            hint = self._vocabulary.encode(
                " " + prompt.strip(), add_special_tokens=False, split_special_tokens=True
            )
            hint = [token for token in hint if token < tokenizer.eot]
            given = [tokenizer.sot_prev, *hint[-(limit - len(given) - 1) :], *given]
        random = np.random.default_rng(0)
        tokens: list[int] = []
        total, cache, no_speech = 0.0, None, 0.0
        while len(tokens) < limit:
            logits, cache, _ = self._module.decoder(
                mx.array([tokens[-1:] or given]), features, cache
            )
            if not tokens and tokenizer.no_speech is not None:
                at_start = logits[0, given.index(tokenizer.sot)].astype(mx.float32)
                no_speech = float(mx.softmax(at_start)[tokenizer.no_speech])
            scores = self._grammar.logprobs(np.array(logits[0, -1].astype(mx.float32)), tokens)
            noise = random.gumbel(size=len(scores)) * temperature if temperature else 0
            token = int((scores + noise).argmax())
            total += float(scores[token])
            if token == self._grammar.end:
                break
            tokens.append(token)
            yield
        ratio = compression_ratio(self.text_of(tokens))
        return Segment(
            0, 0, "", [], tokens, temperature, total / (len(tokens) + 1), ratio, no_speech
        )

    def _with_words(
        self, segments: list[Segment], features: mx.array, frames: int, tokenizer: Any
    ) -> list[Segment]:
        # The library would run the encoder again. It is given one that has been run.
        encoded = SimpleNamespace(
            alignment_heads=self._module.alignment_heads,
            forward_with_cross_qk=lambda _, tokens: self._module.decoder(tokens, features)[::2],
        )
        timed: list[dict[str, Any]] = [
            {"seek": 0, "start": each.start, "end": each.end, "tokens": each.tokens}
            for each in segments
        ]
        timing.add_word_timestamps(
            segments=timed,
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
                words=[Word(w["word"].strip(), w["start"], w["end"]) for w in times["words"]],
            )
            for segment, times in zip(segments, timed, strict=True)
        ]
