"""Says which drafter a model would be served with, cheaply enough for every listing."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.drafters import check_fit, find_drafter, trained_heads
from mlxserve.hub.files import read_json

# Those that `find_drafter` reads. Settings as a whole cannot be a cache's key.
_CHOOSING_SETTINGS = ("speculation", "draft_model", "hostfile", "cache_dir")


@dataclass(frozen=True)
class PairedDrafter:
    """A model's drafter, as listings describe it."""

    name: str
    # The size of its weights, unless they are in its target's own files.
    added_bytes: int
    # Why a worker would refuse the pair, if --draft-model names one that does not fit.
    refusal: str | None = None


def paired_drafter(target: Path, stamp: int, settings: Settings) -> PairedDrafter | None:
    """The drafter for a checkpoint. Files are read again only if `stamp` or the drafter changes."""
    try:
        named = settings.draft_model
        state = Path(named).stat().st_mtime_ns if named else trained_heads(settings)
        choice = tuple((name, getattr(settings, name)) for name in _CHOOSING_SETTINGS)
        return _pair(target, choice, (stamp, state))
    except (OSError, ServeError):
        # The worker warns of a broken drafter, and runs without it.
        return None


@functools.lru_cache(maxsize=4096)
def _pair(target: Path, choice: tuple[tuple[str, Any], ...], state: object) -> PairedDrafter | None:
    settings = Settings(**dict(choice))
    if (files := find_drafter(target, settings)) is None:
        return None
    try:
        check_fit(files, read_json(target / "config.json"))
    except ServeError as error:
        if not settings.draft_model or error.fault is Fault.BROKEN_CHECKPOINT:
            return None
        return PairedDrafter(files.name, files.added_bytes, error.message)
    return PairedDrafter(files.name, files.added_bytes)
