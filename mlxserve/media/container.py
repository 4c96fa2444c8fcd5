"""Opens a container, and finds how long its picture track really is."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from mlxserve.core.errors import ServeError
from mlxserve.media.pixels import MAX_SOURCE_PIXELS, check_source_size
from mlxserve.media.pool import CancelToken

_FORMATS = {
    "mov": "MP4, MOV",
    "matroska": "WebM, MKV",
    "gif": "GIF",
    "avi": "AVI",
    "mpegts": "MPEG-TS",
}
_THREADS = min(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class Track:
    container: InputContainer
    stream: av.VideoStream

    def seconds(self, timestamp: int) -> float:
        assert self.stream.time_base is not None
        return float((timestamp - (self.stream.start_time or 0)) * self.stream.time_base)

    def seek(self, seconds: float) -> None:
        """To the last key frame at or before this time."""
        assert self.stream.time_base is not None
        timestamp = round(seconds / self.stream.time_base) + (self.stream.start_time or 0)
        self.container.seek(timestamp, stream=self.stream)

    def key_frames(self) -> list[float]:
        """Those that the demuxer knows of so far."""
        entries = self.stream.index_entries
        return [self.seconds(each.timestamp) for each in entries if each.is_keyframe]


@contextlib.contextmanager
def open_container(file: BinaryIO, what: str, formats: dict[str, str]) -> Iterator[InputContainer]:
    """Only these formats, and no protocols: a playlist would open other files and URLs."""
    file.seek(0)
    # With no name, the format is judged by content alone.
    nameless = SimpleNamespace(read=file.read, seek=_forgiving(file), tell=file.tell)
    try:
        container = av.open(
            nameless,
            "r",
            container_options={"format_whitelist": ",".join(formats), "protocol_whitelist": "none"},
            options={"max_pixels": str(MAX_SOURCE_PIXELS)},
            metadata_errors="replace",
        )
    except av.FFmpegError:
        names = ", ".join(formats.values())
        raise ServeError(
            f"it is truncated, or not {what} in a format that is read ({names})"
        ) from None
    with container:
        yield container


@contextlib.contextmanager
def open_track(file: BinaryIO) -> Iterator[Track]:
    with open_container(file, "a video", _FORMATS) as container:
        # A song's cover is a video track of one picture.
        tracks = [
            s for s in container.streams.video if Disposition.attached_pic not in s.disposition
        ]
        if not tracks:
            raise ServeError("it has no video track")
        usable = [s for s in tracks if s.codec_context and s.codec_context.width and s.time_base]
        if not usable:
            raise ServeError("its video track is damaged, or in a codec that has no decoder")
        stream = max(usable, key=lambda each: Disposition.default in each.disposition)
        check_source_size(stream.width, stream.height)
        stream.thread_type = "AUTO"
        stream.codec_context.thread_count = _THREADS
        yield Track(container, stream)


def _forgiving(file: BinaryIO) -> object:
    """FFmpeg tries offsets that a damaged file gives it, and expects a code, not an exception."""

    def seek(offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1

    return seek


def measure(track: Track, token: CancelToken) -> float:
    """The duration, by the last packets: a browser's WebM states none, a cut file too much."""
    container, stream = track.container, track.stream
    stated = None
    if stream.duration:
        stated = track.seconds((stream.start_time or 0) + stream.duration)
    elif container.duration:
        stated = container.duration / av.time_base - (container.start_time or 0) / av.time_base
    if stated and container.format.name != "mpegts":
        with contextlib.suppress(av.FFmpegError):
            track.seek(stated)

    # Matroska states only the longest track's duration, which may be the sound's.
    others = [] if stream.duration else [s for s in container.streams if s.type != "video"]
    end = longest = 0.0
    for packet in container.demux(stream, *others):
        token.check()
        if packet.is_corrupt:
            raise ServeError("it is truncated or damaged")
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None or packet.time_base is None:
            continue
        until = timestamp + (packet.duration or 0)
        if packet.stream is stream:
            end = max(end, track.seconds(until))
        longest = max(longest, end, float(until * packet.time_base) + track.seconds(0))
    if stated and longest < stated - min(1.0, stated / 5):
        raise ServeError(f"it is truncated: it states {stated:.1f} s, and its data ends sooner")
    return min(end, stated) if stated and stream.duration else end
