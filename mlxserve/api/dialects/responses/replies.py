"""Translates neutral events to a response, whole or streamed."""

import time
from collections.abc import Callable

from mlxserve.api.dialects.answer import Json, Writer, new_id
from mlxserve.api.dialects.openai.logprobs import logprobs_json
from mlxserve.api.dialects.responses.custom import CustomInput
from mlxserve.api.dialects.responses.stream import ResponseStream
from mlxserve.api.dialects.responses.tools import Toolset
from mlxserve.api.dialects.timings import progress_field, timings
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    PromptProgress,
    ReasoningDelta,
    StageChanged,
)


class ResponseWriter(Writer):
    """Writes a reply's reasoning, text and calls as output items.

    `on_finished` gets the finished response before the client can know that it is finished.
    """

    def __init__(
        self, model: str, echo: Json, tools: Toolset, on_finished: Callable[[Json], None]
    ) -> None:
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        state = {"status": "in_progress", "usage": None, "error": None, "incomplete_details": None}
        self._stream = ResponseStream(head | echo | {"model": model} | state)
        self._tools = tools
        self._on_finished = on_finished
        self._created = False
        self._custom: CustomInput | None = None

    def take(self, event: Event) -> list[Json]:
        chunks = []
        if not self._created:
            chunks.append(self._stream.progress("created"))
            self._created = True
        return chunks + self._translate(event)

    def failure(self, error: ServeError) -> Json:
        problem = {"code": "server_error", "message": error.message}
        self._stream.response |= {"status": "failed", "error": problem}
        return self._stream.progress("failed")

    def whole(self) -> Json:
        return self._stream.whole()

    def _translate(self, event: Event) -> list[Json]:
        stream = self._stream
        match event:
            # The log-probability of a token that is markup, or reasoning.
            case Delta(_, "") if stream.open_type != "message":
                return []
            case Delta(_, text, logprobs):
                chunks = self._ensure_open({"type": "message", "role": "assistant"})
                return chunks + stream.extend(text, logprobs_json(logprobs))
            case ReasoningDelta(_, text):
                return self._ensure_open({"type": "reasoning", "summary": []}) + stream.extend(text)
            case CallStarted(_, name):
                call = self._tools.calls.get(name, {"type": "function_call", "name": name})
                chunks = self._close() + stream.begin(call | {"call_id": new_id("call_")})
                self._custom = CustomInput() if call["type"] == "custom_tool_call" else None
                return chunks
            case CallDelta(_, text):
                if self._custom:
                    text = self._custom.feed(text)
                return stream.extend(text) if text else []
            case Finished(_, "length"):
                details = {"reason": "max_output_tokens"}
                stream.response |= {"status": "incomplete", "incomplete_details": details}
                return self._close("incomplete")
            case Finished():
                stream.response |= {"status": "completed", "completed_at": int(time.time())}
                return self._close()
            case Done():
                stream.response |= {"usage": _usage(event), "timings": timings(event)}
                self._on_finished(self.whole())
                return [stream.progress(stream.response["status"])]
            case StageChanged() | PromptProgress():
                return [stream.progress("in_progress") | progress_field(event)]
            case _:
                return [stream.progress("in_progress")]

    def _ensure_open(self, item: Json) -> list[Json]:
        """Open this item, unless the open one is of its type already."""
        if self._stream.open_type == item["type"]:
            return []
        return self._close() + self._stream.begin(item)

    def _close(self, status: str = "completed") -> list[Json]:
        chunks = []
        if self._custom and (rest := self._custom.rest()):
            chunks = self._stream.extend(rest)
        self._custom = None
        return chunks + self._stream.close(status)


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
