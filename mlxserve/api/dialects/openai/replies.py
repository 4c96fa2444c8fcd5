"""Translates neutral events to OpenAI's completions, whole or in chunks."""

import time
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field

from mlxserve.api.dialects.answer import Json, Writer, new_id
from mlxserve.api.dialects.openai.logprobs import (
    completion_logprobs,
    count_characters,
    logprobs_json,
    prompt_logprobs_json,
)
from mlxserve.api.dialects.timings import progress_field, timings
from mlxserve.api.server.http import error_body
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    FinishReason,
    Heartbeat,
    Logprob,
    Output,
    PromptProgress,
    PromptScored,
    ReasoningDelta,
    StageChanged,
    Started,
)
from mlxserve.protocol.request import Request, TextPrompt


@dataclass(frozen=True)
class ReplyOptions:
    """What a body asks of the reply's form."""

    with_usage: bool = False
    echo: bool = False
    # How many alternatives `prompt_logprobs` lists, or None to leave it out.
    prompt_alternatives: int | None = None


_PLAIN = ReplyOptions()


@dataclass
class _Call:
    """A tool call, with the pieces of its arguments so far."""

    id: str
    name: str
    arguments: list[str] = field(default_factory=list)

    def json(self) -> Json:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class _ChoiceContent:
    """What one choice has produced so far."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason | None = None
    prompt_logprobs: list[Json | None] | None = None
    # Below zero if an echoed prompt's tokens hold more than its text, such as a start token.
    first_offset: int = 0


class OpenAIWriter(Writer):
    """The base of both routes' writers, which differ only in the shape of a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    last_frame = b"data: [DONE]\n\n"
    opens_at_start = True

    def __init__(self, model: str, request: Request, options: ReplyOptions = _PLAIN) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._request = request
        self._options = options
        self._choices = [_ChoiceContent() for _ in range(len(request.prompts) * request.n)]
        self._unfinished = set(range(len(self._choices)))
        self._role_sent: set[int] = set()
        # By choice: the characters whose log-probabilities have been written.
        self._characters: Counter[int] = Counter()
        self._finish_chunk: Json = {}
        self._totals: Json = {}
        # For each clip, when its frames were taken. A stream's first output carries them.
        self._frame_times: dict[str, list[float]] = {}
        self._has_sent_clips = False

    def take(self, event: Event) -> list[Json]:
        match event:
            case Started():
                self._frame_times = event.clips
                # Benchmarks time prefill by the first chunk with a choice, so none is sent yet.
                return []
            case Heartbeat():
                return [self._heartbeat()]
            case StageChanged():
                return [self._heartbeat() | progress_field(event)]
            case PromptProgress():
                return [self._chunk(event.choice, {}) | progress_field(event)]
            case PromptScored():
                return self._take_prompt(event)
            case Done():
                self._totals = _totals(event)
                if not self._options.with_usage:
                    return [self._finish_chunk | {"timings": self._totals["timings"]}]
                return [self._finish_chunk, self._envelope([]) | self._totals]
        chunks = []
        if event.choice not in self._role_sent:
            # The role has a chunk of its own, since OpenAI's client counts the log-probabilities
            # of a first chunk twice.
            chunks.append(self._chunk(event.choice, {}))
        chunks += self._take_output(event)
        if not self._has_sent_clips:
            self._has_sent_clips = True
            # A reply with no text, whose role went with a keep-alive, has only its last chunk left.
            first = chunks[0] if chunks else self._finish_chunk
            first |= self._clips_field()
        return chunks

    def _take_output(self, event: Output | Finished) -> list[Json]:
        index = event.choice
        choice = self._choices[index]
        match event:
            case Delta(text=text, logprobs=logprobs):
                choice.text.append(text)
                if not self.is_streamed:
                    choice.logprobs += logprobs
                return [self._chunk(index, {"content": text} if text else {}, logprobs)]
            case ReasoningDelta(text=text):
                choice.reasoning.append(text)
                return [self._chunk(index, {"reasoning_content": text})]
            case CallStarted(name=name):
                call = _Call(new_id("call_"), name)
                choice.calls.append(call)
                return [self._call_chunk(index, call.json())]
            case CallDelta(text=text):
                choice.calls[-1].arguments.append(text)
                return [self._call_chunk(index, {"function": {"arguments": text}})]
            case Finished(reason=reason):
                choice.reason = reason
                self._unfinished.remove(index)
                self._finish_chunk = self._chunk(index, {}, reason=reason)
                if self._unfinished:
                    return [self._finish_chunk]
                # The last choice's waits for Done, to carry the timings as llama-server's does.
                return []

    def _take_prompt(self, event: PromptScored) -> list[Json]:
        """Record a prompt's scores for each of its choices, and echo it if that is asked for."""
        prompt = self._request.prompts[event.prompt]
        if isinstance(prompt, TextPrompt):
            text = prompt.text
        else:
            text = b"".join(logprob.piece for logprob in event.tokens).decode(errors="replace")
        alternatives = self._options.prompt_alternatives
        first_choice = event.prompt * self._request.n
        chunks = []
        for index in range(first_choice, first_choice + self._request.n):
            choice = self._choices[index]
            if alternatives is not None:
                choice.prompt_logprobs = prompt_logprobs_json(event.tokens, alternatives)
            if self._options.echo:
                choice.first_offset = len(text) - count_characters(event.tokens)
                chunks += self.take(Delta(index, text, event.tokens))
        return chunks

    def _heartbeat(self) -> Json:
        """A chunk that adds nothing, since some clients ignore SSE comments.

        Before the first token it has no choice, if the client expects such a chunk for the usage.
        Other clients read `choices[0]` without looking.
        """
        if self._options.with_usage and not self._role_sent:
            return self._envelope([])
        return self._chunk(min(self._unfinished, default=0), {})

    def failure(self, error: ServeError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        self._characters.clear()
        listed = [
            self._choice(index, self._whole_content(choice), choice.logprobs, choice.reason)
            for index, choice in enumerate(self._choices)
        ]
        reply = self._head | {"object": self.whole_object, "choices": listed}
        return reply | self._totals | self._clips_field()

    def _clips_field(self) -> Json:
        return {"frame_times": self._frame_times} if self._frame_times else {}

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
        return self._envelope([choice])

    def _envelope(self, choices: list[Json]) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        if self._options.with_usage:
            chunk["usage"] = None
        return chunk

    def _choice(
        self, index: int, content: Json, logprobs: list[Logprob] | None, reason: FinishReason | None
    ) -> Json:
        shown = None
        if self._request.logprobs is not None and logprobs is not None:
            shown = self._logprobs(index, logprobs)
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

    @abstractmethod
    def _whole_content(self, choice: _ChoiceContent) -> Json:
        """The fields that hold a choice's content in a whole reply."""

    @abstractmethod
    def _chunk_content(self, delta: Json) -> Json:
        """The fields that hold it in a chunk, given the delta that a chat would send."""

    @abstractmethod
    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        """The `logprobs` field for a choice's next tokens."""


class ChatCompletionWriter(OpenAIWriter):
    """Writes the replies of /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self) -> Json:
        return super().whole() | _prompt_logprobs(self._choices[0])

    def _whole_content(self, choice: _ChoiceContent) -> Json:
        text = "".join(choice.text)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = "".join(choice.reasoning)
        if choice.calls:
            message |= {
                "content": text or None,
                "tool_calls": [call.json() for call in choice.calls],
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
        return {"text": "".join(choice.text)} | _prompt_logprobs(choice)

    def _chunk_content(self, delta: Json) -> Json:
        return {"text": delta.get("content", "")}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        start = self._choices[index].first_offset + self._characters[index]
        self._characters[index] += count_characters(logprobs)
        return completion_logprobs(logprobs, self._request.logprobs or 0, start)


def _prompt_logprobs(choice: _ChoiceContent) -> Json:
    return {"prompt_logprobs": choice.prompt_logprobs} if choice.prompt_logprobs else {}


def _totals(done: Done) -> Json:
    """Return OpenAI's `usage` and llama-server's `timings`."""
    return {
        "usage": {
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": done.completion_tokens,
            "total_tokens": done.prompt_tokens + done.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        },
        "timings": timings(done),
    }
