"""Tells whether a recording is truncated. FFmpeg just stops where the data does."""

import io
from typing import BinaryIO

import av
from av.container import InputContainer

# Containers round their lengths, and codecs pad them.
_SLACK_SECONDS = 1.0
# A writer that cannot seek back puts a size near 2 or 4 GB in its RIFF header.
_UNKNOWN_RIFF_SIZE = 0x7FFF0000
_OGG_HEADER_BYTES = 27
_LONGEST_OGG_PAGE = _OGG_HEADER_BYTES + 255 + 255 * 255


class EndingCheck:
    """Watches a container's packets, and at their end says whether any are missing."""

    def __init__(self, container: InputContainer, track: av.AudioStream, file: BinaryIO) -> None:
        self._container, self._track = container, track
        self._format = container.format.name.partition(",")[0]
        position = file.tell()
        self._is_cut = _ends_in_mid_chunk(file, self._format)
        # Without a count of its frames, an MP3's length is a guess from its bit rate.
        self._states_length = self._format in ("flac", "aiff", "mov", "matroska") or (
            self._format == "mp3" and _counts_its_frames(file)
        )
        file.seek(position)
        self._reached = 0.0
        self._last_is_partial = False

    def see(self, packet: "av.Packet[av.stream.Stream]", decodes: bool) -> None:
        """Take note of a packet of any track."""
        is_ours = packet.stream.index == self._track.index
        if is_ours and packet.size:
            self._last_is_partial = packet.is_corrupt or not decodes
        # Matroska states only the longest track's length, which may be the video's.
        if (is_ours or not self._track.duration) and packet.pts is not None and packet.time_base:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            self._reached = max(self._reached, float(end))

    @property
    def is_truncated(self) -> bool:
        # A whole WAV or MP3 may end in a short packet, or in a tag that does not decode.
        if self._is_cut or (self._last_is_partial and self._format in ("mov", "caf", "aac")):
            return True
        stated = (self._container.duration or 0) / av.time_base
        if self._track.duration and self._track.time_base:
            stated = float(self._track.duration * self._track.time_base)
        return self._states_length and self._reached < stated - min(_SLACK_SECONDS, stated / 5)


def _ends_in_mid_chunk(file: BinaryIO, format_name: str) -> bool:
    """Judge by the file's size, for formats whose duration FFmpeg derives from that size."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(8)
    if head.startswith(b"RIFF"):
        return size < int.from_bytes(head[4:], "little") < _UNKNOWN_RIFF_SIZE
    if format_name == "mpegts":
        return all(size % packet_bytes for packet_bytes in (188, 192, 204))
    if format_name == "ogg":
        file.seek(max(size - _LONGEST_OGG_PAGE, 0))
        tail = file.read()
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < _OGG_HEADER_BYTES:
            return True
        body_starts = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
        return len(page) < body_starts + sum(page[_OGG_HEADER_BYTES:body_starts])
    return False


def _counts_its_frames(mp3: BinaryIO) -> bool:
    """Whether an MP3's first frame, which follows any ID3 tag, is a header with its length."""
    mp3.seek(0)
    head, tag_bytes = mp3.read(10), 0
    if head.startswith(b"ID3"):
        for byte in head[6:]:
            tag_bytes = tag_bytes * 128 + byte
    mp3.seek(tag_bytes)
    first_frame = mp3.read(64)
    return any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))
