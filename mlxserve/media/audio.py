"""Decodes any recording, or a video's audio tracks, to 16 kHz mono."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from mlxserve.media.channels import ChannelMixer
from mlxserve.media.container import open_container
from mlxserve.media.endings import EndingCheck
from mlxserve.media.pool import CancelToken
from mlxserve.media.sound import NoDecoder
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
        rest = self.flush() if source != self._source else b""
        self._inner, self._source = self._inner or av.AudioResampler("s16", "mono", RATE), source
        frame.pts = None
        return rest + _joined(self._inner.resample(frame))

    def flush(self) -> bytes:
        inner, self._inner = self._inner, None
        return _joined(inner.resample(None)) if inner else b""


def _joined(frames: list[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


@dataclass
class _Track:
    """One track's place in the mix."""

    resampler: Resampler = field(default_factory=Resampler)
    # The time at which its next frame is due, and the index of its next sample.
    clock: float | None = None
    cursor: int = 0

    def place(self, pcm: bytes) -> tuple[int, NDArray[np.int16]]:
        """Return the index at which these samples belong, with them, and move past them."""
        samples, first = np.frombuffer(pcm, "<i2"), self.cursor
        self.cursor += len(samples)
        return first, samples


class AudioReader:
    """Mixes a file's tracks into a buffer whose size the caller sets, having reserved the memory.

    `notices` says what could not be heard.
    """

    def __init__(self, file: BinaryIO, source: Source) -> None:
        with contextlib.ExitStack() as stack:
            self._container = container = stack.enter_context(open_sound(file))
            choice = choose_tracks(list(container.streams.audio), source.track)
            self._streams, self.notices = choice
            if container.streams.audio and not self._streams:
                raise NoDecoder("its audio codec has no decoder")
            if not self._streams:
                raise ServeError("it has no sound")
            self._ending = EndingCheck(container, self._streams[0], file)
            self._stack = stack.pop_all()
        start, end = source.start, source.end
        stated = (container.duration or 0) / av.time_base
        # Only an estimate: an MP3's comes from its first frames, and a browser's WebM has none.
        self.estimate = math.ceil(max(min(stated, end or stated) - start, 0) * RATE)
        self.samples = np.zeros(0, "<i2")
        self.count = 0
        self._origin = (container.start_time or 0) / av.time_base
        # The time of the first sample, on the source's clock.
        self.begins: float | None = None
        if self._streams[1:]:
            # The first packet in the file need not be of the track that starts first.
            self.begins = max(min(map(_start_seconds, self._streams)) - self._origin, start)
        self._pieces = self._decode(start, math.inf if end is None else end)
        self._piece = 0, np.zeros(0, "<i2")

    def close(self) -> None:
        self._stack.close()

    def fill(self, capacity: int, token: CancelToken) -> bool:
        """Grow the buffer to `capacity` samples and decode into it.

        Return whether the audio ended.
        """
        self.samples.resize(capacity, refcheck=False)
        while True:
            first, samples = self._piece
            if len(samples):
                last = first + len(samples)
                if last > capacity:
                    return False
                # An average cannot clip, and a speech model amplifies what is quiet.
                self.samples[first:last] += (samples / len(self._streams)).astype("<i2")
                self.count = max(self.count, last)
            token.check()
            if (piece := next(self._pieces, None)) is None:
                return True
            self._piece = piece

    def finish(self) -> tuple[memoryview, bytes]:
        """Return the samples and their digest.

        The buffer is shrunk, as a slice would free nothing.
        """
        self.samples.resize(self.count, refcheck=False)
        pcm = self.samples.view(np.uint8).data
        return pcm, hashlib.sha256(pcm).digest()

    def _decode(self, start: float, end: float) -> Iterator[tuple[int, NDArray[np.int16]]]:
        """Yield pieces of each track between two times, each with the index that it belongs at."""
        if start:
            self._container.seek(round((start + self._origin) * av.time_base))
        tracks = {stream.index: _Track() for stream in self._streams}
        unfinished = set(tracks)
        for index, frame in self._frames():
            track = tracks[index]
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
                    track.cursor = round((track.clock - self.begins) * RATE)
                track.clock += frame.samples / frame.sample_rate
                yield track.place(track.resampler.convert(frame))
        for track in tracks.values():
            yield track.place(track.resampler.flush())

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
