"""Bodies with very many values: refused before they are built, or else built off the event loop."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.api.server import decoding
from tests.support.server import HELLO, eventually

TEXT = st.text('ab"\\,[{ é')
JSON = st.recursive(
    st.integers() | st.none() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


def values(node):
    if isinstance(node, list | dict):
        members = [*node, *node.values()] if isinstance(node, dict) else node
        return 5 + max(len(node) - 1, 0) + sum(map(values, members))
    return 5 * isinstance(node, str)


@given(JSON, st.integers(1, 9))
def test_punctuation_in_a_string_is_not_counted_wherever_the_body_is_cut(body, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_SLICE_BYTES", slice_bytes)
        assert asyncio.run(decoding.count_values(json.dumps(body).encode(), 10**9)) == values(body)


@pytest.mark.parametrize(
    ("path", "start", "item"),
    [
        ("/v1/chat/completions", b'{"messages":[', b'{"role":"user","content":""},'),
        ("/v1/messages", b'{"messages":[{"role":"user","content":[', b'{"type":"text","text":""},'),
        ("/v1/completions", b'{"prompt":[', b"1," * 30),
        ("/api/embed", b'{"input":[', b'"",' * 5),
    ],
)
def test_too_many_values_are_refused_before_the_body_is_parsed(server, path, start, item):
    """The body is cut short, which the parser would have found."""
    refusal = server.http.post(path, content=start + item * 150_000)
    assert refusal.status_code == 400 and "--max-json-values" in refusal.text


def test_a_large_body_gets_the_same_answers_as_a_small_one(server):
    messages = [{"role": "user", "content": [{"type": "hologram", "of": "a cat"}]}, *HELLO * 5000]
    body = {"model": "llama", "messages": messages}
    rendered = server.http.post("/apply-template", json=body)
    assert rendered.json()["prompt"].count("Hello") == 5000
    line = rendered.headers["x-request-id"] + " 200 POST /apply-template, left out content"
    assert eventually(lambda: line in server.log)
    refusal = server.http.post("/apply-template", json=body | {"messages": messages * 2})
    assert "--max-messages" in refusal.text
