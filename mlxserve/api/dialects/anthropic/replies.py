"""Translates neutral events to Anthropic's message, whole or streamed."""

from mlxserve.api.dialects.answer import Json, Writer, new_id, parsed_arguments
from mlxserve.api.dialects.timings import timings
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    ReasoningDelta,
    Started,
)

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    Fault.MODEL_NOT_FOUND: "not_found_error",
    Fault.UNAUTHORIZED: "authentication_error",
    Fault.FORBIDDEN: "permission_error",
    Fault.TOO_LARGE: "request_too_large",
    Fault.BUSY: "rate_limit_error",
    Fault.BROKEN_CHECKPOINT: "api_error",
    Fault.INTERNAL: "api_error",
    Fault.UNAVAILABLE: "overloaded_error",
}
# Clients drop a thinking block that has no signature, and would not send it back.
_SIGNATURE = "mlxserve"


def error_body(error: ServeError) -> Json:
    kind = _ERRORS.get(error.fault, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessageWriter(Writer):
    """Builds a message, one content block at a time."""

    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage: Json = {}
        self._timings: Json = {}

    def take(self, event: Event) -> list[Json]:
        chunks = []
        if not self._usage:
            # The first event is a Heartbeat if the model is still loading.
            prompt_tokens = event.prompt_tokens if isinstance(event, Started) else 0
            self._usage = _usage(prompt_tokens, cached=0, output=0)
            chunks.append({"type": "message_start", "message": self.whole()})
        return chunks + self._translate(event)

    def failure(self, error: ServeError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        content = {"content": list(self._blocks), "usage": self._usage}
        return self._head | content | self._ending | self._timings

    def _translate(self, event: Event) -> list[Json]:
        match event:
            case Delta(_, text):
                return self._extend({"type": "text", "text": ""}, text)
            case ReasoningDelta(_, text):
                return self._extend({"type": "thinking", "thinking": "", "signature": ""}, text)
            case CallStarted(_, name):
                block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
                return self._begin(block)
            case CallDelta(_, text):
                return [self._delta("input_json_delta", "partial_json", text)]
            case Finished(_, reason, stop):
                if reason == "stop" and stop:
                    self._ending = {"stop_reason": "stop_sequence", "stop_sequence": stop}
                else:
                    self._ending = {"stop_reason": _REASONS[reason], "stop_sequence": None}
                return self._close()
            case Done():
                self._usage = _usage(
                    event.prompt_tokens, event.cached_tokens, event.completion_tokens
                )
                ending = {"type": "message_delta", "delta": self._ending, "usage": self._usage}
                self._timings = {"timings": timings(event)}
                return [ending | self._timings, {"type": "message_stop"}]
            case _:
                return [{"type": "ping"}]

    def _extend(self, empty: Json, text: str) -> list[Json]:
        """Add text to the open block, first opening `empty` if that is of another type."""
        kind = empty["type"]
        chunks = []
        if self._open is None or self._open["type"] != kind:
            chunks = self._begin(empty)
        return [*chunks, self._delta(f"{kind}_delta", kind, text)]

    def _begin(self, block: Json) -> list[Json]:
        chunks = self._close()
        self._open = block
        return [*chunks, self._block_event("start") | {"content_block": block}]

    def _delta(self, kind: str, key: str, text: str) -> Json:
        self._pieces.append(text)
        return self._block_event("delta") | {"delta": {"type": kind, key: text}}

    def _close(self) -> list[Json]:
        """Finish the open block, if there is one."""
        if self._open is None:
            return []
        text = "".join(self._pieces)
        kind = self._open["type"]
        chunks = []
        content: Json = {"input": parsed_arguments(text)} if kind == "tool_use" else {kind: text}
        if kind == "thinking":
            content["signature"] = _SIGNATURE
            chunks.append(self._delta("signature_delta", "signature", _SIGNATURE))
        chunks.append(self._block_event("stop"))
        self._blocks.append(self._open | content)
        self._open, self._pieces = None, []
        return chunks

    def _block_event(self, stage: str) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks)}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Format the usage. Anthropic's three input counts add up to the prompt."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }
