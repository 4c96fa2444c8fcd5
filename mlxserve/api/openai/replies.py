"""The neutral Events as OpenAI's replies, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from mlxserve.core.events import (
    Choice,
    Delta,
    Done,
    Event,
    Finished,
    FinishReason,
    Logprob,
    Started,
)
from mlxserve.core.request import Request

Json = dict[str, Any]


class Replies(ABC):
    """Writes one request's reply. The two routes differ only in the shape of a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: Request, with_usage: bool = False) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._with_logprobs = request.logprobs is not None
        self._with_usage = with_usage
        self._open = set(range(len(request.prompts) * request.n))
        self._last: Json = {}

    def whole(self, choices: list[Choice], done: Done) -> Json:
        listed = [
            self._choice(index, self._whole_text("".join(each.pieces)), each.logprobs, each.reason)
            for index, each in enumerate(choices)
        ]
        return self._head | {"object": self.whole_object, "choices": listed} | _totals(done)

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case Started():
                # The official client counts twice any log-probability in a choice's first chunk.
                return [self._chunk(index, "", [], None) for index in sorted(self._open)]
            case Delta(index, text, logprobs):
                return [self._chunk(index, text, logprobs, None)]
            case Finished(index, reason):
                # The last one waits for Done, to carry the timings as llama-server's does.
                self._open.remove(index)
                self._last = self._chunk(index, "", [], reason)
                return [self._last] if self._open else []
            case Done():
                totals = _totals(event)
                if not self._with_usage:
                    return [self._last | {"timings": totals["timings"]}]
                usage = self._head | {"object": self.chunk_object, "choices": []} | totals
                return [self._last, usage]
            case _:
                # Some clients ignore SSE comments, so a heartbeat is a chunk that adds nothing.
                return [self._chunk(min(self._open), "", [], None)]

    def _chunk(
        self, index: int, text: str, logprobs: list[Logprob], reason: FinishReason | None
    ) -> Json:
        choice = self._choice(index, self._chunk_text(index, text), logprobs or None, reason)
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        return chunk | {"usage": None} if self._with_usage else chunk

    def _choice(
        self, index: int, text: Json, logprobs: list[Logprob] | None, reason: FinishReason | None
    ) -> Json:
        wanted = self._with_logprobs and logprobs is not None
        shown = self._logprobs(index, logprobs or []) if wanted else None
        return {"index": index, **text, "logprobs": shown, "finish_reason": reason}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json: ...


class ChatReplies(Replies):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, request: Request, with_usage: bool = False) -> None:
        super().__init__(model, request, with_usage)
        self._introduced: set[int] = set()

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, index: int, text: str) -> Json:
        if index in self._introduced:
            return {"delta": {"content": text} if text else {}}
        self._introduced.add(index)
        return {"delta": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": _token(each), "logprob": each.value, "bytes": list(each.piece)}

        content = [
            entry(each) | {"top_logprobs": list(map(entry, each.alternatives))} for each in logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionReplies(Replies):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, request: Request, with_usage: bool = False) -> None:
        super().__init__(model, request, with_usage)
        self._characters: Counter[int] = Counter()

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, index: int, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._characters[index])
            # Every byte of UTF-8 starts a character, except those of the form 10xxxxxx.
            self._characters[index] += sum(byte >> 6 != 0b10 for byte in each.piece)
        return {
            "tokens": list(map(_token, logprobs)),
            "token_logprobs": [each.value for each in logprobs],
            "top_logprobs": [
                {_token(other): other.value for other in (*each.alternatives, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }


def _token(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")


def _totals(done: Done) -> Json:
    computed = done.prompt_tokens - done.cached_tokens
    return {
        "usage": {
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": done.completion_tokens,
            "total_tokens": done.prompt_tokens + done.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        },
        "timings": {
            "cache_n": done.cached_tokens,
            **_timing("prompt", computed, done.prompt_seconds),
            **_timing("predicted", done.completion_tokens, done.completion_seconds),
            "draft_n": 0,
            "draft_n_accepted": 0,
        },
    }


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(seconds * 1000, 3),
        f"{phase}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }
