"""Compaction: the model summarises a conversation, and the summary stands for it from then on."""

import msgspec
from msgspec.structs import replace

from mlxserve.api.dialects.answer import Json, new_id
from mlxserve.api.dialects.responses.conversation import sealed
from mlxserve.api.dialects.responses.items import InputItem
from mlxserve.api.dialects.responses.replies import ResponseWriter
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.events import Delta, Event, Finished, Output
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request

_INSTRUCTION = (
    "This conversation is about to be replaced by a summary. Write that summary, so that the work "
    "can go on from it alone: what was asked for, what has been done and found, what was decided, "
    "and what remains. Keep exact names, paths and figures. Call no tool."
)
_LONGEST_SUMMARY = 4096
# The items that stay in effect, besides instructions.
_STANDING = ("additional_tools", "configuration_update")


def summary_request(request: Request, context_length: int) -> Request:
    """Ask for a summary. The prompt starts as the conversation's own does, so that is cached."""
    (prompt,) = request.prompts
    assert isinstance(prompt, ChatPrompt)
    asked = replace(
        prompt,
        messages=[*prompt.messages, Message("user", [_INSTRUCTION])],
        tools=replace(prompt.tools, choice="none", only=[]),
        reasoning=Reasoning(enabled=False),
    )
    limit = max(min(_LONGEST_SUMMARY, context_length // 4), 1)
    return replace(request, prompts=[asked], max_tokens=limit, constraint=None, logprobs=None)


def retained(items: list[InputItem], context_length: int) -> list[Json]:
    """Return the items that go before the summary: instructions, tools and recent questions."""
    kept: list[Json] = []
    # About an eighth of the context, at four characters to a token. Media rarely fits.
    room = context_length // 2
    for item in reversed(items):
        role = (item.role or "").lower() if item.kind == "message" else None
        if role == "user":
            room -= len(msgspec.json.encode(item.content))
        is_standing = role in ("system", "developer") or item.kind in _STANDING
        if is_standing or (role == "user" and room >= 0):
            kept.append(replace(item, id=item.id or new_id("item_")).listed())
    return kept[::-1]


class CompactionWriter(ResponseWriter):
    """Writes the reply as one compaction item."""

    _summary = ""

    def _translate(self, event: Event) -> list[Json]:
        if isinstance(event, Delta):
            self._summary += event.text
        if isinstance(event, Output):
            return []
        if not isinstance(event, Finished):
            return super()._translate(event)
        if not self._summary.strip():
            raise ServeError("the model wrote no summary", Fault.INTERNAL)
        chunks = self._stream.begin({"type": "compaction"})
        chunks += self._stream.extend(sealed(self._summary.strip()))
        # A summary that reached its limit is still of use.
        return chunks + super()._translate(replace(event, reason="stop"))
