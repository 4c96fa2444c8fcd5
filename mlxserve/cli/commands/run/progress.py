"""A line on the terminal that says what an answer is waiting for."""

import asyncio
import os
import shutil
import sys
import time
from typing import Self

from mlxserve.api.http_client import Json
from mlxserve.protocol.stages import Stage

# A shorter wait shows nothing. The line is then redrawn this often.
_QUIET_SECONDS = 0.5
_ERASE = "\r\x1b[K"
_LABELS = {
    Stage.WAITING: "Waiting for the model",
    Stage.LOADING: "Loading the model",
    Stage.MEDIA: "Reading the attachments",
    Stage.PREFILL: "Reading the prompt",
    Stage.DECODING: "Answering",
}


class ProgressLine:
    """Shows a stage and the time so far on standard error, only if that is a terminal."""

    def __init__(self) -> None:
        self.is_shown = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._stage = Stage.WAITING
        self._prompt: Json | None = None
        self._began = time.monotonic()
        self._is_drawn = False
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self.is_shown:
            self._schedule()
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def take(self, chunk: Json) -> None:
        """Follow a chunk of a streamed completion."""
        if chunk.get("stage") in _LABELS:
            self._stage = Stage(chunk["stage"])
        self._prompt = chunk.get("prompt_progress", self._prompt)

    def erase(self) -> None:
        """Make way for another line."""
        if self._is_drawn:
            print(_ERASE, end="", file=sys.stderr, flush=True)
        self._is_drawn = False

    def close(self) -> None:
        """Erase it for good."""
        if self._timer:
            self._timer.cancel()
        self.erase()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._draw)

    def _draw(self) -> None:
        text = _LABELS[self._stage]
        if self._stage is Stage.PREFILL and self._prompt:
            processed, total = self._prompt["processed"], self._prompt["total"]
            text += f": {processed:,} of {total:,} tokens ({100 * processed // total}%)"
        text += f", {time.monotonic() - self._began:.0f} s"
        # A line that wrapped could not be erased.
        width = shutil.get_terminal_size().columns - 1
        print(_ERASE + text[:width], end="", file=sys.stderr, flush=True)
        self._is_drawn = True
        self._schedule()
