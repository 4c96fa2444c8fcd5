"""Decides what a speech model does next: one stream's own work, or a step of the batch.

The encoder takes one window at a time, which already fills the device. The decoder gives a window
one token for each pass, so the windows of all streams share those passes.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mlxserve.worker.tasks.transcribe.commits import CommitQueue


class Advance(NamedTuple):
    """Step one stream's queue."""

    channel: int


class LookAhead(NamedTuple):
    """Begin one more window of a recording, whose earlier ones are waiting in the batch."""

    channel: int


class Decode(NamedTuple):
    """Decode one more token of all these streams' rows."""

    channels: list[int]


def schedule(queues: Mapping[int, CommitQueue], max_windows: int) -> Advance | LookAhead | Decode:
    """The next step for the streams that have work, which come in the order of their turns.

    Live commits go first, and the other windows wait as they are. So each of the two kinds may
    hold `max_windows`.
    """
    urgent = {channel: queue for channel, queue in queues.items() if queue.urgent}
    queues = urgent or queues
    has_room = sum(queue.num_windows for queue in queues.values()) < max_windows
    for channel, queue in queues.items():
        if queue.can_step() and (has_room or not queue.is_about_to_begin):
            return Advance(channel)
    decoding = [channel for channel, queue in queues.items() if queue.rows]
    # A stream that has nothing more to add would wait for every further window's encoder.
    if has_room and all(queues[channel].can_look_ahead() for channel in decoding):
        return LookAhead(min(decoding, key=lambda channel: queues[channel].num_windows))
    return Decode(decoding)
