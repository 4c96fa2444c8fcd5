"""Translates neutral events to a response, whole or streamed."""

import itertools
import time
from collections.abc import Callable

from mlxserve.api.answer import Json, Writer, new_id
from mlxserve.api.openai.replies import logprobs_json
from mlxserve.api.responses.custom import CustomInput
from mlxserve.core.errors import ServeError
from mlxserve.core.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    ReasoningDelta,
)

# For each type of item: its id's prefix, the name of its text in events, and the key of that text.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseWriter(Writer):
    """Builds a response, one output item at a time.

    `on_finished` gets the finished response before the client can know that it is finished.
    """

    def __init__(self, model: str, echo: Json, on_finished: Callable[[Json], None]) -> None:
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._response: Json = (
            head | echo | {"model": model, "status": "in_progress", "usage": None}
        )
        self._response |= {"error": None, "incomplete_details": None}
        self._custom_tools = {tool["name"] for tool in echo["tools"] if tool["type"] == "custom"}
        self._on_finished = on_finished
        self._numbers = itertools.count()
        self._created = False
        self._items: list[Json] = []
        self._open: Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._custom: CustomInput | None = None

    def take(self, event: Event) -> list[Json]:
        chunks = [] if self._created else [self._progress("created")]
        self._created = True
        return chunks + self._translate(event)

    def failure(self, error: ServeError) -> Json:
        problem = {"code": "server_error", "message": error.message}
        self._response |= {"status": "failed", "error": problem}
        return self._progress("failed")

    def whole(self) -> Json:
        return self._response | {"output": list(self._items)}

    def _translate(self, event: Event) -> list[Json]:
        match event:
            # The log-probability of a token that is markup, or reasoning.
            case Delta(_, "") if self._open.get("type") != "message":
                return []
            case Delta(_, text, logprobs):
                chunks = self._ensure_open("message", role="assistant", content=[])
                self._logprobs += (scored := logprobs_json(logprobs))
                return [*chunks, self._delta(text) | {"logprobs": scored}]
            case ReasoningDelta(_, text):
                return [*self._ensure_open("reasoning", summary=[], content=[]), self._delta(text)]
            case CallStarted(_, name) if name in self._custom_tools:
                chunks = self._begin(
                    "custom_tool_call", call_id=new_id("call_"), name=name, input=""
                )
                self._custom = CustomInput()
                return chunks
            case CallStarted(_, name):
                return self._begin(
                    "function_call", call_id=new_id("call_"), name=name, arguments=""
                )
            case CallDelta(_, text):
                text = self._custom.feed(text) if self._custom else text
                return [self._delta(text)] if text else []
            case Finished(_, "length"):
                details = {"reason": "max_output_tokens"}
                self._response |= {"status": "incomplete", "incomplete_details": details}
                return self._close("incomplete")
            case Finished():
                self._response |= {"status": "completed", "completed_at": int(time.time())}
                return self._close()
            case Done():
                self._response["usage"] = _usage(event)
                self._on_finished(self.whole())
                return [self._progress(self._response["status"])]
            case _:
                return [self._progress("in_progress")]

    def _ensure_open(self, kind: str, **fields: object) -> list[Json]:
        """Open an item of this type, unless the open one is of that type already."""
        return [] if self._open.get("type") == kind else self._begin(kind, **fields)

    def _begin(self, kind: str, **fields: object) -> list[Json]:
        chunks = self._close()
        # The store finds an item by the response's id, which is part of its own.
        item_id = self._response["id"].replace("resp", _KINDS[kind][0]) + f"_{len(self._items)}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress"} | fields
        chunks.append(
            self._event("output_item.added", output_index=len(self._items), item=self._open)
        )
        if "content" in self._open:
            chunks.append(self._text_event("content_part.added", part=self._part("")))
        return chunks

    def _delta(self, text: str) -> Json:
        self._pieces.append(text)
        return self._text_event(f"{_KINDS[self._open['type']][1]}.delta", delta=text)

    def _close(self, status: str = "completed") -> list[Json]:
        """Finish the open item, if there is one."""
        if not self._open:
            return []
        rest = self._custom.rest() if self._custom else ""
        chunks = [self._delta(rest)] if rest else []
        text, (_, name, key) = "".join(self._pieces), _KINDS[self._open["type"]]
        chunks.append(self._text_event(f"{name}.done", **{key: text}))
        if "content" in self._open:
            chunks[-1] |= {"logprobs": self._logprobs} if name == "output_text" else {}
            chunks.append(self._text_event("content_part.done", part=self._part(text)))
            item = self._open | {"content": [self._part(text)], "status": status}
        else:
            chunks[-1]["name"] = self._open["name"]
            item = self._open | {key: text, "status": status}
        chunks.append(self._event("output_item.done", output_index=len(self._items), item=item))
        self._items.append(item)
        self._open, self._pieces, self._logprobs, self._custom = {}, [], [], None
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

    def _progress(self, stage: str) -> Json:
        return self._event(stage, response=self.whole())

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
