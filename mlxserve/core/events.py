"""The neutral stream that answers a request.

In order: Started, then each choice's Output and its Finished, then Done. PromptScored, if it was
asked for, comes before the first choice's Output, and a Heartbeat at any point before Done. Failure
is never an event: the stream raises ServeError.
"""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(Struct, frozen=True):
    token: int
    piece: bytes
    # None for a token that is only listed.
    value: float | None = None
    alternatives: list["Logprob"] = []
    # 1 is the likeliest.
    rank: int | None = None


class Heartbeat(Struct, frozen=True, tag=True):
    """The request is valid and still being worked on."""


class Started(Struct, frozen=True, tag=True):
    """The model is loaded and its engine has the request."""

    prompt_tokens: int
    # For each clip, the times of the frames that the model sees.
    clips: list[list[float]] = []


class PromptScored(Struct, frozen=True, tag=True):
    """Every token of the first prompt, if the request asked for their scores."""

    tokens: list[Logprob]


class Delta(Struct, frozen=True, tag=True):
    choice: int
    text: str
    logprobs: list[Logprob] = []


class ReasoningDelta(Struct, frozen=True, tag=True):
    choice: int
    text: str


class CallStarted(Struct, frozen=True, tag=True):
    choice: int
    name: str


class CallDelta(Struct, frozen=True, tag=True):
    """More of the latest call's arguments. They add up to a JSON object, unless it is cut off."""

    choice: int
    text: str


class Finished(Struct, frozen=True, tag=True):
    choice: int
    reason: FinishReason
    # The stop string that ended it, if one did.
    stop: str | None = None
    # Or the token: one of the request's, or an end token.
    token: int | None = None


class Done(Struct, frozen=True, tag=True):
    """Totals over all choices. A prompt counts once, and its cached tokens are part of it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_seconds: float
    completion_seconds: float
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


Output = Delta | ReasoningDelta | CallStarted | CallDelta
Event = Heartbeat | Started | PromptScored | Output | Finished | Done
