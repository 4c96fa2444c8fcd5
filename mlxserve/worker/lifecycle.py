"""What the engine thread of a worker and of a follower rank both do: load, and wait for work."""

import contextlib
import gc
import queue
from collections.abc import Iterator
from typing import TypeVar

from mlxserve.worker.device import Device

T = TypeVar("T")

# How long the engine stays idle before it returns freed buffers, and lets the system sleep.
_IDLE_SECONDS = 1.0


def next_message(inbox: queue.SimpleQueue[T], device: Device) -> T:
    """Wait for a message. The device rests if none comes soon, and is awake once one has."""
    try:
        message = inbox.get(timeout=_IDLE_SECONDS)
    except queue.Empty:
        device.rest()
        message = inbox.get()
    device.wake()
    return message


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Pause the garbage collector, and exempt what the block leaves from later collections.

    Libraries and models are a million objects that live as long as the process. Scanning them
    would slow a load, and later stall every stream.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
