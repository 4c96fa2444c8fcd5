"""The neutral stream that answers a request.

In order: Started, then each choice's Deltas and its Finished, then Done. A Heartbeat may come at
any point before Done. Failure is never an event: the stream raises ServeError.
"""

from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class Logprob(Struct, frozen=True):
    token: int
    piece: bytes
    value: float
    alternatives: list["Logprob"] = []


class Heartbeat(Struct, frozen=True, tag=True):
    """The request is valid and still being worked on."""


class Started(Struct, frozen=True, tag=True):
    """The model is loaded and its engine has the request."""

    # For each clip, the times of the frames that the model sees.
    clips: list[list[float]] = []


class Delta(Struct, frozen=True, tag=True):
    choice: int
    text: str
    logprobs: list[Logprob] = []


class Finished(Struct, frozen=True, tag=True):
    choice: int
    reason: FinishReason


class Done(Struct, frozen=True, tag=True):
    """Totals over all choices. A prompt counts once, and its cached tokens are part of it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_seconds: float
    completion_seconds: float


Event = Heartbeat | Started | Delta | Finished | Done


@dataclass
class Choice:
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason | None = None


async def collect(events: AsyncIterable[Event]) -> tuple[list[Choice], Done]:
    """A whole reply is only its stream, gathered."""
    choices: dict[int, Choice] = {}
    async for event in events:
        match event:
            case Delta():
                choice = choices.setdefault(event.choice, Choice())
                choice.pieces.append(event.text)
                choice.logprobs += event.logprobs
            case Finished():
                choices.setdefault(event.choice, Choice()).reason = event.reason
            case Done():
                done = event
    return [choices[index] for index in sorted(choices)], done
