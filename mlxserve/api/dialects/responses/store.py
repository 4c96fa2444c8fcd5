"""Each client's latest responses, with their input items, in bounded memory."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from mlxserve.api.dialects.answer import Json, new_id
from mlxserve.api.dialects.responses.bodies import ResponsesBody
from mlxserve.api.dialects.responses.items import InputItem
from mlxserve.protocol.client import CLIENT
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.router.tasks.earlier_media import left_out

# What Python takes for a reference to a value, and for a value's header and its place in a dict.
_REFERENCE_BYTES, _VALUE_BYTES = 8, 128


@dataclass(frozen=True)
class _StoredResponse:
    """A response, and all of the items that it answered, as JSON.

    An item's id is kept apart from it, since an item that is sent again gets another id.
    """

    response: bytes
    item_ids: list[bytes]
    items: list[bytes]

    @property
    def values(self) -> list[bytes]:
        return [self.response, *self.item_ids, *self.items]


class _ClientResponses:
    """One client's responses. Every turn has all the earlier items, so equal values are shared."""

    def __init__(self) -> None:
        # The least recently used first.
        self.responses: OrderedDict[str, _StoredResponse] = OrderedDict()
        self.size = 0
        self._values: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def add(self, name: str, stored: _StoredResponse) -> None:
        self.responses[name] = _StoredResponse(
            self._hold(stored.response),
            [self._hold(value) for value in stored.item_ids],
            [self._hold(value) for value in stored.items],
        )

    def remove(self, name: str) -> None:
        for value in self.responses.pop(name).values:
            self.size -= _REFERENCE_BYTES
            self._uses[value] -= 1
            if not self._uses[value]:
                del self._uses[value], self._values[value]
                self.size -= len(value) + _VALUE_BYTES

    def _hold(self, value: bytes) -> bytes:
        """Count a use of a value, and return the one copy of it."""
        shared = self._values.setdefault(value, value)
        if not self._uses[shared]:
            self.size += len(shared) + _VALUE_BYTES
        self._uses[shared] += 1
        self.size += _REFERENCE_BYTES
        return shared


class ResponseStore:
    """Responses for retrieval and `previous_response_id`. A request sees only its client's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._clients: dict[str, _ClientResponses] = {}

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
        stored = _StoredResponse(
            msgspec.json.encode(response),
            [(item.id or new_id("item_")).encode() for item in items],
            [msgspec.json.encode(replace(item, id=None)) for item in items],
        )
        overhead = _REFERENCE_BYTES + _VALUE_BYTES
        if sum(len(value) + overhead for value in stored.values) <= self._capacity:
            self._clients.setdefault(CLIENT.get(), _ClientResponses()).add(response["id"], stored)
            self._evict(spared=response["id"])

    def response(self, name: str) -> Json:
        return msgspec.json.decode(self._find(name, "response_id").response, type=Json)

    def input_items(self, name: str, field: str = "response_id") -> list[InputItem]:
        stored = self._find(name, field)
        return [
            replace(msgspec.json.decode(item, type=InputItem), id=item_id.decode())
            for item_id, item in zip(stored.item_ids, stored.items, strict=True)
        ]

    def delete(self, name: str) -> None:
        self._find(name, "response_id")
        self._remove(CLIENT.get(), name)

    def _evict(self, spared: str) -> None:
        """Drop the oldest responses of whoever holds the most, until the rest fit."""
        clients = self._clients
        while sum(held.size for held in clients.values()) > self._capacity:
            oldest = {client: next(iter(held.responses)) for client, held in clients.items()}
            candidates = [client for client, name in oldest.items() if name != spared]
            largest = max(candidates, key=lambda client: clients[client].size)
            self._remove(largest, oldest[largest])

    def _remove(self, client: str, name: str) -> None:
        self._clients[client].remove(name)
        if not self._clients[client].responses:
            del self._clients[client]

    def _output(self, name: str) -> list[InputItem]:
        return msgspec.convert(self.response(name)["output"], list[InputItem])

    def _referred(self, name: str) -> InputItem:
        """Find a stored output item by its id, which contains its response's id.

        A client goes on sending a reference after a restart, so one that is gone is left out.
        """
        owner = "resp_" + name.partition("_")[2].partition("_")[0]
        if self._use(owner):
            for item in self._output(owner):
                if item.id == name:
                    return item
        return InputItem("left_out", text=left_out("an earlier item", "it is no longer stored"))

    def _find(self, name: str, field: str) -> _StoredResponse:
        stored = self._use(name)
        if stored is None:
            raise field_error(
                field,
                f": {name[:200]!r} is not stored. It was sent with `store` false or from "
                "another machine or site, came before a restart, or was dropped to stay within "
                "--response-store-size",
                Fault.NOT_FOUND,
            )
        return stored

    def _use(self, name: str) -> _StoredResponse | None:
        """Return this client's response of that name, which now counts as its latest."""
        held = self._clients.get(CLIENT.get())
        if held is None or name not in held.responses:
            return None
        held.responses.move_to_end(name)
        return held.responses[name]
