"""Opens a media container with PyAV, and finds how long its video track really is."""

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

from mlxserve.media.pixels import MAX_SOURCE_PIXELS, check_source_size
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError

_FORMATS = {
    "mov": "MP4, MOV",
    "matroska": "WebM, MKV",
    "gif": "GIF",
    "avi": "AVI",
    "mpegts": "MPEG-TS",
}
_THREADS = min(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class VideoTrack:
    """A video stream in an open container, with times in seconds from its start."""

    container: InputContainer
    stream: av.VideoStream

    def seconds(self, timestamp: int) -> float:
        assert self.stream.time_base is not None
        return float((timestamp - (self.stream.start_time or 0)) * self.stream.time_base)

    def seek(self, seconds: float) -> None:
        """Seek to the last key frame at or before this time."""
        assert self.stream.time_base is not None
        timestamp = round(seconds / self.stream.time_base) + (self.stream.start_time or 0)
        self.container.seek(timestamp, stream=self.stream)

    @property
    def has_display_times(self) -> bool:
        """False for AVI, which stores only the order in which frames are decoded."""
        return self.container.format.name != "avi"


@contextlib.contextmanager
def open_container(file: BinaryIO, what: str, formats: dict[str, str]) -> Iterator[InputContainer]:
    """Open a file in one of these formats.

    No protocol is allowed, since a playlist would open other files and URLs.
    """
    file.seek(0)
    # With no name, the format is judged by content alone.
    nameless = SimpleNamespace(read=file.read, seek=_safe_seek(file), tell=file.tell)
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
def open_track(file: BinaryIO) -> Iterator[VideoTrack]:
    """Open a file's default video track."""
    with open_container(file, "a video", _FORMATS) as container:
        tracks = video_tracks(container)
        if not tracks:
            raise ServeError("it has no video track")
        usable = [
            track
            for track in tracks
            if track.codec_context and track.codec_context.width and track.time_base
        ]
        if not usable:
            raise ServeError("its video track is damaged, or in a codec that has no decoder")
        stream = max(usable, key=lambda track: Disposition.default in track.disposition)
        check_source_size(stream.width, stream.height)
        stream.thread_type = "AUTO"
        stream.codec_context.thread_count = _THREADS
        yield VideoTrack(container, stream)


def video_tracks(container: InputContainer) -> list[av.VideoStream]:
    """A file's video tracks, without a song's cover, which is a track of one picture."""
    tracks = container.streams.video
    return [track for track in tracks if Disposition.attached_pic not in track.disposition]


def _safe_seek(file: BinaryIO) -> object:
    """Wrap `seek` to return -1 on failure, as FFmpeg expects when it tries a damaged offset."""

    def seek(offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1

    return seek


def measure_duration(track: VideoTrack, token: CancelToken) -> float:
    """Return the duration according to the last packets.

    The header is not enough: a browser's WebM states none, and a truncated file too much.
    """
    container, stream = track.container, track.stream
    stated = None
    if stream.duration:
        stated = track.seconds((stream.start_time or 0) + stream.duration)
    elif container.duration:
        stated = container.duration / av.time_base - (container.start_time or 0) / av.time_base
    if stated and container.format.name != "mpegts":
        with contextlib.suppress(av.FFmpegError):
            track.seek(stated)

    # Matroska states only the longest track's duration, which may be the audio's.
    others = []
    if not stream.duration:
        others = [other for other in container.streams if other.type != "video"]
    end = longest = last_frame = 0.0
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
            if track.has_display_times and not packet.is_discard:
                last_frame = max(last_frame, track.seconds(timestamp))
        longest = max(longest, end, float(until * packet.time_base) + track.seconds(0))
    if stated and longest < stated - min(1.0, stated / 5):
        raise ServeError(f"it is truncated: it states {stated:.1f} s, and its data ends sooner")
    # With a variable frame rate, an MP4 may state a length that its last frames are past.
    if stated and stream.duration and last_frame < stated:
        return min(end, stated)
    return end
