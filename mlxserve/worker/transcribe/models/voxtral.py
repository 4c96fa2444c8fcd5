"""Voxtral Realtime, a row at a time, from mlx-audio's streaming parts.

Its own session keeps every row, and stops at an end token and after some minutes. This one has
bounded memory, and never stops.
"""

import math
from typing import Any

import mlx.core as mx
from mlx_audio.stt.models.voxtral_realtime import streaming
from mlx_audio.stt.models.voxtral_realtime.audio import compute_mel_filters
from mlx_audio.stt.models.voxtral_realtime.decoder import compute_time_embedding
from mlx_audio.stt.models.voxtral_realtime.tokenizer import TekkenTokenizer

from mlxserve.core.speech import RATE, TranscriptionOptions
from mlxserve.hub.files import read_json
from mlxserve.worker.arrays import arrays_in
from mlxserve.worker.transcribe.commits import Decoder, Samples
from mlxserve.worker.transcribe.models.base import SpeechModel
from mlxserve.worker.transcribe.native import ROW, NativeDecoder


class VoxtralRealtime(SpeechModel):
    def load(self, float32: bool) -> None:
        read_json(self._checkpoint.folder / "tekken.json")
        super().load(float32)
        config = self._module.config
        self._tokenizer = TekkenTokenizer.from_model_path(self._checkpoint.folder)
        self.lead_rows: int = config.n_left_pad_tokens
        self.delay_rows: int = math.ceil(config.transcription_delay_ms * RATE / 1000 / ROW)
        # The loader derived these before the weights took their final type.
        delay = compute_time_embedding(float(self.delay_rows), config.decoder.dim)
        self._module.decoder.precompute_ada_scales(delay.astype(self._dtype))

    def decoder(self, options: TranscriptionOptions) -> Decoder:
        return NativeDecoder(self, options)

    def stream(self) -> "VoxtralStream":
        return VoxtralStream(self._module, self._tokenizer, self.lead_rows + self.delay_rows)


class VoxtralStream:
    def __init__(self, module: Any, tokenizer: Any, padded_rows: int) -> None:
        sound = module.config.audio_encoding_args
        filters = compute_mel_filters(sound.num_mel_bins, sound.window_size, sound.sampling_rate)
        self._mel = streaming.StreamingMel(
            mx.array(filters, mx.float32),
            sound.window_size,
            sound.hop_length,
            sound.global_log_mel_max,
        )
        self._stages = [
            streaming.StreamingConvStem(module.encoder),
            streaming.StreamingEncoder(module.encoder),
            streaming.StreamingDownsampler(module.encoder),
        ]
        self._module = module
        self._tokenizer = tokenizer
        self._padded_rows = padded_rows
        self._cache = module.decoder.make_cache()
        self._row = 0
        self.token: int = module.config.bos_token_id

    def step(self, samples: Samples) -> bytes:
        sound = self._mel.append(samples)
        self._mel.trim(self._row * ROW)
        for stage in self._stages:
            sound = stage.step(sound)
        decoder = self._module.decoder
        hidden, _ = decoder.forward(sound + decoder.embed_token(self.token), self._row, self._cache)
        self._row += 1
        if self._row <= self._padded_rows:
            mx.eval(arrays_in(self._cache))
            self.token = self._module.config.streaming_pad_token_id
        else:
            self.token = int(mx.argmax(decoder.logits(hidden[0])))
        return bytes(self._tokenizer.token_bytes(self.token))
