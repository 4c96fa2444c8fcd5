"""Decoding base64 data URIs in slices."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.media import data_uri
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError

# As PHP, .NET, Gson, a MIME encoder, a URL-safe encoder and one that does not pad write it.
WRITERS = [
    lambda text: text,
    lambda text: text.replace("/", r"\/"),
    lambda text: text.replace("+", r"\u002B"),
    lambda text: text.replace("=", r"\u003d"),
    lambda text: "".join(rf"{text[at : at + 7]}\r\n" for at in range(0, len(text), 7)),
    lambda text: text.replace("+", "-").replace("/", "_"),
    lambda text: text.rstrip("="),
]


def decode(location):
    return data_uri.decode(memoryview(location.encode()), CancelToken()).getvalue()


@given(st.binary(max_size=60), st.sampled_from(WRITERS), st.integers(8, 30))
def test_however_it_is_written_and_wherever_it_is_cut(content, write, slice_bytes):
    text = write(base64.b64encode(b"\xfb\xff\xbe" + content).decode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_uri, "SLICE_BYTES", slice_bytes)
        assert decode(f'"data:video/webm;codecs=vp9,opus;base64,{text}"')[3:] == content


@pytest.mark.parametrize("text", ["a", "ab!d", "YQ==YQ==", "é"])
def test_bad_base64(text):
    with pytest.raises(ServeError, match="not valid base64"):
        decode(json.dumps(f"data:;base64,{text}"))
