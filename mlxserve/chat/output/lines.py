"""The two limits by which editors end a code completion at a line."""

import time


class LineLimits:
    """Ends a text before a line that is indented too little, or after a late line break."""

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
