"""Translates neutral events to Ollama's replies, whole or as lines of JSON."""

import time
from abc import abstractmethod
from datetime import UTC, datetime

import msgspec

from mlxserve.api.dialects.answer import Json, Writer, new_id
from mlxserve.api.dialects.ollama.context import to_context
from mlxserve.api.dialects.openai.logprobs import logprobs_json
from mlxserve.api.dialects.timings import timings
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    Heartbeat,
    Logprob,
    ReasoningDelta,
)
from mlxserve.protocol.request import ChatPrompt, Message, Request


def error_body(error: ServeError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    # Never zero, since clients divide by durations.
    return max(round(seconds * 1e9), 1)


class OllamaWriter(Writer):
    """The base of both routes' writers, which differ only in where the text goes."""

    media_type = b"application/x-ndjson"

    def __init__(self, model: str, request: Request | None) -> None:
        self._model = model
        self._request = request
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[Logprob] = []
        self._calls: list[Json] = []
        # The call in progress, which is sent only when it is whole.
        self._call_name = ""
        self._call_arguments: list[str] = []
        self._ending: Json = {"done": True}

    def frame(self, chunk: Json) -> bytes:
        return msgspec.json.encode(chunk) + b"\n"

    def take(self, event: Event) -> list[Json]:
        match event:
            case Delta(_, text, logprobs):
                self._text.append(text)
                if not self.is_streamed:
                    self._logprobs += logprobs
                return [self._chunk(text, logprobs=logprobs)]
            case ReasoningDelta(_, text):
                self._reasoning.append(text)
                return [self._chunk(thinking=text)]
            case CallStarted(_, name):
                chunks = self._close_call()
                self._call_name = name
                return chunks
            case CallDelta(_, text):
                self._call_arguments.append(text)
            case Finished(_, reason):
                self._ending["done_reason"] = "length" if reason == "length" else "stop"
                return self._close_call()
            case Done():
                # A cached prompt's last token is read in the reply's first step.
                step = event.completion_seconds / max(event.completion_tokens, 1)
                self._ending |= {
                    "total_duration": nanoseconds(event.total_seconds),
                    "load_duration": nanoseconds(event.load_seconds),
                    "prompt_eval_count": event.prompt_tokens,
                    "prompt_eval_duration": nanoseconds(event.prompt_seconds or step),
                    "eval_count": event.completion_tokens,
                    "eval_duration": nanoseconds(event.completion_seconds),
                    "timings": timings(event),
                }
                return [self._chunk() | self._ending]
            case Heartbeat():
                return [self._chunk()]
        return []

    def failure(self, error: ServeError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        text, thinking = "".join(self._text), "".join(self._reasoning)
        return self._chunk(text, thinking, self._calls, self._logprobs) | self._ending

    def without_answer(self, reason: str) -> Json:
        """Return the reply to a request that only loaded or unloaded a model."""
        return self._chunk() | {"done": True, "done_reason": reason}

    def _close_call(self) -> list[Json]:
        text = "".join(self._call_arguments)
        self._call_arguments = []
        try:
            arguments = msgspec.json.decode(text, type=Json)
        except msgspec.DecodeError:
            # There is no call, or it was cut off. It is dropped, or the client would run it.
            return []
        function = {"index": len(self._calls), "name": self._call_name, "arguments": arguments}
        call = {"id": new_id("call_"), "function": function}
        self._calls.append(call)
        return [self._chunk(calls=[call])]

    def _chunk(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[Json] | None = None,
        logprobs: list[Logprob] | None = None,
    ) -> Json:
        others: Json = {}
        if thinking:
            others["thinking"] = thinking
        if calls:
            others["tool_calls"] = calls
        chunk: Json = {"model": self._model, "created_at": timestamp(time.time())}
        chunk |= self._content(text, others)
        if logprobs:
            chunk["logprobs"] = logprobs_json(logprobs)
        return chunk | {"done": False}

    @abstractmethod
    def _content(self, text: str, others: Json) -> Json: ...


class OllamaChatWriter(OllamaWriter):
    """Writes the replies of /api/chat."""

    def _content(self, text: str, others: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | others}


class OllamaGenerateWriter(OllamaWriter):
    """Writes the replies of /api/generate."""

    def take(self, event: Event) -> list[Json]:
        prompt = self._request.prompts[0] if self._request else None
        if isinstance(event, Done) and isinstance(prompt, ChatPrompt):
            answer = Message("assistant", ["".join(self._text)])
            self._ending["context"] = to_context([*prompt.messages, answer])
        return super().take(event)

    def _content(self, text: str, others: Json) -> Json:
        return {"response": text} | others
