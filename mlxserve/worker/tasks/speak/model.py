"""The adapter over mlx-audio's text-to-speech models."""

import contextlib
import io
import secrets
from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_audio.tts.utils import load_model
from mlx_lm.utils import dequantize_model
from msgspec.structs import replace

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.voices import read_voices
from mlxserve.models.arrays import arrays_in, dtype_name
from mlxserve.models.loading import load_weights
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import Notice, add_notice
from mlxserve.protocol.synthesis import AudioChunk, SynthesisRequest

# The least sound in a chunk. A cancellation waits for one chunk.
CHUNK_SECONDS = 0.4
_FULL_SCALE = 2**15 - 1


class TtsModel:
    """Any family, through its own `generate`. A subclass says what a family's arguments are.

    It is made without weights, so that a request can be checked before they are loaded.
    """

    takes_instructions = False
    takes_speed = False

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        self._checkpoint = checkpoint
        self._trusted = trusted
        self._voices = read_voices(checkpoint.folder)

    def validate(self, request: SynthesisRequest) -> SynthesisRequest:
        """Return the request with a listed voice, and without what the model cannot do."""
        if request.instructions and not self.takes_instructions:
            # Voice clients send some by default, so they are only a hint.
            add_notice(Notice.about("instructions", "this model takes none", lead="left out "))
            request = replace(request, instructions=None)
        return replace(request, voice=self._voices.find(request.voice))

    def load(self, float32: bool) -> None:
        def build(folder: Path, **_: Any) -> Any:
            # Without these it would guess the family from the folder's name.
            family = self._checkpoint.config["model_type"]
            module = load_model(folder, lazy=True, model_type=family, model_name_parts=[""])
            self._finish_building(module, printed.getvalue())
            return module

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self._module = load_weights(
                self._checkpoint, float32, self._trusted, build, dequantize_model
            )
        # Voices are read from here later, when any folder of links that it loaded from has gone.
        self._module.config.model_path = str(self._checkpoint.folder)
        arrays = arrays_in(self._module.parameters())

        self.dtype = dtype_name(next(a for a in arrays if mx.issubdtype(a.dtype, mx.floating)))

    def speak(self, request: SynthesisRequest) -> Generator[AudioChunk, None, None]:
        """Yield the chunks of one validated sentence.

        The libraries keep the codec's state on the model, so only one of these may be under way.
        """
        rate = self._module.sample_rate
        pieces: list[mx.array] = []

        def chunk(is_last: bool) -> AudioChunk:
            pcm = b"".join(map(_to_pcm, pieces))
            pieces.clear()
            return AudioChunk(pcm, rate, 1.0 if self.takes_speed else request.speed, is_last)

        mx.random.seed(secrets.randbits(63) if request.seed is None else request.seed % 2**64)
        with contextlib.closing(self._generate(request)) as audio:
            for piece in audio:
                pieces.append(piece.astype(mx.float32))
                # The codec decodes this piece while Python builds the next one's graph.
                mx.async_eval(pieces[-1])
                if sum(piece.size for piece in pieces) >= CHUNK_SECONDS * rate:
                    yield chunk(is_last=False)
        yield chunk(is_last=True)

    def _generate(self, request: SynthesisRequest) -> Generator[mx.array, None, None]:
        for result in self._module.generate(request.text, **self._arguments(request)):
            yield result.audio

    def _arguments(self, request: SynthesisRequest) -> dict[str, Any]:
        """The family's keyword arguments for `generate`."""
        return {}

    def _finish_building(self, module: Any, printed: str) -> None:
        """Check or adjust what the family's loader made, given what it printed."""


def _to_pcm(audio: mx.array) -> bytes:
    samples = np.asarray(audio)
    if not np.isfinite(samples).all():
        raise ServeError("the model's samples are not finite: try --dtype float32", Fault.INTERNAL)
    pcm: bytes = (samples.clip(-1, 1) * _FULL_SCALE).round().astype("<i2").tobytes()
    return pcm
