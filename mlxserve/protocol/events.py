"""The dialect-neutral stream of events that answers a request.

In order: Started, then each choice's Output and its Finished, then Done. PromptScored, if
requested, comes before the Output of any of its prompt's choices. A Heartbeat or a StageChanged may
come at any point before Done, and a PromptProgress at any point after Started. Failure is never an
event: the stream raises ServeError.
"""

from typing import Literal

from msgspec import Struct

from mlxserve.protocol.stages import Stage

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(Struct, frozen=True):
    """One token with its bytes, its log-probability and its top alternatives."""

    token: int
    piece: bytes
    # None for a token that is listed but not scored.
    value: float | None = None
    alternatives: list["Logprob"] = []
    # 1 is the likeliest.
    rank: int | None = None


class Heartbeat(Struct, frozen=True, tag=True):
    """The request is valid and still in progress."""

    # False during a wait that may end in a refusal, which a stream should get as its status.
    opens_stream: bool = True


class StageChanged(Struct, frozen=True, tag=True):
    """The request has entered a stage."""

    stage: Stage
    # When it did, by `time.perf_counter`, if that was earlier than now.
    at: float | None = None


class PromptProgress(Struct, frozen=True, tag=True):
    """How far one prompt's prefill has come. `processed` includes `cached`."""

    # The prompt's first choice.
    choice: int
    total: int
    cached: int
    processed: int
    seconds: float


class Started(Struct, frozen=True, tag=True):
    """The model is loaded and its engine has the request."""

    prompt_tokens: int
    # The times of the frames that the model sees, by each clip's field in the request.
    clips: dict[str, list[float]] = {}


class PromptScored(Struct, frozen=True, tag=True):
    """The log-probability of every token of one prompt, if they were requested."""

    tokens: list[Logprob]
    prompt: int = 0


class Delta(Struct, frozen=True, tag=True):
    """More of a choice's answer text."""

    choice: int
    text: str
    logprobs: list[Logprob] = []


class ReasoningDelta(Struct, frozen=True, tag=True):
    """More of a choice's reasoning text."""

    choice: int
    text: str


class CallStarted(Struct, frozen=True, tag=True):
    """The model has begun a tool call."""

    choice: int
    name: str


class CallDelta(Struct, frozen=True, tag=True):
    """More of the latest tool call's arguments.

    The pieces add up to a JSON object, unless the reply is cut off.
    """

    choice: int
    text: str


class Finished(Struct, frozen=True, tag=True):
    """One choice has ended."""

    choice: int
    reason: FinishReason
    # The stop string that ended it, if one did.
    stop: str | None = None
    # The token that ended it, if one did: a requested stop token or an end token.
    token: int | None = None
    # This choice's own counts. `Done` has the totals.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    disk_cached_tokens: int = 0


class NearMiss(Struct, frozen=True, omit_defaults=True):
    """Where a prompt parts from a cached one that it nearly matches. It holds none of the text."""

    # The position of the first token that differs. Like the others, it counts from 0.
    token: int
    # In a chat, that token is in a message or in the list of tools.
    message: int | None = None
    role: str | None = None
    in_tools: bool = False
    # Which prompt it is, in a request that has several.
    prompt: int = 0

    def __str__(self) -> str:
        text = f"parts from a cached prompt at token {self.token}"
        if self.in_tools:
            return f"{text} in the tools"
        if self.message is not None:
            return f"{text} in message {self.message} ({self.role})"
        return text


class Done(Struct, frozen=True, tag=True):
    """Usage and timings, totalled over all choices.

    A prompt counts once, and `prompt_tokens` includes `cached_tokens`. The router fills in the
    times, which add up to the whole request's, from its record.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_seconds: float = 0.0
    completion_seconds: float = 0.0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # Those of `cached_tokens` that were read from the disk. The rest were in memory.
    disk_cached_tokens: int = 0
    near_miss: NearMiss | None = None
    queue_seconds: float = 0.0
    load_seconds: float = 0.0
    media_seconds: float = 0.0
    # When the worker had the last token, by `time.perf_counter`.
    ended_at: float = 0.0

    @property
    def cache_use(self) -> str:
        """How many tokens were cached and where, in words."""
        cached, from_disk = self.cached_tokens, self.disk_cached_tokens
        if not cached:
            return "0 cached"
        if not from_disk:
            return f"{cached} cached in memory"
        if from_disk == cached:
            return f"{cached} cached on disk"
        return f"{cached} cached, {from_disk} of them on disk"

    @property
    def total_seconds(self) -> float:
        before = self.queue_seconds + self.load_seconds + self.media_seconds
        return before + self.prompt_seconds + self.completion_seconds


Output = Delta | ReasoningDelta | CallStarted | CallDelta
Progressed = StageChanged | PromptProgress
Event = Heartbeat | Progressed | Started | PromptScored | Output | Finished | Done
