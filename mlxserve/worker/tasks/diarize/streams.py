"""One recording's way through mlx-audio's diarization models, a chunk at a time.

Both families remember their speakers in a cache of fixed size, so any length takes the same memory.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mlxserve.protocol.transcription import RATE, Segment

Samples = NDArray[np.float32]

# The first Sortformer was trained on whole recordings of up to 90 s, and does best on long chunks.
_OFFLINE_CHUNK_FRAMES = 750
# The library's default for both of its caches.
_CACHE_FRAMES = 188


class DiarizationStream(Protocol):
    """A model's state for one recording."""

    # How many samples each call of `feed` takes, but for the last.
    chunk_samples: int

    def feed(self, samples: Samples, is_last: bool) -> list[Segment]:
        """Return the turns that are now known, as segments with a speaker and no text."""


class NemotronStream:
    """Nemotron diarization, which buffers its own look-ahead."""

    chunk_samples = 10 * RATE

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = module.init_streaming_state()

    def feed(self, samples: Samples, is_last: bool) -> list[Segment]:
        result, self._state = self._module.feed(samples, self._state, final=is_last)
        return _turns(result)


class SortformerStream:
    """Sortformer, through `feed`. Its `generate_stream` holds a whole file's activations."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = module.init_streaming_state()
        config = module.config.modules_config
        self._frame_samples: int = (
            module.config.processor_config.hop_length
            * module.config.fc_encoder_config.subsampling_factor
        )
        if config.use_aosc:
            self._cache_frames = config.spkcache_len
            self._fifo_frames = config.fifo_len or _CACHE_FRAMES
            # No more than this leaves the FIFO in a step, so longer chunks would make it grow.
            chunk_frames = config.spkcache_update_period
        else:
            self._cache_frames = self._fifo_frames = _CACHE_FRAMES
            chunk_frames = _OFFLINE_CHUNK_FRAMES
        self.chunk_samples: int = chunk_frames * self._frame_samples

    def feed(self, samples: Samples, is_last: bool) -> list[Segment]:
        if len(samples) < self._frame_samples:
            return []
        # The spectrogram has a frame at each end. With the last sample, a chunk would give one
        # frame too many, and the library's times would drift by 80 ms for each chunk.
        result, self._state = self._module.feed(
            samples[:-1], self._state, spkcache_max=self._cache_frames, fifo_max=self._fifo_frames
        )
        return _turns(result)


def _turns(result: Any) -> list[Segment]:
    return [
        Segment(round(turn.start, 3), round(turn.end, 3), "", speaker=str(turn.speaker))
        for turn in result.segments
    ]


# By `model_type`.
STREAMS: dict[str, type[NemotronStream | SortformerStream]] = {
    "nemotron_diarization": NemotronStream,
    "sortformer": SortformerStream,
}
