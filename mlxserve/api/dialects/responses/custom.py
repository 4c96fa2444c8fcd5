"""Extracts a custom tool's text from the arguments of the function that stands for it."""

import json
import re

_OPENING = re.compile(r'\{"input": "')
# Whole characters only: an escape, or a pair of them, may be cut anywhere.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?![dD][89a-fA-F])\w{4}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)*'
)


class CustomInput:
    """An incremental parser of `{"input": "..."}`."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def feed(self, arguments: str) -> str:
        """Take a piece of the arguments, and return the text that it completes."""
        self._unread += arguments
        if not self._inside and (opening := _OPENING.match(self._unread)):
            self._unread, self._inside = self._unread[opening.end() :], True
        if not self._inside or not (match := _CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[match.end() :]
        return str(json.loads(f'"{match[0]}"'))

    def rest(self) -> str:
        """Return the text at the end, if the arguments did not open as expected.

        That is the one parameter, if the model gave it another name, or else all that it wrote.
        """
        if self._inside:
            return ""
        try:
            (value,) = json.loads(self._unread).values()
            return value.encode().decode() if isinstance(value, str) else self._unread
        except ValueError:
            return self._unread
