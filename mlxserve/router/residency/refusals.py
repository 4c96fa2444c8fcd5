"""The 503s for requests that have waited for all of --queue-timeout. Each names its cause."""

from collections.abc import Sequence

from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.residency.resident import Resident, State
from mlxserve.settings.declared import Settings


def no_room(waiter: Resident, holders: Sequence[Resident], settings: Settings) -> ServeError:
    """The error for a model whose weights could not begin to load."""
    name = waiter.entry.id
    others = [holder for holder in holders if holder is not waiter]
    if any(holder.precedes(waiter.entry) for holder in others):
        message = f"{name} is finishing its requests in order to unload: try again"
        return ServeError(message, Fault.UNAVAILABLE)
    problem = f"no room to load {name}"
    shrinking = [holder for holder in others if not holder.within_allowance]
    if waiter.state is State.LOADING and shrinking:
        return _timed_out(problem, f"the caches of {_names(shrinking)} are not yet freed", settings)
    slots_taken = sum(holder.takes_slot for holder in others)
    if waiter.takes_slot and settings.models_max and slots_taken >= settings.models_max:
        return _timed_out(problem, _held_by(others), settings, "--models-max")
    return _timed_out(problem, _held_by(others), settings)


def no_cache_memory(
    waiter: Resident, holders: Sequence[Resident], settings: Settings
) -> ServeError:
    """The error for a request to a loaded model, for which other models left no memory."""
    others = [holder for holder in holders if holder is not waiter]
    return _timed_out(f"no memory for a request to {waiter.entry.id}", _held_by(others), settings)


def _timed_out(
    problem: str, cause: str, settings: Settings, flag: str = "--memory-limit"
) -> ServeError:
    return ServeError(
        f"{problem} within {settings.queue_timeout:g} s: {cause}. "
        f"Try again, or raise {flag} or --queue-timeout",
        Fault.UNAVAILABLE,
    )


def _held_by(holders: Sequence[Resident]) -> str:
    busy = [holder for holder in holders if not holder.idle]
    return f"it is held by {_names(busy)}, busy or pinned"


def _names(holders: Sequence[Resident]) -> str:
    return ", ".join(holder.entry.id for holder in holders)
