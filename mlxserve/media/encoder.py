"""Encodes speech with PyAV, a chunk at a time."""

from fractions import Fraction
from typing import IO, NamedTuple

import av
import av.filter

from mlxserve.protocol.synthesis import SAMPLE_RATE, AudioChunk, Encoding


class _Encoding(NamedTuple):
    container: str
    codec: str
    bit_rate: int = 0


_ENCODINGS: dict[Encoding, _Encoding] = {
    "mp3": _Encoding("mp3", "libmp3lame", 64_000),
    "opus": _Encoding("ogg", "libopus", 48_000),
    "aac": _Encoding("adts", "aac", 64_000),
    "flac": _Encoding("flac", "flac"),
    "wav": _Encoding("wav", "pcm_s16le"),
    "pcm": _Encoding("s16le", "pcm_s16le"),
    "mulaw": _Encoding("mulaw", "pcm_mulaw"),
    "alaw": _Encoding("alaw", "pcm_alaw"),
}
_OPTIONS = {
    # Write each packet at once. Ogg would otherwise gather a second of them into a page.
    "flush_packets": "1",
    "page_duration": "100000",
    # Leave out FFmpeg's tags, so that a WAV header has the 44 bytes which simple players skip.
    "fflags": "bitexact",
}
# FFmpeg's filter slows sound by at most this, so a slower tempo takes two of them.
_SLOWEST_TEMPO = 0.5


class AudioEncoder:
    """Writes chunks to a file in one format, as mono.

    If the file can seek, closing puts the length in its header.
    """

    def __init__(self, file: IO[bytes], audio_format: Encoding, rate: int = SAMPLE_RATE) -> None:
        encoding = _ENCODINGS[audio_format]
        self._container = av.open(file, "w", encoding.container, container_options=_OPTIONS)
        stream = self._container.add_stream(encoding.codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._stream.bit_rate = encoding.bit_rate
        self._filters: av.filter.Graph | None = None
        self._rate = rate
        self._samples_in = 0
        self.samples_out = 0

    def write(self, chunk: AudioChunk) -> None:
        frame = av.AudioFrame("s16", "mono", len(chunk.pcm) // 2, align=1)
        frame.planes[0].update(chunk.pcm)
        frame.sample_rate, frame.time_base = chunk.sample_rate, Fraction(1, chunk.sample_rate)
        frame.pts = self._samples_in
        self._samples_in += frame.samples
        self._filters = self._filters or _build_filters(chunk, self._rate)
        self._encode(self._filters, frame)

    def close(self) -> None:
        """Write what the filters and the codec hold back, and end the file."""
        if self._filters:
            self._encode(self._filters, None)
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def _encode(self, filters: av.filter.Graph, frame: av.AudioFrame | None) -> None:
        filters.push(frame)
        while True:
            try:
                filtered = filters.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(filtered, av.AudioFrame)
            filtered.pts, filtered.time_base = self.samples_out, Fraction(1, self._rate)
            self.samples_out += filtered.samples
            self._container.mux(self._stream.encode(filtered))


def _build_filters(chunk: AudioChunk, rate: int) -> av.filter.Graph:
    """Filters that change the tempo, keeping the pitch, and resample."""
    tempos = [chunk.tempo] if chunk.tempo >= _SLOWEST_TEMPO else [chunk.tempo**0.5] * 2
    graph = av.filter.Graph()
    # A graph is a reference cycle, so its threads would stay until a collection.
    graph.threads = 1
    graph.link_nodes(
        graph.add_abuffer(format="s16", sample_rate=chunk.sample_rate, layout="mono"),
        *(graph.add("atempo", str(tempo)) for tempo in tempos if tempo != 1),
        graph.add("aresample", str(rate)),
        graph.add("abuffersink"),
    ).configure()
    return graph
