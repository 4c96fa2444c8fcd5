"""Finds a video's frames from its packets, and decodes only those that are wanted."""

import contextlib
import itertools
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import av
import numpy as np
from numpy.typing import NDArray

from mlxserve.media.container import VideoTrack
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError

Integers = NDArray[np.int64]
Packets = Iterator[tuple[float, "av.Packet[av.VideoStream]"]]

# Containers round timestamps, most of them to the millisecond.
ROUNDING_SECONDS = 0.002
# Some containers seek by decoding time, or only roughly, so a seek is tried from further back too.
_SEEK_MARGINS = (0, 2, 20, 200, math.inf)
# A frame may be stored this many places from where it is shown.
_MAX_REORDERING = 16


@dataclass(frozen=True)
class FrameIndex:
    """A span of a video, as its packets in decoding order. A frame's number is its place here."""

    times: NDArray[np.float64]
    sizes: Integers
    # The numbers of the frames that decoding can start at. The first is 0.
    key_frames: Integers
    # The numbers of the frames that are on screen within the span, in the order of their times.
    shown: Integers
    start: float
    end: float

    @cached_property
    def shown_times(self) -> NDArray[np.float64]:
        return self.times[self.shown]

    def on_screen(self, time: float) -> int:
        """The number of the frame that is on screen at this time."""
        passed = int(np.searchsorted(self.shown_times, time + ROUNDING_SECONDS, "right"))
        return int(self.shown[max(passed - 1, 0)])

    def replaced_at(self, number: int) -> float:
        """The time at which a frame leaves the screen."""
        passed = np.searchsorted(self.shown_times, self.times[number], "right")
        return float(self.shown_times[passed]) if passed < len(self.shown) else self.end

    def key_frame_for(self, number: int) -> int:
        """The frame at which decoding must start, to reach this one."""
        place = int(np.searchsorted(self.key_frames, number, "right")) - 1
        # A frame that is stored after a key frame, but shown before it, needs the group before.
        if place and self.times[self.key_frames[place]] > self.times[number]:
            place -= 1
        return int(self.key_frames[place])


def index_frames(track: VideoTrack, start: float, end: float, token: CancelToken) -> FrameIndex:
    """List the frames between two times, without decoding any. The track must be newly opened."""
    times, sizes, key_frames, visible = array("d"), array("q"), array("q"), array("q")
    packets = _seek(track, start, token) if start else _packets(track, token)
    for time, packet in packets:
        if packet.is_keyframe and times and time >= end:
            break
        if packet.is_keyframe:
            key_frames.append(len(times))
        # A recording that begins in mid-stream has frames that refer to what it lacks.
        if not key_frames:
            continue
        is_decodable = not times or time >= times[0]
        # A trimmed MP4 keeps frames before its start, which others refer to.
        if time < end and is_decodable and not packet.is_discard:
            visible.append(len(times))
        times.append(time)
        sizes.append(packet.size)
    if not visible:
        raise ServeError(f"it has no picture before {end:g} s")
    all_times, shown = np.asarray(times), np.asarray(visible)
    shown = shown[np.argsort(all_times[shown], kind="stable")]
    num_before = int(np.searchsorted(all_times[shown], start + ROUNDING_SECONDS, "right"))
    shown = shown[max(num_before - 1, 0) :]
    return FrameIndex(all_times, np.asarray(sizes), np.asarray(key_frames), shown, start, end)


def decode_frames(
    track: VideoTrack, index: FrameIndex, numbers: Iterable[int], token: CancelToken
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield these frames with their numbers. Any that cannot be decoded are left out."""
    in_order = sorted(set(numbers), key=lambda number: (index.times[number], number))
    for key_frame, group in itertools.groupby(in_order, index.key_frame_for):
        wanted = list(group)
        # With intra refresh, the picture is whole only some time after a key frame.
        for first in (key_frame, index.key_frame_for(max(key_frame - 1, 0))):
            for number, frame in _decode_group(track, index, first, list(wanted), token):
                wanted.remove(number)
                yield number, frame
            if not wanted:
                break


def _decode_group(
    track: VideoTrack, index: FrameIndex, first: int, wanted: list[int], token: CancelToken
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Decode from the key frame `first` as far as the wanted frames, and yield those."""
    decoder = track.stream.codec_context
    by_time = {float(index.times[number]): number for number in wanted}
    packets = _seek(track, float(index.times[first]), token)
    from_first = itertools.dropwhile(lambda pair: pair[0] != index.times[first], packets)
    decoder.flush_buffers()
    num_packets = max(wanted) - first + 1
    if not track.has_display_times:
        num_packets += _MAX_REORDERING

    def frames() -> Iterator[av.VideoFrame]:
        for time, packet in itertools.islice(from_first, num_packets):
            # About half of all frames are referred to by no other, and need not be decoded.
            is_needed = time in by_time or not track.has_display_times
            decoder.skip_frame = "DEFAULT" if is_needed else "NONREF"
            with contextlib.suppress(av.InvalidDataError):
                yield from decoder.decode(packet)
        with contextlib.suppress(av.InvalidDataError):
            yield from decoder.decode(None)

    for number, frame in enumerate(frames(), first):
        if not track.has_display_times:
            # The decoder's order is all that tells such frames apart.
            if number in wanted:
                yield number, frame
        elif frame.pts is not None and track.seconds(frame.pts) in by_time:
            yield by_time.pop(track.seconds(frame.pts)), frame


def _packets(track: VideoTrack, token: CancelToken) -> Packets:
    """Yield each packet from the current position on, with its time."""
    for packet in track.container.demux(track.stream):
        token.check()
        timestamp = packet.pts if track.has_display_times else packet.dts
        if packet.size and timestamp is not None:
            yield track.seconds(timestamp), packet


def _seek(track: VideoTrack, time: float, token: CancelToken) -> Packets:
    """Return the packets from a key frame at or before this time, or else from the first."""
    for margin in _SEEK_MARGINS:
        with contextlib.suppress(av.FFmpegError):
            track.seek(max(time - margin, min(time, 0) - 1))
        packets = _packets(track, token)
        if margin > time + 1:
            break
        for landed, packet in packets:
            if landed > time + ROUNDING_SECONDS:
                break
            if packet.is_keyframe:
                return itertools.chain([(landed, packet)], packets)
    return packets
