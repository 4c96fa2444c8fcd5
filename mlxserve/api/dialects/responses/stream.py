"""A response as it grows, and the numbered events that tell a client of each change."""

import itertools
from typing import NamedTuple

import msgspec

from mlxserve.api.dialects.answer import Json, parsed_arguments


class _Kind(NamedTuple):
    """How a type of item is written."""

    id_prefix: str
    # What events call its text. With None there are none, and the text comes with the whole item.
    event_name: str | None
    # The key of its text. "text" is inside a content part, and the others are on the item itself.
    key: str


_KINDS = {
    "message": _Kind("msg", "output_text", "text"),
    "reasoning": _Kind("rs", "reasoning_text", "text"),
    "function_call": _Kind("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": _Kind("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": _Kind("tsc", None, "arguments"),
    "compaction": _Kind("cmp", None, "encrypted_content"),
}


class ResponseStream:
    """Builds a response's output, one item at a time."""

    def __init__(self, response: Json) -> None:
        self.response = response
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    @property
    def open_type(self) -> str | None:
        return self._open.get("type")

    def whole(self) -> Json:
        return self.response | {"output": list(self._items)}

    def progress(self, stage: str) -> Json:
        return self._event(stage, response=self.whole())

    def begin(self, fields: Json) -> list[Json]:
        """Open an item that has these fields, and as yet no text."""
        prefix, _, key = _KINDS[fields["type"]]
        # The store finds an item by the response's id, which is part of its own.
        item_id = self.response["id"].replace("resp", prefix) + f"_{len(self._items)}"
        empty: Json = {"content": []} if key == "text" else {key: _value(fields["type"], "")}
        self._open = fields | {"id": item_id, "status": "in_progress"} | empty
        added = self._event("output_item.added", output_index=len(self._items), item=self._open)
        if key != "text":
            return [added]
        return [added, self._text_event("content_part.added", part=self._part(""))]

    def extend(self, text: str, logprobs: list[Json] | None = None) -> list[Json]:
        """Add to the open item's text. Only a message has `logprobs`."""
        self._pieces.append(text)
        self._logprobs += logprobs or []
        name = _KINDS[self._open["type"]].event_name
        if name is None:
            return []
        event = self._text_event(f"{name}.delta", delta=text)
        if logprobs is not None:
            event["logprobs"] = logprobs
        return [event]

    def close(self, status: str = "completed") -> list[Json]:
        """Finish the open item, if there is one."""
        if not self._open:
            return []
        text = "".join(self._pieces)
        item_type = self._open["type"]
        _, name, key = _KINDS[item_type]
        chunks = []
        if name:
            done = self._text_event(f"{name}.done", **{key: text})
            if item_type == "message":
                done["logprobs"] = self._logprobs
            elif key != "text":
                done["name"] = self._open["name"]
            chunks.append(done)
        if key == "text":
            chunks.append(self._text_event("content_part.done", part=self._part(text)))
            item = self._open | {"content": [self._part(text)], "status": status}
        else:
            item = self._open | {key: _value(item_type, text), "status": status}
        chunks.append(self._event("output_item.done", output_index=len(self._items), item=item))
        self._items.append(item)
        self._open, self._pieces, self._logprobs = {}, [], []
        return chunks

    def _part(self, text: str) -> Json:
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _text_event(self, name: str, **fields: object) -> Json:
        place = {"item_id": self._open["id"], "output_index": len(self._items)}
        if "content" in self._open:
            place["content_index"] = 0
        return self._event(name, **place) | fields

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields


def replay(response: Json) -> list[Json]:
    """Return the events of a finished response, with each item's text in one delta."""
    unfinished = {"status": "in_progress", "usage": None, "incomplete_details": None}
    stream = ResponseStream(response | unfinished | {"completed_at": None})
    events = [stream.progress("created"), stream.progress("in_progress")]
    for item in response["output"]:
        key = _KINDS[item["type"]].key
        holder = item["content"][0] if key == "text" else item
        text = holder[key]
        events += stream.begin(item)
        if not isinstance(text, str):
            text = msgspec.json.encode(text).decode()
        events += stream.extend(text, holder.get("logprobs"))
        events += stream.close(item["status"])
    stream.response = response
    return [*events, stream.progress(response["status"])]


def _value(kind: str, text: str) -> str | Json:
    """An item's text as it is sent. A search has its arguments as an object."""
    return parsed_arguments(text) if kind == "tool_search_call" else text
