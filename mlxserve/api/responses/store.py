"""The latest responses, each with its conversation, in bounded memory."""

from dataclasses import dataclass

import msgspec
from cachetools import LRUCache

from mlxserve.api.answer import Json
from mlxserve.api.responses.bodies import ResponsesBody
from mlxserve.api.responses.items import InputItem, extend
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.parts import Source
from mlxserve.core.request import Message

# What Python takes for a message, besides its text.
_MESSAGE_BYTES = 512


@dataclass(frozen=True)
class _StoredResponse:
    """A response as JSON, and the conversation up to its end."""

    response: bytes
    conversation: list[Message]

    @property
    def size(self) -> int:
        """The bytes charged for it. Shared messages count in full, as it may outlive the others."""
        return len(self.response) + sum(map(_size, self.conversation))


class ResponseStore:
    """An LRU cache of responses, for retrieval and `previous_response_id`."""

    def __init__(self, capacity: int) -> None:
        self._responses: LRUCache[str, _StoredResponse] = LRUCache(
            capacity, lambda stored: stored.size
        )

    def conversation(self, body: ResponsesBody) -> list[Message]:
        """Return the previous response's messages, followed by this body's input.

        Instructions are no part of it: each request brings its own.
        """
        earlier = body.previous_response_id
        messages = list(self._find(earlier, "previous_response_id").conversation) if earlier else []
        for number, item in enumerate(body.items):
            where = f"input[{number}]"
            extend(messages, self._item(item.id or "", where) if item.is_reference else item, where)
        return messages

    def add(self, conversation: list[Message], response: Json) -> None:
        """Store a response, unless it alone is larger than the store."""
        messages = list(conversation)
        for item in msgspec.convert(response["output"], list[InputItem]):
            extend(messages, item, "output")
        stored = _StoredResponse(msgspec.json.encode(response), messages)
        if stored.size <= self._responses.maxsize:
            self._responses[response["id"]] = stored

    def response(self, name: str) -> Json:
        return msgspec.json.decode(self._find(name, "response_id").response, type=Json)

    def delete(self, name: str) -> None:
        self._find(name, "response_id")
        del self._responses[name]

    def _item(self, name: str, where: str) -> InputItem:
        """Find a stored output item by its id, which contains its response's id."""
        owner = "resp_" + name.partition("_")[2].partition("_")[0]
        for item in self.response(owner)["output"] if owner in self._responses else []:
            if item["id"] == name:
                return msgspec.convert(item, InputItem)
        raise _missing(name, f"{where}.id")

    def _find(self, name: str, field: str) -> _StoredResponse:
        if (stored := self._responses.get(name)) is None:
            raise _missing(name, field)
        return stored


def _missing(name: str, field: str) -> ServeError:
    return ServeError(
        f"`{field}`: {name[:200]!r} is not stored. It was sent with `store` false, came before a "
        "restart, or was dropped to stay within --response-store-size",
        Fault.NOT_FOUND,
        field,
    )


def _size(message: Message) -> int:
    pictures = [part.location for part in message.parts if isinstance(part, Source)]
    texts = [part for part in message.parts if isinstance(part, str)]
    texts += [message.reasoning or "", *(call.arguments for call in message.calls)]
    return _MESSAGE_BYTES + sum(map(len, pictures)) + sum(text.__sizeof__() for text in texts)
