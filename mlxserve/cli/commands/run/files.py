"""Finds the files that a prompt names: typed, pasted, piped or dropped on the terminal."""

import base64
import contextlib
import io
import mimetypes
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from mlxserve.cli.commands.run.conversation import Attachment
from mlxserve.cli.terminal import note
from mlxserve.media.kinds import kind_of_file
from mlxserve.protocol.capabilities import UnsupportedInputs
from mlxserve.protocol.errors import ServeError

KINDS = ("image", "video", "audio")
# One word as a shell reads it. A screenshot's name has a narrow space, which is not escaped.
_WORD = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^ \t\n\\'"])+(?=[ \t\n]|$)""")
_URL = re.compile(r"(https?|file)://")
# In a sentence, a path may be in quotes, or have its spaces escaped, or have punctuation around it.
_MENTION = re.compile(r"""(?<!\w)(?:'([^'\n]+)'|"([^"\n]+)"|`([^`\n]+)`)|((?:\\.|[^ \t\n\\])+)""")
_OPENING, _CLOSING = "([<\"'`", ".,;:!?)]>\"'`"
_PATH_STARTS = ("/", "~/", "./", "../")
# A file's content decides its kind. Its suffix counts only if it is damaged or missing, so that
# the user is told of it.
_KINDS_BY_SUFFIX = {
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic", ".avif"], "image"),
    **dict.fromkeys([".mp4", ".mov", ".mkv", ".webm"], "video"),
    **dict.fromkeys([".wav", ".mp3", ".m4a", ".flac", ".ogg"], "audio"),
    ".pdf": "document",
}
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
        if not word.startswith(("/", "~")) or not is_file(word):
            break
        kind = _kind_of(word)
        if kind is None:
            break
        media.append((kind, word))
        text = rest
    return media, text


def mentioned(
    text: str, unsupported_inputs: UnsupportedInputs, attached: list[str]
) -> list[tuple[str, str]]:
    """Find the media files and PDFs that a sentence names, as (kind, path) pairs.

    Those in `attached` are skipped. It warns of any other file that is named, or the model
    would answer as if it had seen that.
    """
    media = []
    seen = set(map(_resolved, attached))
    for path in _possible_paths(text):
        if _resolved(path) in seen:
            continue
        seen.add(_resolved(path))
        kind = _kind_of(path) if is_file(path) else None
        is_path = path.startswith(_PATH_STARTS)
        if kind is None:
            if is_path and is_file(path):
                note(f"Warning: {path} is not attached. A text file needs --file, or /file")
            elif is_path and Path(path).suffix.lower() in _KINDS_BY_SUFFIX:
                note(f"Warning: {path} is not attached: there is no such file")
        elif kind == "audio" and "audio" in unsupported_inputs:
            note(f"Warning: {path} is not attached: this model takes no sound")
        elif kind in ("image", "video") and "image" in unsupported_inputs:
            note(f"Warning: {path} is not attached: this model takes no pictures or video")
        else:
            media.append((kind, path))
    return media


def _possible_paths(text: str) -> Iterator[str]:
    """Yield each word of a text, and each quotation that names a file."""
    for found in _MENTION.finditer(text):
        quoted = found[1] or found[2] or found[3]
        if quoted and is_file(quoted):
            yield quoted
        elif quoted:
            yield from _possible_paths(quoted)
        else:
            word = re.sub(r"\\(.)", r"\1", found[4])
            yield word if is_file(word) else word.lstrip(_OPENING).rstrip(_CLOSING)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path)) if is_file(path) else path  # noqa: PTH111


def _kind_of(path: str) -> str | None:
    with contextlib.suppress(OSError), Path(path).expanduser().open("rb") as file:
        kind = kind_of_file(file)
        if kind:
            return kind
    return _KINDS_BY_SUFFIX.get(Path(path).suffix.lower())


def piped_attachment(content: bytes) -> Attachment | None:
    """Make an attachment of standard input, if that is media or a PDF."""
    kind = kind_of_file(io.BytesIO(content))
    if kind is None:
        return None
    return Attachment(kind, _data_uri(content, None), "standard input")


def _data_uri(content: bytes, mime_type: str | None) -> str:
    encoded = base64.b64encode(content).decode()
    return f"data:{mime_type or 'application/octet-stream'};base64,{encoded}"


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
        content = path.read_bytes()
    except OSError as error:
        raise ServeError(f"{label}: it cannot be read ({error.strerror})") from None
    return Attachment(kind, _data_uri(content, mimetypes.guess_type(path)[0]), label)
