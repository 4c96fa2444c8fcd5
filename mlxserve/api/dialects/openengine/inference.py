"""OpenEngine's Generate and Abort methods.

A request is accepted once its engine has it. Before that a failure is the call's status; after it,
a failure is the last event, and the status is OK.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from cachetools import LRUCache
from grpc import StatusCode, aio

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.api.dialects.openengine import speech
from mlxserve.api.dialects.openengine.replies import ResponseBuffer
from mlxserve.api.dialects.openengine.requests import neutral, parse_priority
from mlxserve.api.dialects.openengine.status import StatusError
from mlxserve.api.dialects.options import required, unsupported
from mlxserve.api.server.http import mid_stream_error
from mlxserve.api.server.traffic import Traffic
from mlxserve.protocol.client import PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.events import Event
from mlxserve.protocol.notices import notices_header
from mlxserve.protocol.request import Request, TokenPrompt
from mlxserve.router.record import current_record
from mlxserve.router.router import Router

Context = aio.ServicerContext[Any, Any]
# The name of a request's key, if any, and its id. So no person can abort or detect another's.
_RequestName = tuple[str | None, str]

_STALL_SECONDS = 30.0
_REMEMBERED_IDS = 4096
_LONGEST_ID = 1024


class InferenceService:
    """Runs generations, and tracks them by id so that they can be aborted."""

    def __init__(self, router: Router, traffic: Traffic) -> None:
        self._router = router
        self._traffic = traffic
        # The task that consumes each request's events. Cancelling it frees all that it holds.
        self._active: dict[_RequestName, asyncio.Task[None]] = {}
        self._finished: LRUCache[_RequestName, None] = LRUCache(_REMEMBERED_IDS)

    async def generate(self, body: pb.GenerateRequest, context: Context) -> None:
        priority = parse_priority(context.invocation_metadata() or ())
        name = PERSON.get(), body.request_id
        if not 0 < len(body.request_id) <= _LONGEST_ID:
            raise ServeError(f"`request_id` must have 1 to {_LONGEST_ID} characters")
        if name in self._active:
            message = f"the request {body.request_id!r} is in progress"
            raise StatusError(StatusCode.ALREADY_EXISTS, message)
        request = neutral(body, priority, self._router.settings.max_json_depth)
        buffer, wakeup = ResponseBuffer(body, request), asyncio.Event()
        with self._traffic.request():
            size = body.ByteSize()
            self._traffic.hold(size)
            consumer = asyncio.create_task(
                _consume(self._events(body.model, request), buffer, wakeup)
            )
            consumer.add_done_callback(lambda _: wakeup.set())
            self._active[name] = consumer
            try:
                with current_record().cancelled_by(lambda: _cancel_once(consumer)):
                    await self._send(consumer, buffer, wakeup, context)
            finally:
                self._traffic.release(size)
                self._finished[name] = None
                _cancel_once(self._active.pop(name))

    async def abort(self, body: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        person = PERSON.get()
        named = person, body.request_id
        match body.WhichOneof("target"):
            case None:
                raise required("target")
            case "kv_session":
                raise ServeError("this engine keeps no KV sessions", Fault.NOT_FOUND)
            case "all_requests":
                names = [name for name in self._active if person in (None, name[0])]
            case _ if named in self._active or named in self._finished:
                names = [named]
            case _:
                raise ServeError(f"no request {body.request_id[:200]!r}", Fault.NOT_FOUND)
        count = 0
        for name in names:
            if name in self._active and _cancel_once(self._active[name]):
                count += 1
        status = pb.ABORT_STATUS_ABORTED if count else pb.ABORT_STATUS_ALREADY_FINISHED
        return pb.AbortResponse(status=status, message=f"{count} request(s) aborted")

    async def _events(self, model: str, request: Request) -> AsyncGenerator[Event, None]:
        router = self._router
        entry = await router.registry.find(model, exact=True)
        if entry.task == "speech":
            opened = await router.workers.describe(entry)
            if isinstance(request.prompts[0], TokenPrompt):
                raise unsupported("token_ids", f" by {entry.id}: send `prompt`")
            events = speech.transcribe(router, entry, request, opened)
        else:
            events = router.generation.generate(entry, request)
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def _send(
        self,
        consumer: asyncio.Task[None],
        buffer: ResponseBuffer,
        wakeup: asyncio.Event,
        context: Context,
    ) -> None:
        """Wait for the request to be accepted, then write its responses as they come."""
        while not buffer.accepted and not consumer.done():
            await wakeup.wait()
            wakeup.clear()
        if not buffer.accepted:
            if consumer.cancelled():
                raise StatusError(StatusCode.CANCELLED, "it was aborted before it was submitted")
            consumer.result()
        await context.send_initial_metadata(tuple(notices_header().items()))
        while True:
            wakeup.clear()
            ended = consumer.done()
            if ended:
                _conclude(consumer, buffer)
            for response in buffer.collect():
                await self._write(response, consumer, buffer, context)
            if ended:
                return
            await wakeup.wait()

    async def _write(
        self,
        response: pb.GenerateResponse,
        consumer: asyncio.Task[None],
        buffer: ResponseBuffer,
        context: Context,
    ) -> None:
        """Write one response.

        If the reader stalls, its request is cancelled, and it has a while longer to read why.
        """
        client_timeout = self._router.settings.client_timeout
        seconds = min(client_timeout, _STALL_SECONDS)

        def give_up() -> None:
            _cancel_once(consumer)
            buffer.fail(ServeError(f"the reader stalled for {seconds:g} s", Fault.TOO_SLOW))

        stalled = asyncio.get_running_loop().call_later(seconds, give_up)
        try:
            async with asyncio.timeout(seconds + max(client_timeout, _STALL_SECONDS)):
                await context.write(response)
        except TimeoutError:
            # Not even a status could get past what it has not read.
            raise asyncio.CancelledError from None
        finally:
            stalled.cancel()


async def _consume(
    events: AsyncGenerator[Event, None], buffer: ResponseBuffer, wakeup: asyncio.Event
) -> None:
    """Buffer a request's events as they come, however slow the client is."""
    async with contextlib.aclosing(events):
        async for event in events:
            buffer.take(event)
            wakeup.set()


def _cancel_once(consumer: asyncio.Task[None]) -> bool:
    """Cancel a request, and return whether it was still running.

    A second cancellation would cut short the wait for a media decoder's thread.
    """
    if consumer.done():
        if not consumer.cancelled():
            # Mark any failure as seen: the client is leaving, so nobody is left to tell.
            consumer.exception()
        return False
    return bool(consumer.cancelling()) or consumer.cancel()


def _conclude(consumer: asyncio.Task[None], buffer: ResponseBuffer) -> None:
    """Buffer the last response of a request that was cancelled or failed."""
    if consumer.cancelled():
        if not buffer.ended:
            buffer.cancel()
    elif error := consumer.exception():
        buffer.fail(mid_stream_error(error, "Generate"))
