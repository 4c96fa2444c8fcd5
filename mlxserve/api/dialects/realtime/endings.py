"""For `semantic_vad`: judges whether a speaker who has paused is finished."""

import contextlib
import re

from mlxserve.api.dialects.realtime.events import EventSender
from mlxserve.api.dialects.realtime.items import ItemTracker
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.end_of_turn import CONTEXT_SECONDS
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import RATE, SAMPLE_BYTES
from mlxserve.router.router import Router
from mlxserve.router.tasks.end_of_turn import judge_turn
from mlxserve.router.tasks.holding import ModelHold

_CONTEXT_BYTES = CONTEXT_SECONDS * RATE * SAMPLE_BYTES
# Speech models close almost any fragment with a full stop, so the last word counts too.
_UNFINISHED = re.compile(
    r"(?:[,;:\-—、，…]|\.\.\."  # noqa: RUF001
    r"|\b(?:and|but|or|because|if|than|the|an|my|your|our|their|to|of|with|for|from|about"
    r"|u+[hm]+|e+rm*|hm+)\.?|\b(?-i:a)\.?)$",
    re.IGNORECASE,
)


def sounds_finished(transcript: str) -> bool:
    """Whether a transcript ends as a turn does, and not with a comma, a filler or a conjunction."""
    return not _UNFINISHED.search(transcript.strip()[-40:])


class EndingJudge:
    """Judges by the turn's sound if a turn model is on disk, and otherwise by its transcript."""

    def __init__(self, router: Router, events: EventSender, items: ItemTracker) -> None:
        self._router = router
        self._events = events
        self._items = items
        self._hold = ModelHold(router.workers)
        self._model: Entry | None = None
        self._has_looked = False
        self._turn_audio = bytearray()

    async def begin_turn(self) -> None:
        """Start the turn model loading, if there is one."""
        self._turn_audio.clear()
        if not self._has_looked:
            self._has_looked = True
            self._model = await self._find_model()
        if self._model:
            self._hold.keep([self._model])
            self._events.record.serve_live(self._model.task, self._model.id)

    def hear(self, pcm: bytes) -> None:
        if self._model:
            self._turn_audio += pcm
            del self._turn_audio[:-_CONTEXT_BYTES]

    async def is_finished(self) -> bool:
        if self._model:
            try:
                audio = bytes(self._turn_audio)
                return (await judge_turn(self._router.workers, self._model, audio)).is_finished
            except ServeError as error:
                # The session can do without it, and clients hang up at an error.
                self._events.describe_failure(error, "the turn model")
                self._model = None
                await self._hold.release()
        return sounds_finished(await self._items.preview())

    async def close(self) -> None:
        await self._hold.release()

    async def _find_model(self) -> Entry | None:
        for entry in (await self._router.registry.rescan()).entries:
            if entry.task == "turn":
                with contextlib.suppress(ServeError):
                    entry.require_runnable()
                    return entry
        return None
