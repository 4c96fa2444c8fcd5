"""Drops the oldest messages of a chat that is too long for its model's context."""

import itertools

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import ChatPrompt, Message, Request
from mlxserve.router.tasks.generation import GenerationClient

# Roughly what a message's markup and a media part take, in characters of text.
_MESSAGE_CHARACTERS = 20
_MEDIA_CHARACTERS = 4000


async def truncated(
    generation: GenerationClient, entry: Entry, request: Request, reply_tokens: int = 1
) -> Request:
    """Return a chat request as it is if it has room for `reply_tokens`, or else shortened.

    The leading instructions and the user's last message always stay. If that is still too long,
    the request is returned for generation to refuse.
    """
    context = await generation.context_length(entry)

    async def fits(candidate: Request, room: int) -> bool:
        try:
            return await generation.count_tokens(entry, candidate) + room <= context
        except ServeError as error:
            if error.fault is not Fault.CONTEXT_EXCEEDED:
                raise
            return False

    (prompt,) = request.prompts
    assert isinstance(prompt, ChatPrompt)
    if await fits(request, reply_tokens):
        return request
    cuts = _cuts(prompt.messages, context // 2)
    if not cuts:
        return request

    def cut_at(cut: int) -> Request:
        return replace(request, prompts=[replace(prompt, messages=_kept(prompt.messages, cut))])

    room = max(reply_tokens, min(request.max_tokens or context, context // 4))
    # A binary search for the earliest cut that leaves that room.
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(cut_at(cuts[middle]), room):
            high = middle
        else:
            low = middle + 1
    dropped = len(prompt.messages) - len(_kept(prompt.messages, cuts[low]))
    notify(f"left out {dropped} old messages: the context is full")
    return cut_at(cuts[low])


def _cuts(messages: list[Message], stride: int) -> list[int]:
    """Return the indexes at which the history may start, about `stride` characters apart.

    They depend only on earlier messages. So the next turns mostly choose the same one, and find
    their start in the prefix cache. No cut separates a tool's result from its call.
    """
    starts = [index for index, message in enumerate(messages) if index and message.role != "tool"]
    offsets = list(itertools.accumulate(map(_size, messages), initial=0))
    runs = itertools.groupby(starts, lambda index: offsets[index] // max(stride, 1))
    return sorted({next(run) for _, run in runs} | set(starts[-1:]))


def _kept(messages: list[Message], cut: int) -> list[Message]:
    leading = list(itertools.takewhile(lambda turn: turn.role in ("system", "developer"), messages))
    start = max(cut, len(leading))
    # In a long run of tool calls, the last question is the task.
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    task = [messages[index] for index in questions[-1:] if index < start]
    return [*leading, *task, *messages[start:]]


def _size(message: Message) -> int:
    parts = (len(part) if isinstance(part, str) else _MEDIA_CHARACTERS for part in message.parts)
    return _MESSAGE_CHARACTERS + sum(parts) + sum(len(call.arguments) for call in message.calls)
