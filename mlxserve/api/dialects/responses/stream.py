"""A response as it grows, and the numbered events that tell a client of each change."""

import itertools

import msgspec

from mlxserve.api.dialects.answer import Json, parsed_arguments

# For each type of item: its id's prefix, the name of its text in events, and the key of that text.
# The last two types have no events for their text, which arrives when the item is done.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
    "compaction": ("cmp", None, "encrypted_content"),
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
        prefix, _, key = _KINDS[kind := fields["type"]]
        # The store finds an item by the response's id, which is part of its own.
        item_id = self.response["id"].replace("resp", prefix) + f"_{len(self._items)}"
        empty: Json = {"content": []} if key == "text" else {key: _value(kind, "")}
        self._open = fields | {"id": item_id, "status": "in_progress"} | empty
        added = self._event("output_item.added", output_index=len(self._items), item=self._open)
        if key != "text":
            return [added]
        return [added, self._text_event("content_part.added", part=self._part(""))]

    def extend(self, text: str, logprobs: list[Json] | None = None) -> list[Json]:
        """Add to the open item's text. Only a message has `logprobs`."""
        self._pieces.append(text)
        self._logprobs += logprobs or []
        if (name := _KINDS[self._open["type"]][1]) is None:
            return []
        scores = {} if logprobs is None else {"logprobs": logprobs}
        return [self._text_event(f"{name}.delta", delta=text) | scores]

    def close(self, status: str = "completed") -> list[Json]:
        """Finish the open item, if there is one."""
        if not self._open:
            return []
        text, (_, name, key) = "".join(self._pieces), _KINDS[kind := self._open["type"]]
        chunks = [self._text_event(f"{name}.done", **{key: text})] if name else []
        if key == "text":
            chunks[-1] |= {"logprobs": self._logprobs} if kind == "message" else {}
            chunks.append(self._text_event("content_part.done", part=self._part(text)))
            item = self._open | {"content": [self._part(text)], "status": status}
        else:
            chunks = [chunk | {"name": self._open["name"]} for chunk in chunks]
            item = self._open | {key: _value(kind, text), "status": status}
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
        return (
            self._event(name, **place, **{"content_index": 0} if "content" in self._open else {})
            | fields
        )

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields


def replay(response: Json) -> list[Json]:
    """Return the events of a finished response, with each item's text in one delta."""
    unfinished = {"status": "in_progress", "usage": None, "incomplete_details": None}
    stream = ResponseStream(response | unfinished | {"completed_at": None})
    events = [stream.progress("created"), stream.progress("in_progress")]
    for item in response["output"]:
        key = _KINDS[item["type"]][2]
        holder = item["content"][0] if key == "text" else item
        text = holder[key]
        events += stream.begin(item)
        text = text if isinstance(text, str) else msgspec.json.encode(text).decode()
        events += stream.extend(text, holder.get("logprobs"))
        events += stream.close(item["status"])
    stream.response = response
    return [*events, stream.progress(response["status"])]


def _value(kind: str, text: str) -> str | Json:
    """An item's text as it is sent. A search has its arguments as an object."""
    return parsed_arguments(text) if kind == "tool_search_call" else text
