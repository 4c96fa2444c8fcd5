"""Reads a string that has no escapes, and may quote whole calls in its own format.

A model that writes about its tools, or edits a chat template, puts such examples in an argument.
Their markup must not end the argument.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from regex import escape

from mlxserve.chat.formats import ANY_NAME, EXAMPLE_NAME, NAME, OPTIONAL_NEWLINE, Format
from mlxserve.chat.output.scanner import Emit, Scanner, Waiting


@dataclass(frozen=True)
class Examples:
    """The patterns at which a quoted call starts and ends. Both match at a `<`."""

    start: str
    end: str

    @classmethod
    def of(cls, format: Format, guided: bool) -> "Examples | None":
        """Under a grammar, the parser must see exactly the examples that the grammar does."""
        if format.example_markup is None:
            return None
        start, end = format.example_markup
        pattern = escape(start).replace(NAME, EXAMPLE_NAME).replace(OPTIONAL_NEWLINE, r"\n{0,2}")
        if not guided:
            pattern += "|" + format.head.replace(NAME, ANY_NAME)
        return cls(pattern, escape(end))


def read_raw_text(
    scanner: Scanner, emit: Emit, starts: str, ends: Sequence[str], examples: Examples | None
) -> Waiting[str]:
    """As `Scanner.until`, but none of `ends` counts inside an example."""
    if examples is None:
        return (yield from scanner.until(starts, ends, emit))
    starts += "<"
    found = yield from scanner.until(starts, [*ends, examples.start], emit)
    if found != examples.start:
        return found
    # Only the string's own end shows that the examples were whole, so the text waits for it.
    pending: list[str] = []
    while found == examples.start:
        yield from scanner.until("<", [examples.end], pending.append)
        found = yield from scanner.until(starts, [*ends, examples.start], pending.append)
    if found:
        emit("".join(pending))
        return found
    scanner.text = "".join(pending)
    return (yield from scanner.until(starts, ends, emit))
