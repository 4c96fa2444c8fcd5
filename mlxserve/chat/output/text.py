"""Turns one sequence's bytes into text that is safe to stream."""

import codecs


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
        text, self._pending = self._pending + text, ""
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
