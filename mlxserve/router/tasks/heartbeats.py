"""What a generation yields while it has nothing else to say, so that its stream stays open."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Generic, TypeVar

from mlxserve.protocol.errors import drop_tracebacks
from mlxserve.protocol.events import Heartbeat, StageChanged
from mlxserve.protocol.stages import Stage
from mlxserve.router.record import RequestRecord

T = TypeVar("T")

# A quiet request gives a Heartbeat this often, at which its stream can send a keep-alive.
HEARTBEAT_SECONDS = 0.5
# A stream's first chunk commits it to a 200. A wait that may end in a refusal stays silent for
# this long, so that with the default --queue-timeout it can still end in a real 503.
SILENT_SECONDS = 65.0


class Pulse:
    """Makes one request's heartbeats. With `reports_stages`, one in a new stage says so."""

    def __init__(self, record: RequestRecord, reports_stages: bool) -> None:
        self._record = record
        self._reports_stages = reports_stages
        self._reported = Stage.WAITING

    def beat(self, opens_stream: bool = True) -> Heartbeat | StageChanged:
        stage = self._record.stage
        if opens_stream and self._reports_stages and stage is not self._reported:
            self._reported = stage
            return StageChanged(stage)
        return Heartbeat(opens_stream)


class Wait(Generic[T]):
    """A slow step of a request, which yields heartbeats until it has a `result`.

    `is_assured` says whether the step is now at work, and not in a wait that may end in a refusal.
    """

    result: T

    def __init__(
        self, step: Coroutine[None, None, T], pulse: Pulse, is_assured: Callable[[], bool]
    ) -> None:
        self._step = step
        self._pulse = pulse
        self._is_assured = is_assured

    def heartbeats(self) -> contextlib.aclosing[AsyncGenerator[Heartbeat | StageChanged, None]]:
        """Run the step while these are read. Leaving the block cancels it."""
        return contextlib.aclosing(self._heartbeats())

    async def _heartbeats(self) -> AsyncGenerator[Heartbeat | StageChanged, None]:
        silent_until = time.monotonic() + SILENT_SECONDS
        task = asyncio.create_task(self._step)
        try:
            while True:
                await asyncio.wait([task], timeout=HEARTBEAT_SECONDS)
                if task.done():
                    break
                yield self._pulse.beat(self._is_assured() or time.monotonic() > silent_until)
        except BaseException:
            task.add_done_callback(_discard)
            if task.cancel():
                # It may have to wait for a decoder's thread, which uses the request's memory.
                await asyncio.wait([task])
            raise
        self.result = task.result()


def _discard(task: asyncio.Task[T]) -> None:
    """Take the error of a step whose caller has left. Its traceback holds the request's body."""
    try:
        task.result()
    except (Exception, asyncio.CancelledError) as error:
        drop_tracebacks(error)
