"""The limits on a completion's lines."""

import pytest

from mlxserve.chat.output import lines
from mlxserve.chat.output.lines import LineLimits


@pytest.mark.parametrize("size", [1, 2, 5, 99])
def test_the_text_ends_before_a_line_that_is_indented_too_little(size):
    text, limits, kept = "a\n  b\r\n\r\n\t\t c\n d\n  e", LineLimits(2, None), ""
    while not limits.reached:
        kept, text = kept + limits.feed(text[:size]), text[size:]
    assert kept == "a\n  b\r\n\r\n\t\t c\n "


def test_the_first_line_break_after_the_time_limit_ends_the_text(monkeypatch):
    monkeypatch.setattr(lines.time, "monotonic", iter([10, 10.5, 12, 13]).__next__)
    limits = LineLimits(0, 1.0)
    fed = [(limits.feed(text), limits.reached) for text in ["a", "\nb", "c", "d\ne"]]
    monkeypatch.undo()
    assert fed == [("a", False), ("\nb", False), ("c", False), ("d\n", True)]
