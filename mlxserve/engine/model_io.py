"""What goes into the model runner, and what comes out."""

from dataclasses import dataclass

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import Arrays
from mlxserve.models.placement import Placement
from mlxserve.models.recurrence import Recording

# Each row's pictures, clips and sounds.
Media = list[list[Placement]]


@dataclass
class PrefillInput:
    """A chunk of one sequence's prompt."""

    tokens: list[int]
    # The prefix cache's keys, up to the chunk's end. Empty if there is no prefix cache.
    keys: list[int]
    # The positions in it, or at its end, at which to take a snapshot. In ascending order.
    snapshots: list[int]
    # The tokens to make room for, so that a prompt's chunks do not each move what came before.
    room: int
    wants_logits: bool = False
    # The token after the chunk, for a drafter.
    following: int = 0


@dataclass
class ModelOutput:
    """A forward pass that has not been evaluated."""

    # [rows, tokens, vocabulary]
    logits: mx.array
    # [rows, tokens, width], by the index of a decoder layer. -1 is the final norm.
    hidden_states: dict[int, mx.array]
    # For taking part of it back: its inputs, and the recurrent state before it.
    tokens: mx.array
    media: Media | None
    initial_state: Arrays
    recording: Recording | None
