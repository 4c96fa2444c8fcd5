"""The latest responses, each with its input items, in bounded memory."""

from dataclasses import dataclass

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from mlxserve.api.dialects.answer import Json, new_id
from mlxserve.api.dialects.responses.bodies import ResponsesBody
from mlxserve.api.dialects.responses.items import InputItem
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.tasks.earlier_media import left_out


@dataclass(frozen=True)
class _StoredResponse:
    """A response, and all of the items that it answered, as JSON."""

    response: bytes
    items: bytes


class ResponseStore:
    """An LRU cache of responses, for retrieval and `previous_response_id`."""

    def __init__(self, capacity: int) -> None:
        self._responses: LRUCache[str, _StoredResponse] = LRUCache(capacity, _size)

    def conversation(self, body: ResponsesBody) -> list[InputItem]:
        """Return the previous response's input and output, followed by this body's input.

        Instructions are no part of it: each request brings its own.
        """
        items = []
        if earlier := body.previous_response_id:
            items = self.input_items(earlier, "previous_response_id") + self._output(earlier)
        return items + [
            self._referred(item.id or "") if item.kind == "item_reference" else item
            for item in body.items
        ]

    def add(self, items: list[InputItem], response: Json) -> None:
        """Store a response, unless it alone is larger than the store."""
        named = [item if item.id else replace(item, id=new_id("item_")) for item in items]
        stored = _StoredResponse(msgspec.json.encode(response), msgspec.json.encode(named))
        if _size(stored) <= self._responses.maxsize:
            self._responses[response["id"]] = stored

    def response(self, name: str) -> Json:
        return msgspec.json.decode(self._find(name, "response_id").response, type=Json)

    def input_items(self, name: str, field: str = "response_id") -> list[InputItem]:
        return msgspec.json.decode(self._find(name, field).items, type=list[InputItem])

    def delete(self, name: str) -> None:
        self._find(name, "response_id")
        del self._responses[name]

    def _output(self, name: str) -> list[InputItem]:
        return msgspec.convert(self.response(name)["output"], list[InputItem])

    def _referred(self, name: str) -> InputItem:
        """Find a stored output item by its id, which contains its response's id.

        A client goes on sending a reference after a restart, so one that is gone is left out.
        """
        owner = "resp_" + name.partition("_")[2].partition("_")[0]
        for item in self._output(owner) if owner in self._responses else []:
            if item.id == name:
                return item
        return InputItem("left_out", text=left_out("an earlier item", "it is no longer stored"))

    def _find(self, name: str, field: str) -> _StoredResponse:
        if (stored := self._responses.get(name)) is None:
            raise ServeError(
                f"`{field}`: {name[:200]!r} is not stored. It was sent with `store` false, came "
                "before a restart, or was dropped to stay within --response-store-size",
                Fault.NOT_FOUND,
                field,
            )
        return stored


def _size(stored: _StoredResponse) -> int:
    return len(stored.response) + len(stored.items)
