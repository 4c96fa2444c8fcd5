"""Turns one sequence's bytes into text that is safe to stream, and ends it at a stop."""

import codecs
import time


class Utf8Decoder:
    """Decodes tokens' bytes incrementally, holding back an incomplete character."""

    def __init__(self, drop_leading_space: bool = False) -> None:
        self._drop_space = drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, piece: bytes, final: bool = False) -> str:
        if self._drop_space and piece:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
        return self._decoder.decode(piece, final)


class StopChecker:
    """Finds stop strings, holding back any text that might yet become one."""

    def __init__(self, stops: list[str], keeps_stop: bool = False) -> None:
        self._keeps_stop = keeps_stop
        self._stops = stops
        self._pending = ""
        self.found: str | None = None

    def feed(self, text: str, final: bool = False) -> str:
        """Return the text that is now safe to send. It sets `found` at a stop string."""
        text = self._pending + text
        self._pending = ""
        # The match that ends first wins, so that how the text was split makes no difference.
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[: end if self._keeps_stop else start]
        safe = len(text) if final else self._first_possible_stop(text)
        self._pending = text[safe:]
        return text[:safe]

    def _first_possible_stop(self, text: str) -> int:
        if not self._stops:
            return len(text)
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


class LineLimits:
    """The two limits by which editors end a code completion.

    It ends before a line that is indented too little, or at the first line break after a time.
    """

    def __init__(self, min_indent: int, seconds: float | None) -> None:
        self._min_indent = min_indent
        self._seconds = seconds
        self._began: float | None = None
        # The indentation so far, or None after other text. The first line is the prompt's.
        self._indent: int | None = None
        self.reached = False

    def feed(self, text: str) -> str:
        """Return as much of this text as the limits allow."""
        if not (self._min_indent or self._seconds):
            return text
        now = time.monotonic()
        self._began = self._began or now
        is_late = self._seconds is not None and now - self._began > self._seconds
        for at, character in enumerate(text):
            if character == "\n":
                self._indent = 0
                self.reached = is_late
                if is_late:
                    return text[: at + 1]
            elif self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and character != "\r":
                self.reached = self._indent < self._min_indent
                self._indent = None
                if self.reached:
                    return text[:at]
        return text
