"""Decodes any recording, or a video's audio tracks, to 16 kHz mono."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from mlxserve.media.channels import ChannelMixer, split_channels
from mlxserve.media.container import open_container
from mlxserve.media.endings import EndingCheck
from mlxserve.media.pool import CancelToken
from mlxserve.media.tracks import choose_tracks
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Source
from mlxserve.protocol.transcription import RATE

_FORMATS = {
    "wav": "WAV",
    "flac": "FLAC",
    "mp3": "MP3",
    "ogg": "Ogg, Opus",
    "mov": "M4A, MP4, MOV",
    "matroska": "WebM, MKV",
    "aac": "AAC",
    "aiff": "AIFF",
    "caf": "CAF",
    "avi": "AVI",
    "mpegts": "MPEG-TS",
    "gif": "GIF",
}
# Calls are recorded with no packets while they are muted. Less than this is only jitter.
_GAP_SECONDS = 0.25
# Packets that do not decode, and last this long together, are more than tags.
_DAMAGE_SECONDS = 0.5


class Resampler:
    """Converts frames of any rate and layout to 16 kHz mono, even if those change mid-stream."""

    def __init__(self) -> None:
        self._mixer = ChannelMixer()
        self._inner: av.AudioResampler | None = None
        self._source: tuple[str, str, int] | None = None

    def convert(self, frame: av.AudioFrame) -> bytes:
        frame = self._mixer.mix(frame)
        source = frame.format.name, frame.layout.name, frame.sample_rate
        rest = b""
        if self._inner is None or source != self._source:
            rest = self.flush()
            # A filter graph is a reference cycle, so its threads would stay until a collection.
            self._inner = av.AudioResampler("s16", "mono", RATE, threads=1)
            self._source = source
        frame.pts = None
        return rest + _joined(self._inner.resample(frame))

    def flush(self) -> bytes:
        if self._inner is None:
            return b""
        inner, self._inner = self._inner, None
        return _joined(inner.resample(None))


def _joined(frames: list[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


class _Piece(NamedTuple):
    """Samples, the buffer that they belong in, and the index there. Buffer 0 is the mix."""

    buffer: int
    first: int
    samples: NDArray[np.int16]


class _Output:
    """Resamples a track's mix, or one of its channels, into a buffer."""

    def __init__(self, buffer: int) -> None:
        self._buffer = buffer
        self._resampler = Resampler()
        # The index of its next sample.
        self.cursor = 0

    def convert(self, frame: av.AudioFrame) -> _Piece:
        return self._place(self._resampler.convert(frame))

    def flush(self) -> _Piece:
        return self._place(self._resampler.flush())

    def _place(self, pcm: bytes) -> _Piece:
        piece = _Piece(self._buffer, self.cursor, np.frombuffer(pcm, "<i2"))
        self.cursor += len(piece.samples)
        return piece


class _Track:
    """One track's place in the mix, and in the buffers of its channels if those are kept."""

    def __init__(self, channel_buffers: range) -> None:
        self._mix = _Output(0)
        self._channels = [_Output(buffer) for buffer in channel_buffers]
        self.outputs = [self._mix, *self._channels]
        # The time at which its next frame is due.
        self.clock: float | None = None

    def convert(self, frame: av.AudioFrame) -> Iterator[_Piece]:
        yield self._mix.convert(frame)
        if not self._channels:
            return
        # A broadcast can change its number of channels at any frame.
        parts = split_channels(frame)
        for index, output in enumerate(self._channels):
            yield output.convert(parts[index % len(parts)])


class AudioReader:
    """Mixes a file's tracks into a buffer whose size the caller sets, having reserved the memory.

    A source that is `by_channel` also gets a buffer for each channel of each track. `notices` says
    what could not be heard.
    """

    def __init__(self, file: BinaryIO, source: Source) -> None:
        with contextlib.ExitStack() as stack:
            self._container = container = stack.enter_context(open_sound(file))
            choice = choose_tracks(list(container.streams.audio), source.track)
            self._streams, self.notices = choice
            if container.streams.audio and not self._streams:
                raise ServeError("its audio codec has no decoder")
            if not self._streams:
                raise ServeError("it has no sound")
            self._ending = EndingCheck(container, self._streams[0], file)
            self._stack = stack.pop_all()
        start, end = source.start, source.end
        stated = (container.duration or 0) / av.time_base
        # Only an estimate: an MP3's comes from its first frames, and a browser's WebM has none.
        self.estimate = math.ceil(max(min(stated, end or stated) - start, 0) * RATE)
        self._tracks: dict[int, _Track] = {}
        channel_counts = [max(stream.channels, 1) for stream in self._streams]
        keeps_channels = source.by_channel and sum(channel_counts) > 1
        self.num_buffers = 1
        for stream, count in zip(self._streams, channel_counts, strict=True):
            first = self.num_buffers
            if keeps_channels:
                self.num_buffers += count
            self._tracks[stream.index] = _Track(range(first, self.num_buffers))
        self._buffers = [np.zeros(0, "<i2") for _ in range(self.num_buffers)]
        self.count = 0
        self._origin = (container.start_time or 0) / av.time_base
        # The time of the first sample, on the source's clock.
        self.begins: float | None = None
        if self._streams[1:]:
            # The first packet in the file need not be of the track that starts first.
            self.begins = max(min(map(_start_seconds, self._streams)) - self._origin, start)
        self._pieces = self._decode(start, math.inf if end is None else end)
        self._piece = _Piece(0, 0, np.zeros(0, "<i2"))

    @property
    def channels(self) -> list[NDArray[np.int16]]:
        """Each channel's samples, if they are kept."""
        return self._buffers[1:]

    def close(self) -> None:
        self._stack.close()

    def fill(self, capacity: int, token: CancelToken) -> bool:
        """Grow each buffer to `capacity` samples, and decode into them.

        Return whether the audio ended.
        """
        self._resize(capacity)
        while True:
            buffer, first, samples = self._piece
            if len(samples):
                last = first + len(samples)
                if last > capacity:
                    return False
                if buffer == 0:
                    # An average cannot clip, and a speech model amplifies what is quiet.
                    samples = (samples / len(self._streams)).astype("<i2")
                self._buffers[buffer][first:last] += samples
                self.count = max(self.count, last)
            token.check()
            piece = next(self._pieces, None)
            if piece is None:
                return True
            self._piece = piece

    def finish(self) -> tuple[memoryview, bytes]:
        """Return the mix's samples and their digest.

        The buffers are shrunk, as a slice would free nothing.
        """
        self._resize(self.count)
        pcm = self._buffers[0].view(np.uint8).data
        return pcm, hashlib.sha256(pcm).digest()

    def _resize(self, size: int) -> None:
        for buffer in self._buffers:
            buffer.resize(size, refcheck=False)

    def _decode(self, start: float, end: float) -> Iterator[_Piece]:
        """Yield pieces of each track between two times."""
        if start:
            self._container.seek(round((start + self._origin) * av.time_base))
        unfinished = set(self._tracks)
        for index, frame in self._frames():
            track = self._tracks[index]
            time = start if frame.time is None else frame.time - self._origin
            if time >= end:
                unfinished.discard(index)
                if not unfinished:
                    break
            elif time >= start or not start:
                if self.begins is None:
                    self.begins = max(time, 0)
                if track.clock is None or time - track.clock > _GAP_SECONDS:
                    track.clock = max(time, self.begins)
                    for output in track.outputs:
                        output.cursor = round((track.clock - self.begins) * RATE)
                track.clock += frame.samples / frame.sample_rate
                yield from track.convert(frame)
        for track in self._tracks.values():
            for output in track.outputs:
                yield output.flush()

    def _frames(self) -> Iterator[tuple[int, av.AudioFrame]]:
        """Yield the heard tracks' frames with their streams' indexes, and note what is missing."""
        heard = {stream.index for stream in self._streams}
        num_good = num_bad = 0
        lost_seconds = 0.0
        for packet in self._container.demux():
            frames, decodes = [], True
            if packet.stream.index in heard:
                try:
                    frames = packet.decode()
                    num_good += 1
                except av.InvalidDataError:
                    # Tags, and the seams of files that were joined, do not decode either.
                    decodes = False
                    num_bad += 1
                    lost_seconds += float((packet.duration or 0) * (packet.time_base or 0))
            self._ending.see(packet, decodes)
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                yield packet.stream.index, frame
        if num_bad > 3 * num_good:
            raise ServeError("it is damaged: most of it does not decode")
        if lost_seconds >= _DAMAGE_SECONDS:
            self.notices.append(f"left out {lost_seconds:.1f} s of the sound: the file is damaged")
        if self._ending.is_truncated:
            reached = (self.begins or 0) + self.count / RATE
            self.notices.append(f"the file is truncated: its sound breaks off at {reached:.1f} s")


def open_sound(file: BinaryIO) -> contextlib.AbstractContextManager[InputContainer]:
    """Open a recording or a video."""
    return open_container(file, "sound", _FORMATS)


def _start_seconds(stream: av.AudioStream) -> float:
    return float((stream.start_time or 0) * (stream.time_base or 0))
