"""Translates neutral events to OpenAI's completions, whole or in chunks."""

import time
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field

from mlxserve.api.answer import Json, Writer, new_id
from mlxserve.api.http import error_body
from mlxserve.core.errors import ServeError
from mlxserve.core.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    FinishReason,
    Logprob,
    ReasoningDelta,
    Started,
)
from mlxserve.core.request import Request


@dataclass
class _ChoiceContent:
    """What one choice has produced so far."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    # Each call's id and name, and the pieces of its arguments.
    calls: list[tuple[str, str, list[str]]] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason | None = None


class OpenAIWriter(Writer):
    """The base of both routes' writers, which differ only in the shape of a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    last_frame = b"data: [DONE]\n\n"

    def __init__(self, model: str, request: Request, with_usage: bool = False) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._with_logprobs = request.logprobs is not None
        self._with_usage = with_usage
        self._choices = [_ChoiceContent() for _ in range(len(request.prompts) * request.n)]
        self._open = set(range(len(self._choices)))
        self._role_sent: set[int] = set()
        self._characters: Counter[int] = Counter()
        self._last: Json = {}
        self._totals: Json = {}

    def take(self, event: Event) -> list[Json]:
        match event:
            case Started():
                # The official client counts twice any log-probability in a choice's first chunk.
                return [self._chunk(index, {}) for index in sorted(self._open)]
            case Delta(index, text, logprobs):
                self._choices[index].text.append(text)
                self._choices[index].logprobs += logprobs
                return [self._chunk(index, {"content": text} if text else {}, logprobs)]
            case ReasoningDelta(index, text):
                self._choices[index].reasoning.append(text)
                return [self._chunk(index, {"reasoning_content": text})]
            case CallStarted(index, name):
                calls = self._choices[index].calls
                calls.append((new_id("call_"), name, []))
                return [self._call_chunk(index, _call(*calls[-1]))]
            case CallDelta(index, text):
                self._choices[index].calls[-1][2].append(text)
                return [self._call_chunk(index, {"function": {"arguments": text}})]
            case Finished(index, reason):
                # The last one waits for Done, to carry the timings as llama-server's does.
                self._open.remove(index)
                self._choices[index].reason = reason
                self._last = self._chunk(index, {}, reason=reason)
                return [self._last] if self._open else []
            case Done():
                self._totals = _totals(event)
                if not self._with_usage:
                    return [self._last | {"timings": self._totals["timings"]}]
                usage = self._head | {"object": self.chunk_object, "choices": []} | self._totals
                return [self._last, usage]
            case _:
                # Some clients ignore SSE comments, so a heartbeat is a chunk that adds nothing.
                return [self._chunk(min(self._open), {})]

    def failure(self, error: ServeError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        self._characters.clear()
        listed = [
            self._choice(index, self._whole_content(choice), choice.logprobs, choice.reason)
            for index, choice in enumerate(self._choices)
        ]
        return self._head | {"object": self.whole_object, "choices": listed} | self._totals

    def _call_chunk(self, index: int, call: Json) -> Json:
        number = len(self._choices[index].calls) - 1
        return self._chunk(index, {"tool_calls": [{"index": number} | call]})

    def _chunk(
        self,
        index: int,
        delta: Json,
        logprobs: list[Logprob] | None = None,
        reason: FinishReason | None = None,
    ) -> Json:
        if index not in self._role_sent:
            self._role_sent.add(index)
            delta = {"role": "assistant", "content": ""} | delta
        choice = self._choice(index, self._chunk_content(delta), logprobs or None, reason)
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        return chunk | {"usage": None} if self._with_usage else chunk

    def _choice(
        self, index: int, content: Json, logprobs: list[Logprob] | None, reason: FinishReason | None
    ) -> Json:
        wanted = self._with_logprobs and logprobs is not None
        shown = self._logprobs(index, logprobs or []) if wanted else None
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

    @abstractmethod
    def _whole_content(self, choice: _ChoiceContent) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Json) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json: ...


class ChatCompletionWriter(OpenAIWriter):
    """Writes the replies of /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, choice: _ChoiceContent) -> Json:
        text = "".join(choice.text)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = "".join(choice.reasoning)
        if choice.calls:
            message |= {
                "content": text or None,
                "tool_calls": [_call(*call) for call in choice.calls],
            }
        return {"message": message}

    def _chunk_content(self, delta: Json) -> Json:
        return {"delta": delta}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        return {"content": logprobs_json(logprobs), "refusal": None}


class TextCompletionWriter(OpenAIWriter):
    """Writes the replies of /v1/completions."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, choice: _ChoiceContent) -> Json:
        return {"text": "".join(choice.text)}

    def _chunk_content(self, delta: Json) -> Json:
        return {"text": delta.get("content", "")}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._characters[index])
            # Every byte of UTF-8 starts a character, except those of the form 10xxxxxx.
            self._characters[index] += sum(byte >> 6 != 0b10 for byte in logprob.piece)
        return {
            "tokens": list(map(_token, logprobs)),
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [
                {_token(other): other.value for other in (*logprob.alternatives, logprob)}
                for logprob in logprobs
            ],
            "text_offset": offsets,
        }


def logprobs_json(logprobs: list[Logprob]) -> list[Json]:
    """Format log-probabilities as chat completions do. Responses and Ollama use the same shape."""

    def entry(logprob: Logprob) -> Json:
        return {"token": _token(logprob), "logprob": logprob.value, "bytes": list(logprob.piece)}

    return [
        entry(logprob) | {"top_logprobs": list(map(entry, logprob.alternatives))}
        for logprob in logprobs
    ]


def _call(call_id: str, name: str, arguments: list[str]) -> Json:
    function = {"name": name, "arguments": "".join(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def _token(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")


def _totals(done: Done) -> Json:
    """Return OpenAI's `usage` and llama-server's `timings`."""
    computed = done.prompt_tokens - done.cached_tokens
    return {
        "usage": {
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": done.completion_tokens,
            "total_tokens": done.prompt_tokens + done.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        },
        "timings": {
            "cache_n": done.cached_tokens,
            **_timing("prompt", computed, done.prompt_seconds),
            **_timing("predicted", done.completion_tokens, done.completion_seconds),
            "draft_n": done.drafted_tokens,
            "draft_n_accepted": done.accepted_tokens,
        },
    }


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(seconds * 1000, 3),
        f"{phase}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }
