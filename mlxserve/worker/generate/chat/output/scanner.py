"""Reading text that has not all arrived. Each method is a generator that yields to wait for more,
so a parser built on them reads as if it had the whole reply.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from mlxserve.worker.generate.chat.formats import END

T = TypeVar("T")
Wait = Generator[None, None, T]
Match = regex.Match[str]
Emit = Callable[[str], None]


class EndedError(Exception):
    """The reply was cut off, and what is left of it is at most a part of some markup."""


@functools.lru_cache(maxsize=256)
def compiled(pattern: str, ended: bool = False) -> regex.Pattern[str]:
    return regex.compile(pattern.replace(END, r"\Z" if ended else "(?!)"), regex.DOTALL)


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        # It was the token limit that ended it.
        self.cut = False

    def peek(self, pattern: str) -> Wait[Match | None]:
        """Waits for as long as the text might yet match."""
        while (match := self._match(pattern)) and match.partial:
            if self.cut:
                raise EndedError
            if self.ended:
                return None
            yield
        return match

    def take(self, pattern: str) -> Wait[Match | None]:
        if match := (yield from self.peek(pattern)):
            self.text = self.text[match.start("next") if _has_next(match) else match.end() :]
        return match

    def drop(self, pattern: str) -> Wait[None]:
        """Take markup if it is there, or as much of it as the reply ended with."""
        taken = yield from self.take(pattern)
        if not taken and self._match(pattern):
            self.text = ""

    def run(self, characters: str) -> Wait[str]:
        """Take all the characters of a class, such as `[a-z]`."""
        match = yield from self.take(f"(?P<run>{characters}*+)(?P<next>.|{END})")
        assert match
        return match["run"]

    def until(self, starts: str, patterns: Sequence[str], emit: Emit) -> Wait[str]:
        """Emit text up to a match, and give its pattern, or none if the model ends the reply first.

        Every match starts with one of `starts`.
        """
        candidates = compiled(f"[{regex.escape(starts)}]")
        while True:
            found = candidates.search(self.text) if patterns else None
            self.pass_on(found.start() if found else len(self.text), emit)
            if not found:
                if self.cut:
                    raise EndedError
                if self.ended:
                    return ""
                yield
                continue
            for pattern in patterns:
                if (yield from self.peek(pattern)):
                    return pattern
            self.pass_on(1, emit)

    def pass_on(self, count: int, emit: Emit) -> None:
        if count:
            emit(self.text[:count])
            self.text = self.text[count:]

    def _match(self, pattern: str) -> Match | None:
        return compiled(pattern, self.ended and not self.cut).match(self.text, partial=True)


def _has_next(match: Match) -> bool:
    return match.groupdict().get("next") is not None
