"""Turns one sequence's bytes into text that is safe to send."""

import codecs


class TextStream:
    """Holds back half a character, and whatever might yet become a stop string."""

    def __init__(self, stops: list[str], drop_leading_space: bool = False) -> None:
        self._stops = stops
        self._drop_space = drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, piece: bytes, final: bool = False) -> str:
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece, final)
        # The match that ends first wins, so that how the text was split makes no difference.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        safe = len(text) if final else self._first_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
