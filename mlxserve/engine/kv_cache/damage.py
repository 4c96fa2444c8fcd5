"""Tells an error that may have damaged the cached prefixes from one that cannot have."""

import contextlib
from collections.abc import Iterator

from mlxserve.system.exhaustion import exhausted

_NOTE = "It cut short a change of the KV caches."


@contextlib.contextmanager
def changes_caches() -> Iterator[None]:
    """Marks code that moves cached tokens, and so leaves them in no known state if it raises."""
    try:
        yield
    except Exception as error:
        error.add_note(_NOTE)
        raise


def spoils_caches(error: Exception) -> bool:
    """Whether no cached prefix can be trusted after this error in a step.

    A device's error can surface long after the work that it spoiled. Any other that is not marked
    only stopped a pass, and a pass only appends.
    """
    # MLX starts its messages with a tag, as in "[METAL]", and raises ValueError for bad arguments.
    is_from_device = isinstance(error, RuntimeError) and str(error).startswith("[")
    is_marked = _NOTE in getattr(error, "__notes__", ())
    return is_from_device or is_marked or exhausted(error) is not None
