"""Tells what kind of file some bytes are, for a file that came with no type."""

import codecs
import contextlib
from typing import BinaryIO

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Kind

_HEAD_BYTES = 2**16


def kind_of_file(file: BinaryIO) -> Kind | None:
    """Return "document" for a PDF, the kind of any media that is read, and otherwise None."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-"):
        return "document"
    if _is_text(head):
        return None
    # The decoders are slow to import, and most commands are given only text.
    from mlxserve.media import audio, container, image

    if image.is_picture(file):
        return "image"
    with contextlib.suppress(ServeError), audio.open_sound(file) as opened:
        if container.video_tracks(opened):
            return "video"
        if opened.streams.audio:
            return "audio"
    return None


def _is_text(head: bytes) -> bool:
    try:
        # The last character may be cut in two.
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return b"\0" not in head
