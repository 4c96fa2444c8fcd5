"""Decodes any recording, or a video's audio track, to 16 kHz mono."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
from av.stream import Disposition

from mlxserve.media.container import open_container
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import RATE, SAMPLE_BYTES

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


class NoAudioTrack(Exception):
    """The file has no audio track that can be decoded."""


class Resampler:
    """Converts frames of any rate and layout to 16 kHz mono, even if those change mid-stream."""

    def __init__(self) -> None:
        self._inner: av.AudioResampler | None = None
        self._source: tuple[str, str, int] | None = None

    def convert(self, frame: av.AudioFrame) -> bytes:
        frame = _downmix(frame) if frame.layout.nb_channels > 2 else frame
        source = frame.format.name, frame.layout.name, frame.sample_rate
        rest = self.flush() if source != self._source else b""
        self._inner, self._source = self._inner or av.AudioResampler("s16", "mono", RATE), source
        frame.pts = None
        return rest + _joined(self._inner.resample(frame))

    def flush(self) -> bytes:
        inner, self._inner = self._inner, None
        return _joined(inner.resample(None)) if inner else b""


def _downmix(frame: av.AudioFrame) -> av.AudioFrame:
    """Average the channels.

    FFmpeg's own downmix would take a recorder's fourth microphone for a subwoofer, and drop it.
    """
    values = frame.to_ndarray()
    planes = values if frame.format.is_planar else values.reshape(-1, frame.layout.nb_channels).T
    mean = planes.mean(axis=0, keepdims=True).astype(values.dtype)
    mono = av.AudioFrame.from_ndarray(mean, format=frame.format.name, layout="mono")
    mono.sample_rate = frame.sample_rate
    return mono


def _joined(frames: list[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


class AudioReader:
    """Decodes audio into a buffer whose size the caller sets, having reserved the memory."""

    def __init__(self, file: BinaryIO, start: float, end: float | None) -> None:
        with contextlib.ExitStack() as stack:
            self._container = container = stack.enter_context(
                open_container(file, "sound", _FORMATS)
            )
            # An iPhone's spatial audio has no decoder, and comes beside a track that has.
            tracks = [stream for stream in container.streams.audio if stream.codec_context]
            if not tracks:
                raise NoAudioTrack
            # Of a film's several languages, the one that a player would play.
            self._stream = max(tracks, key=lambda track: Disposition.default in track.disposition)
            self._stack = stack.pop_all()
        stated = (container.duration or 0) / av.time_base
        # Only an estimate: an MP3's comes from its first frames, and a browser's WebM has none.
        self.estimate = math.ceil(max(min(stated, end or stated) - start, 0) * RATE)
        self.samples = np.zeros(0, "<i2")
        self.count = 0
        # The time of the first sample, on the source's clock.
        self.begins: float | None = None
        self._pieces = self._decode(start, math.inf if end is None else end)
        self._piece = np.zeros(0, "<i2")

    def close(self) -> None:
        self._stack.close()

    def fill(self, capacity: int, token: CancelToken) -> bool:
        """Grow the buffer to `capacity` samples and decode into it.

        Return whether the audio ended.
        """
        self.samples.resize(capacity, refcheck=False)
        while True:
            taken = self._piece[: capacity - self.count]
            self.samples[self.count : self.count + len(taken)] = taken
            self.count += len(taken)
            self._piece = self._piece[len(taken) :]
            if len(self._piece):
                return False
            token.check()
            if (piece := next(self._pieces, None)) is None:
                return True
            self._piece = np.frombuffer(piece, "<i2")

    def finish(self) -> tuple[memoryview, bytes]:
        """Return the samples and their digest.

        The buffer is shrunk, as a slice would free nothing.
        """
        self.samples.resize(self.count, refcheck=False)
        pcm = self.samples.view(np.uint8).data
        return pcm, hashlib.sha256(pcm).digest()

    def _decode(self, start: float, end: float) -> Iterator[bytes]:
        """Yield the PCM between two times, with gaps filled by silence."""
        origin = (self._container.start_time or 0) / av.time_base
        if start:
            self._container.seek(round((start + origin) * av.time_base))
        resampler, good, bad, clock = Resampler(), 0, 0, 0.0
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                # Tags, and the seams of files that were joined, do not decode.
                bad += 1
                continue
            good += 1
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                time = start if frame.time is None else frame.time - origin
                if time >= end:
                    return
                if time >= start or not start:
                    if self.begins is None:
                        self.begins = clock = max(time, 0)
                    while time - clock > _GAP_SECONDS:
                        gap = min(time - clock, 10)
                        clock += gap
                        yield bytes(round(gap * RATE) * SAMPLE_BYTES)
                    clock += frame.samples / frame.sample_rate
                    yield resampler.convert(frame)
        if bad > 3 * good:
            raise ServeError("it is damaged: most of it does not decode")
        yield resampler.flush()
