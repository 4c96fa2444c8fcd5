"""The record of one request: the stage that it is in, and the time that it has spent in each.

A reply's timings, the log line, the metrics, the list of requests in progress and a stream's
progress all read from it. It holds none of the request's text.

Times are from `time.perf_counter`, which all processes of a machine share. So a worker can say when
a stage began, however late the front reads its message.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.client import CLIENT, LOCAL, PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.stages import Stage

_CANCELLED = "the request was cancelled on the server"


class Amount(NamedTuple):
    """How much of a recording has been transcribed, or of a text spoken."""

    done: float
    total: float
    unit: Literal["seconds", "characters"]


class RequestRecord:
    """One request, from its arrival."""

    def __init__(self, route: str = "", peer: str = "", given_id: str | None = None) -> None:
        self.id = f"req_{secrets.token_hex(6)}"
        # The client's own x-request-id. It need not be unique, so it is only ever shown.
        self.given_id = given_id
        self.route = route
        self.peer = peer
        self.client = LOCAL
        self.person: str | None = None
        # None until it is known, and for a request that runs no model.
        self.model: str | None = None
        # A socket may have one for each task.
        self.live_models: dict[TaskName, str] = {}

        self.arrived_at = time.perf_counter()
        self.stage = Stage.WAITING
        self._stage_began_at = self.arrived_at
        self._ended_at: float | None = None
        self._seconds: dict[Stage, float] = {}

        self.prompt_tokens: int | None = None
        # For each prompt that has begun its prefill, the tokens that are cached or computed.
        self.processed_tokens: dict[int, int] = {}
        # Asked when the request is listed, so that no token has to update this record.
        self.count_output: Callable[[], int] | None = None
        self.amount: Amount | None = None

        self.is_cancelled = False
        self._interrupt: Callable[[], object] | None = None

    def serve(self, model: str) -> None:
        """Name the model that is to answer. From now on, the request is listed as in progress."""
        self.model = model
        self.client, self.person = CLIENT.get(), PERSON.get()

    def serve_live(self, task: TaskName, model: str) -> None:
        """Name one of a socket's models. A conversation is listed under its chat model."""
        self.live_models[task] = model
        self.serve(self.live_models.get("chat") or self.live_models.get("speech") or model)

    @contextlib.contextmanager
    def counting_with(self, count_output: Callable[[], int]) -> Iterator[None]:
        """Set `count_output` for the block. It holds a worker, which the record may outlive."""
        self.count_output = count_output
        try:
            yield
        finally:
            self.count_output = None

    # Stages.

    def enter(self, stage: Stage, at: float | None = None) -> None:
        """Move to a stage, now or at an earlier time."""
        at = max(time.perf_counter() if at is None else at, self._stage_began_at)
        self._seconds[self.stage] = self._seconds.get(self.stage, 0.0) + at - self._stage_began_at
        self.stage, self._stage_began_at, self._ended_at = stage, at, None

    @contextlib.contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        """Be in a stage for the block, and then go back."""
        before = self.stage
        self.enter(stage)
        try:
            yield
        finally:
            self.enter(before)

    def restart(self) -> None:
        """Begin again after a crash. The work that was lost counts as waiting."""
        self.enter(Stage.WAITING)
        for stage in (Stage.PREFILL, Stage.DECODING):
            self._seconds[Stage.WAITING] += self._seconds.pop(stage, 0.0)
        self.processed_tokens = {}

    def end(self, at: float) -> None:
        """Stop the clock at the request's last token."""
        self._ended_at = max(at, self._stage_began_at)

    def seconds(self) -> dict[Stage, float]:
        """The time in each stage that it has been in, in order. Their sum is its whole time."""
        until = time.perf_counter() if self._ended_at is None else self._ended_at
        spent = dict(self._seconds)
        spent[self.stage] = spent.get(self.stage, 0.0) + until - self._stage_began_at
        return {stage: spent[stage] for stage in Stage if stage in spent}

    @property
    def age(self) -> float:
        return time.perf_counter() - self.arrived_at

    # Cancelling.

    @property
    def is_in_progress(self) -> bool:
        """Whether it has a model, and can still be cancelled."""
        return self.model is not None and self._interrupt is not None and not self.is_cancelled

    def cancel(self) -> None:
        """End a request that is in progress."""
        assert self._interrupt
        self.is_cancelled = True
        self._interrupt()

    @contextlib.contextmanager
    def cancelled_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Have `cancel` call this function during the block."""
        self._interrupt = interrupt
        try:
            yield
        finally:
            self._interrupt = None

    @contextlib.asynccontextmanager
    async def cancellable(self) -> AsyncIterator[None]:
        """Have `cancel` interrupt the block as a disconnect does, and then raise a ServeError."""
        # The block before this one may have ended before its interruption arrived.
        if self.is_cancelled:
            raise ServeError(_CANCELLED, Fault.CANCELLED)
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                with self.cancelled_by(lambda: deadline.reschedule(0)):
                    yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ServeError(_CANCELLED, Fault.CANCELLED) from None


# Each listener sets this for a request. A task that outlives its request must not inherit it.
RECORD: ContextVar[RequestRecord | None] = ContextVar("record", default=None)


def current_record() -> RequestRecord:
    """The current request's record. Work that is no request's gets one that nothing reads."""
    return RECORD.get() or RequestRecord()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the block's stages out of the current request's record, as another model's must be."""
    token = RECORD.set(None)
    try:
        yield
    finally:
        RECORD.reset(token)
