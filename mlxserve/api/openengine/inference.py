"""Generate and Abort.

A request is accepted once its engine has it. Before that a failure is the call's status; after it,
a failure is the last event, and the status is OK.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from cachetools import LRUCache
from grpc import StatusCode, aio

from mlxserve.api.http import as_serve_error
from mlxserve.api.openengine import openengine_pb2 as pb
from mlxserve.api.openengine import speech
from mlxserve.api.openengine.replies import Replies
from mlxserve.api.openengine.requests import neutral, priority_in
from mlxserve.api.openengine.status import RefusalError
from mlxserve.api.options import required, unsupported
from mlxserve.api.traffic import Traffic
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.events import Event
from mlxserve.core.request import Request, TokenPrompt
from mlxserve.router.metrics import note
from mlxserve.router.router import Router

Context = aio.ServicerContext[Any, Any]

_STALL_SECONDS = 30.0
_REMEMBERED_IDS = 4096
_LONGEST_ID = 1024


class Inference:
    def __init__(self, router: Router, traffic: Traffic) -> None:
        self._router = router
        self._traffic = traffic
        # What takes each request's events. Cancelling it frees all that the request holds.
        self._active: dict[str, asyncio.Task[None]] = {}
        self._finished: LRUCache[str, None] = LRUCache(_REMEMBERED_IDS)

    async def generate(self, body: pb.GenerateRequest, context: Context) -> None:
        priority = priority_in(context.invocation_metadata() or ())
        if not 0 < len(name := body.request_id) <= _LONGEST_ID:
            raise ServeError(f"`request_id` must have 1 to {_LONGEST_ID} characters")
        if name in self._active:
            raise RefusalError(StatusCode.ALREADY_EXISTS, f"the request {name!r} is in progress")
        request = neutral(body, priority, self._router.settings.max_json_depth)
        replies, news = Replies(body, request), asyncio.Event()
        with self._traffic.request():
            self._traffic.hold(size := body.ByteSize())
            taking = asyncio.create_task(_take(self._events(body.model, request), replies, news))
            taking.add_done_callback(lambda _: news.set())
            self._active[name] = taking
            try:
                await self._send(taking, replies, news, context)
            finally:
                self._traffic.release(size)
                self._finished[name] = None
                _stop(self._active.pop(name))

    async def abort(self, body: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        match body.WhichOneof("target"):
            case None:
                raise required("target")
            case "kv_session":
                raise ServeError("this engine keeps no KV sessions", Fault.NOT_FOUND)
            case "all_requests":
                names = list(self._active)
            case _ if body.request_id in self._active or body.request_id in self._finished:
                names = [body.request_id]
            case _:
                raise ServeError(f"no request {body.request_id[:200]!r}", Fault.NOT_FOUND)
        count = sum(_stop(self._active[name]) for name in names if name in self._active)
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
        self, taking: asyncio.Task[None], replies: Replies, news: asyncio.Event, context: Context
    ) -> None:
        while not replies.accepted and not taking.done():
            await news.wait()
            news.clear()
        if not replies.accepted:
            if taking.cancelled():
                raise RefusalError(StatusCode.CANCELLED, "it was aborted before it was submitted")
            taking.result()
        await context.send_initial_metadata(())
        while True:
            news.clear()
            if ended := taking.done():
                _conclude(taking, replies)
            for response in replies.collect():
                await self._write(response, taking, replies, context)
            if ended:
                return
            await news.wait()

    async def _write(
        self,
        response: pb.GenerateResponse,
        taking: asyncio.Task[None],
        replies: Replies,
        context: Context,
    ) -> None:
        """A stalled reader loses its place in the engine, and has a while longer to learn why."""
        patience = self._router.settings.client_timeout
        seconds = min(patience, _STALL_SECONDS)

        def give_up() -> None:
            _stop(taking)
            replies.fail(ServeError(f"the reader stalled for {seconds:g} s", Fault.TOO_SLOW))

        stalled = asyncio.get_running_loop().call_later(seconds, give_up)
        try:
            async with asyncio.timeout(seconds + max(patience, _STALL_SECONDS)):
                await context.write(response)
        except TimeoutError:
            # Not even a status could get past what it has not read.
            raise asyncio.CancelledError from None
        finally:
            stalled.cancel()


async def _take(events: AsyncGenerator[Event, None], replies: Replies, news: asyncio.Event) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            replies.take(event)
            news.set()


def _stop(taking: asyncio.Task[None]) -> bool:
    """Once only: a second cancellation would cut short the wait for a decoder's thread."""
    if taking.done():
        # If it failed while the client was leaving, nobody is left to tell.
        _ = taking.cancelled() or taking.exception()
        return False
    return bool(taking.cancelling()) or taking.cancel()


def _conclude(taking: asyncio.Task[None], replies: Replies) -> None:
    if taking.cancelled():
        if not replies.over:
            replies.cancel()
    elif error := taking.exception():
        failure = as_serve_error(error, "Generate")
        note(f"then {failure.fault}")
        replies.fail(failure)
