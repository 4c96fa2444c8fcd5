"""Pattern matching on text that is still streaming in.

Each method is a generator that yields to wait for more text, so a parser built on them reads as if
it had the whole reply.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from mlxserve.chat.formats import END

T = TypeVar("T")
Waiting = Generator[None, None, T]
Match = regex.Match[str]
Emit = Callable[[str], None]


class TruncatedError(Exception):
    """The token limit ended the reply, and any text left over is incomplete markup."""


@functools.lru_cache(maxsize=256)
def compiled(pattern: str, ended: bool = False) -> regex.Pattern[str]:
    """Compile a pattern, in which END matches only once the reply has ended."""
    end = r"\Z" if ended else "(?!)"
    return regex.compile(pattern.replace(END, end), regex.DOTALL)


class Scanner:
    """The text that has arrived and is not yet consumed."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        # Whether the token limit ended the reply.
        self.truncated = False

    def peek(self, pattern: str) -> Waiting[Match | None]:
        """Match at the start without consuming, waiting while the text might yet match."""
        while (match := self._match(pattern)) and match.partial:
            if self.truncated:
                raise TruncatedError
            if self.ended:
                return None
            yield
        return match

    def take(self, pattern: str) -> Waiting[Match | None]:
        """Match at the start, and consume the match."""
        match = yield from self.peek(pattern)
        if match:
            self.text = self.text[_consumed_length(match) :]
        return match

    def drop(self, pattern: str) -> Waiting[None]:
        """Consume optional markup, or as much of it as the reply ended with."""
        taken = yield from self.take(pattern)
        if not taken and self._match(pattern):
            self.text = ""

    def run(self, characters: str) -> Waiting[str]:
        """Consume and return a run of a character class, such as `[a-z]`."""
        match = yield from self.take(f"(?P<run>{characters}*+)(?P<next>.|{END})")
        assert match
        return match["run"]

    def until(self, starts: str, patterns: Sequence[str], emit: Emit) -> Waiting[str]:
        """Emit text up to a match, and return its pattern, or "" if the reply ends first.

        Every match must start with one of the characters in `starts`.
        """
        candidates = compiled(f"[{regex.escape(starts)}]")
        while True:
            found = candidates.search(self.text) if patterns else None
            if not found:
                self.emit_prefix(len(self.text), emit)
                if self.truncated:
                    raise TruncatedError
                if self.ended:
                    return ""
                yield
                continue
            self.emit_prefix(found.start(), emit)
            for pattern in patterns:
                if (yield from self.peek(pattern)):
                    return pattern
            self.emit_prefix(1, emit)

    def emit_prefix(self, count: int, emit: Emit) -> None:
        if count:
            emit(self.text[:count])
            self.text = self.text[count:]

    def _match(self, pattern: str) -> Match | None:
        return compiled(pattern, self.ended and not self.truncated).match(self.text, partial=True)


def _consumed_length(match: Match) -> int:
    """A match is consumed up to its group `next`, if it has one."""
    if match.groupdict().get("next") is not None:
        return match.start("next")
    return match.end()
