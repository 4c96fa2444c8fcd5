"""Finds the files that a line of the chat names: typed, pasted, or dropped on the terminal."""

import base64
import mimetypes
import os
import re
import shlex
from pathlib import Path

from mlxserve.cli.conversation import Attachment
from mlxserve.protocol.errors import ServeError

KINDS = ("image", "video", "audio")
# One word as a shell reads it. A screenshot's name has a narrow space, which is not escaped.
_WORD = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^ \t\n\\'"])+(?=[ \t\n]|$)""")
_URL = re.compile(r"(https?|file)://")
# `mimetypes` knows these only in later versions of Python.
_SUFFIXES = {".webp": "image", ".m4a": "audio", ".flac": "audio", ".ogg": "audio", ".mkv": "video"}
_MAX_EMBEDDED_BYTES = 32 * 2**20


def is_file(location: str) -> bool:
    """Whether this text names a file.

    Unlike pathlib, it never raises, however long the text is and whatever follows a ~.
    """
    return os.path.isfile(os.path.expanduser(location))  # noqa: PTH111, PTH113


def first_word(text: str) -> tuple[str, str]:
    """Split off the first word, unquoted as a shell would, from the rest as it was typed."""
    found = _WORD.match(text)
    if is_file(text) or not found:
        return text, ""
    return "".join(shlex.split(found[0])), text[found.end() :].strip()


def leading_files(text: str) -> tuple[list[str], str]:
    """Split off the files or the URL that a text starts with."""
    locations: list[str] = []
    while text:
        word, rest = first_word(text)
        if not is_file(word) and (locations or not _URL.match(word)):
            break
        locations.append(word)
        text = rest
    return locations, text


def dropped(text: str) -> tuple[list[tuple[str, str]], str]:
    """Split off the media files that a message starts with, as (kind, full path) pairs."""
    media = []
    while text:
        word, rest = first_word(text)
        kind = _kind_of(word) if word.startswith(("/", "~")) and is_file(word) else None
        if kind is None:
            break
        media.append((kind, word))
        text = rest
    return media, text


def _kind_of(path: str) -> str | None:
    if (mime_type := mimetypes.guess_type(path)[0] or "") == "application/pdf":
        return "document"
    stated = mime_type.partition("/")[0]
    return stated if stated in KINDS else _SUFFIXES.get(Path(path).suffix.lower())


def attachment(kind: str, location: str, label: str | None = None) -> Attachment:
    """Make an attachment, embedding the file's content unless it is large.

    Every turn sends it again, a dropped screenshot's file is soon deleted, and a server may not
    be allowed to read it.
    """
    label = label or location[:200]
    if not is_file(location):
        return Attachment(kind, location, label)
    path = Path(location).expanduser().absolute()
    try:
        if path.stat().st_size > _MAX_EMBEDDED_BYTES:
            return Attachment(kind, str(path), label)
        content = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise ServeError(f"{label}: it cannot be read ({error.strerror})") from None
    stated = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return Attachment(kind, f"data:{stated};base64,{content}", label)
