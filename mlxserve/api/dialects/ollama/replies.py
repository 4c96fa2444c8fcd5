"""Translates neutral events to Ollama's replies, whole or as lines of JSON."""

import contextlib
import time
from abc import abstractmethod
from datetime import UTC, datetime

import msgspec

from mlxserve.api.dialects.answer import Json, Writer, new_id
from mlxserve.api.dialects.ollama.context import to_context
from mlxserve.api.dialects.openai.logprobs import logprobs_json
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
    Started,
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
        self._model, self._request = model, request
        self._began = time.perf_counter()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[Logprob] = []
        self._calls: list[Json] = []
        # The name and the pieces of arguments of a call, which is sent only when it is whole.
        self._call: list[str] = []
        self._ending: Json = {"done": True}

    def frame(self, chunk: Json) -> bytes:
        return msgspec.json.encode(chunk) + b"\n"

    def take(self, event: Event) -> list[Json]:
        match event:
            case Started():
                self._ending["load_duration"] = nanoseconds(time.perf_counter() - self._began)
            case Delta(_, text, logprobs):
                self._text.append(text)
                self._logprobs += [] if self.is_streamed else logprobs
                return [self._chunk(text, logprobs=logprobs)]
            case ReasoningDelta(_, text):
                self._reasoning.append(text)
                return [self._chunk(thinking=text)]
            case CallStarted(_, name):
                chunks, self._call = self._close_call(), [name]
                return chunks
            case CallDelta(_, text):
                self._call.append(text)
            case Finished(_, reason):
                self._ending["done_reason"] = "length" if reason == "length" else "stop"
                return self._close_call()
            case Done():
                # A cached prompt's last token is read in the reply's first step.
                step = event.completion_seconds / max(event.completion_tokens, 1)
                self._ending |= {
                    "total_duration": nanoseconds(time.perf_counter() - self._began),
                    "prompt_eval_count": event.prompt_tokens,
                    "prompt_eval_duration": nanoseconds(event.prompt_seconds or step),
                    "eval_count": event.completion_tokens,
                    "eval_duration": nanoseconds(event.completion_seconds),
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
        pieces, self._call = self._call, []
        # A call whose arguments were cut off is dropped, or the client would run it.
        with contextlib.suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode("".join(pieces[1:]), type=Json)
            function = {"index": len(self._calls), "name": pieces[0], "arguments": arguments}
            self._calls.append({"id": new_id("call_"), "function": function})
            return [self._chunk(calls=self._calls[-1:])]
        return []

    def _chunk(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[Json] | None = None,
        logprobs: list[Logprob] | None = None,
    ) -> Json:
        others: Json = {"thinking": thinking, "tool_calls": calls}
        content = self._content(text, {key: value for key, value in others.items() if value})
        scores = {"logprobs": logprobs_json(logprobs)} if logprobs else {}
        head = {"model": self._model, "created_at": timestamp(time.time())}
        return head | content | scores | {"done": False}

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
