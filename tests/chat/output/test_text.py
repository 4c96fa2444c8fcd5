"""Incremental UTF-8 decoding, stop strings, and the limits on lines."""

import itertools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.chat.output.text import LineLimits, StopChecker, Utf8Decoder


def streamed(pieces, stops):
    utf8, stream, sent = Utf8Decoder(), StopChecker(stops), []
    for number, piece in enumerate(pieces, start=1):
        final = number == len(pieces)
        sent.append(stream.feed(utf8.feed(piece, final), final))
        if stream.found:
            break
    return sent


def split(data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def test_every_split_of_a_stop_string():
    data = b"ab STOP cd"
    for count in range(len(data)):
        for cuts in itertools.combinations(range(1, len(data)), count):
            assert "".join(streamed(split(data, cuts), ["STOP"])) == "ab "


def test_only_what_might_be_a_stop_is_held_back():
    assert streamed([b"a S", b"T", b"x", b" ST", b""], ["STOP"]) == ["a ", "", "STx", " ", "ST"]


def test_a_character_that_is_cut_off_shows_as_one_replacement():
    assert streamed([b"a", b"\xf0", b"\x9f"], []) == ["a", "", "\ufffd"]


def test_only_the_first_space_is_dropped():
    stream = Utf8Decoder(drop_leading_space=True)
    assert [stream.feed(piece) for piece in (b"", b" a", b" b")] == ["", "a", " b"]


@given(
    text=st.text("ab日🙂", max_size=12),
    stops=st.lists(st.text("ab日🙂", min_size=1, max_size=3), max_size=3),
    cuts=st.sets(st.integers(0, 48)),
)
def test_how_the_bytes_are_split_makes_no_difference(text, stops, cuts):
    expected = text
    for end in range(len(text), 0, -1):
        if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(ending)]
    assert "".join(streamed(split(text.encode(), cuts), stops)) == expected


@pytest.mark.parametrize("size", [1, 2, 5, 99])
def test_the_text_ends_before_a_line_that_is_indented_too_little(size):
    text, limits, kept = "a\n  b\r\n\r\n\t\t c\n d\n  e", LineLimits(2, None), ""
    while not limits.reached:
        kept, text = kept + limits.feed(text[:size]), text[size:]
    assert kept == "a\n  b\r\n\r\n\t\t c\n "


def test_the_first_line_break_after_the_time_limit_ends_the_text(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([10, 10.5, 12, 13]).__next__)
    limits = LineLimits(0, 1.0)
    fed = [(limits.feed(text), limits.reached) for text in ["a", "\nb", "c", "d\ne"]]
    monkeypatch.undo()
    assert fed == [("a", False), ("\nb", False), ("c", False), ("d\n", True)]
