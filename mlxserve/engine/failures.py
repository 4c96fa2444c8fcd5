"""Tells an error that may have damaged the cached prefixes from one that cannot have."""

import traceback

from mlxserve.engine import kv_cache
from mlxserve.system.exhaustion import exhausted


def spoils_caches(error: Exception) -> bool:
    """Whether no cached prefix can be trusted after this error in a step.

    A device's error can surface long after the work that it spoiled. One in the caches' own code
    may have cut a change short. Any other only stopped a pass, and a pass only appends.
    """
    # MLX starts its messages with a tag, as in "[METAL]", and raises ValueError for bad arguments.
    from_device = isinstance(error, RuntimeError) and str(error).startswith("[")
    packages = (
        frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    in_caches = any(str(package).startswith(kv_cache.__name__) for package in packages)
    return from_device or in_caches or exhausted(error) is not None
