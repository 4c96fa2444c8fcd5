"""Asks a turn model whether a speaker who has paused is finished."""

from msgspec import Struct

# A turn model hears no more than this of a turn's end.
CONTEXT_SECONDS = 8


class TurnRequest(Struct, frozen=True, tag=True):
    """The end of a turn so far, in the samples that a speech model takes."""

    pcm: bytes


class TurnVerdict(Struct, frozen=True, tag=True):
    """Answers TurnRequest."""

    is_finished: bool
    probability: float
