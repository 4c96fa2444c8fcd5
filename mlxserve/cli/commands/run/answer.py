"""Prints a streamed answer, for `run` and its chat."""

import contextlib
import itertools
import os
import sys
from collections.abc import AsyncGenerator, Callable
from typing import TextIO

from mlxserve.cli.terminal import escape_controls
from mlxserve.protocol.clock import format_clock
from mlxserve.protocol.events import Delta, Done, Event, Finished, ReasoningDelta, Started

# Even frames are summed up if there are more than this many.
_LISTED_FRAMES = 16
_NOTABLE_SECONDS = 0.5


class Answer:
    """Streams one answer to the terminal, and keeps the text so far if it is interrupted."""

    def __init__(self, on_event: Callable[[Event], object] | None = None) -> None:
        """With `on_event`, every event goes to that callback and the text is not printed."""
        self.text = ""
        self.reasoning = ""
        self.cut_off = False
        self._on_event = on_event
        # The stream whose last line has no newline yet.
        self._open_line: TextIO | None = None

    async def stream(self, events: AsyncGenerator[Event, None]) -> Done:
        """Print an answer's text as it arrives, and return its usage."""
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    self._handle(event)
        finally:
            self._end_line()
        assert isinstance(event, Done)
        return event

    def _handle(self, event: Event) -> None:
        if self._on_event:
            self._on_event(event)
        match event:
            case Started(clips=clips):
                for number, times in enumerate(clips.values(), start=1):
                    aside(f"clip {number}: {_describe_frames(times)}")
            case ReasoningDelta(_, text):
                self.reasoning += text
                # Reasoning goes to standard error, so that a pipe gets only the answer.
                self._write(text, sys.stderr)
            case Delta(_, text):
                self.text += text
                self._write(text, sys.stdout)
            case Finished(reason=reason):
                self.cut_off = reason == "length"

    def _write(self, text: str, stream: TextIO) -> None:
        if self._on_event or not text:
            return
        if self._open_line is not stream:
            self._end_line()
        shown = text
        if stream.isatty():
            shown = escape_controls(text.replace("\r", ""))
        if stream is sys.stderr:
            shown = _dim(shown)
        print(shown, end="", file=stream, flush=True)
        self._open_line = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line = None


def aside(text: str) -> None:
    """Print a dimmed remark on standard error."""
    print(_dim(escape_controls(text)), file=sys.stderr, flush=True)


def usage_summary(done: Done) -> str:
    """One line with the token counts, the speed, and any long wait that came first."""
    cached = f" ({done.cache_use})" if done.cached_tokens else ""
    summary = (
        f"{done.prompt_tokens} prompt tokens{cached} in {done.prompt_seconds:.2f} s, "
        f"{done.completion_tokens} generated at "
        f"{done.completion_tokens / done.completion_seconds:.1f} tokens/s"
    )
    waits = {
        "waiting": done.queue_seconds,
        "loading": done.load_seconds,
        "on attachments": done.media_seconds,
    }
    notable = [f"{took:.1f} s {name}" for name, took in waits.items() if took >= _NOTABLE_SECONDS]
    if notable:
        summary += f", after {' and '.join(notable)}"
    if done.near_miss:
        summary += f". The prompt {done.near_miss}"
    return summary


def _dim(text: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if plain or not sys.stderr.isatty():
        return text
    return f"\x1b[2m{text}\x1b[0m"


def _describe_frames(times: list[float]) -> str:
    """Say which frames of a clip the model was shown."""
    if len(times) == 1:
        return f"1 frame, at {format_clock(times[0], 1)}"
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    if len(times) > _LISTED_FRAMES and max(gaps) <= 2 * min(gaps):
        span = f"from {format_clock(times[0], 1)} to {format_clock(times[-1], 1)}"
        return f"{len(times)} frames, {sum(gaps) / len(gaps):.2f} s apart, {span}"
    return f"{len(times)} frames, at {', '.join(format_clock(time, 1) for time in times)}"
