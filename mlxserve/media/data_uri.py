"""Decodes a data URI straight from the request's body, a slice at a time."""

import binascii
import io
import re
from collections.abc import Iterator

import msgspec

from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError

# Decoding holds the GIL, so the event loop gets its turns between slices.
SLICE_BYTES = 2**18
_LONGEST_ESCAPE = len(rb"\u002B")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# "%PDF-" in base64.
_PDF = re.compile(rb'"(?i:data:.{0,200}?;base64,)?JVBERi')


def is_data_uri(location: memoryview) -> bool:
    return bytes(location[:6]).lower() == b'"data:'


def holds_pdf(location: memoryview) -> bool:
    """Whether a data URI or bare base64 begins with a PDF's signature, whatever its stated type."""
    return _PDF.match(location) is not None


def decode(location: memoryview, token: CancelToken) -> io.BytesIO:
    """Decode a data URI or bare base64, given as a JSON string with its quotes.

    The stated type is ignored, since clients get it wrong.
    """
    # A type may have commas of its own, as in `video/webm;codecs=vp9,opus`.
    header, found, _ = bytes(location[:1024]).lower().partition(b";base64,")
    if not is_data_uri(location):
        header, found = b"", b'"'
    if not found:
        raise ServeError("a data URI must have the form data:TYPE;base64,DATA")
    content, rest = io.BytesIO(), b""
    try:
        for text in _unescaped(location[len(header) + len(found) : -1]):
            token.check()
            digits = rest + text.translate(_FROM_URL_SAFE, b" \t\r\n")
            # The last group waits for the end, since only it may be padded.
            whole = max(len(digits) - 1, 0) // 4 * 4
            if b"=" in digits[:whole]:
                raise ValueError("padding before the end")
            content.write(binascii.a2b_base64(digits[:whole], strict_mode=True))
            rest = digits[whole:]
        content.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError as error:
        raise ServeError(f"it is not valid base64 ({error})") from None
    return content


def _unescaped(text: memoryview) -> Iterator[bytes]:
    """Yield slices with JSON's escapes undone. Writers escape `/`, `+`, `=` or line breaks."""
    start = 0
    while start < len(text):
        piece = bytes(text[start : start + SLICE_BYTES])
        cut = piece.find(b"\\", -_LONGEST_ESCAPE)
        if cut > 0 and start + len(piece) < len(text):
            piece = piece[:cut]
        start += len(piece)
        yield msgspec.json.decode(b'"%b"' % piece).encode() if b"\\" in piece else piece
