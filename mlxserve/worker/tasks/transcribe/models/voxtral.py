"""Voxtral Realtime, a frame at a time, from mlx-audio's streaming parts.

Its own session keeps every frame, and stops at an end token and after some minutes. This one has
bounded memory, and never stops.
"""

import math
from typing import Any

import mlx.core as mx
from mlx_audio.stt.models.voxtral_realtime import streaming
from mlx_audio.stt.models.voxtral_realtime.audio import compute_mel_filters
from mlx_audio.stt.models.voxtral_realtime.decoder import compute_time_embedding
from mlx_audio.stt.models.voxtral_realtime.tokenizer import TekkenTokenizer

from mlxserve.hub.checkpoint.files import read_json
from mlxserve.models.arrays import arrays_in
from mlxserve.protocol.transcription import RATE, TranscriptionOptions
from mlxserve.worker.tasks.transcribe.commits import AudioDecoder, Samples
from mlxserve.worker.tasks.transcribe.models.base import SpeechModel
from mlxserve.worker.tasks.transcribe.streaming import FRAME, StreamingDecoder


class VoxtralRealtime(SpeechModel):
    """The `StreamingModel` adapter for Voxtral Realtime."""

    def load(self, float32: bool) -> None:
        read_json(self._checkpoint.folder / "tekken.json")
        super().load(float32)
        config = self._module.config
        self._tokenizer = TekkenTokenizer.from_model_path(self._checkpoint.folder)
        self.lead_frames: int = config.n_left_pad_tokens
        self.delay_frames: int = math.ceil(config.transcription_delay_ms * RATE / 1000 / FRAME)
        # The loader derived these before the weights took their final type.
        delay = compute_time_embedding(float(self.delay_frames), config.decoder.dim)
        self._module.decoder.precompute_ada_scales(delay.astype(self._dtype))

    def decoder(self, options: TranscriptionOptions) -> AudioDecoder:
        return StreamingDecoder(self, options)

    def stream(self) -> "VoxtralStream":
        return VoxtralStream(self._module, self._tokenizer, self.lead_frames + self.delay_frames)


class VoxtralStream:
    """One context's spectrogram, encoder state and KV cache."""

    def __init__(self, module: Any, tokenizer: Any, padded_frames: int) -> None:
        encoding = module.config.audio_encoding_args
        filters = compute_mel_filters(
            encoding.num_mel_bins, encoding.window_size, encoding.sampling_rate
        )
        self._mel = streaming.StreamingMel(
            mx.array(filters, mx.float32),
            encoding.window_size,
            encoding.hop_length,
            encoding.global_log_mel_max,
        )
        self._stages = [
            streaming.StreamingConvStem(module.encoder),
            streaming.StreamingEncoder(module.encoder),
            streaming.StreamingDownsampler(module.encoder),
        ]
        self._module = module
        self._tokenizer = tokenizer
        self._padded_frames = padded_frames
        self._cache = module.decoder.make_cache()
        self._frame = 0
        self.token: int = module.config.bos_token_id

    def step(self, samples: Samples) -> bytes:
        features = self._mel.append(samples)
        self._mel.trim(self._frame * FRAME)
        for stage in self._stages:
            features = stage.step(features)
        decoder = self._module.decoder
        hidden, _ = decoder.forward(
            features + decoder.embed_token(self.token), self._frame, self._cache
        )
        self._frame += 1
        if self._frame <= self._padded_frames:
            mx.eval(arrays_in(self._cache))
            self.token = self._module.config.streaming_pad_token_id
        else:
            self.token = int(mx.argmax(decoder.logits(hidden[0])))
        return bytes(self._tokenizer.token_bytes(self.token))
