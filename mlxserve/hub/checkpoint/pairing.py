"""Says which drafter a model would be served with, cheaply enough for every listing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.drafter_memory import added_bytes, drafter_cache_shape
from mlxserve.hub.checkpoint.drafters import check_fit, find_drafter, trained_heads
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.footprint import CacheShape
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings

# Those that `find_drafter` reads. Settings as a whole cannot be a cache's key.
_CHOOSING_SETTINGS = ("speculation", "draft_model", "hostfile", "cache_dir")


@dataclass(frozen=True)
class PairedDrafter:
    """A model's drafter, as listings describe it."""

    name: str
    # The memory that its weights add to the size of its target's files.
    added_bytes: int
    cache_shape: CacheShape = field(default_factory=CacheShape)
    # Why a worker would refuse the pair, if --draft-model names one that does not fit.
    refusal: str | None = None


class DrafterFinder:
    """Finds the drafters for one listing. What all models share is read from the disk once.

    `locate` turns --draft-model into a folder, if it may still be a name.
    """

    def __init__(self, locate: Callable[[str], str] = str) -> None:
        self._locate = functools.cache(locate)
        self._trained_heads: dict[str, frozenset[str]] = {}

    def find(self, target: Path, stamp: int, settings: Settings) -> PairedDrafter | None:
        """A checkpoint's drafter. Files are read again only if `stamp` or the drafter changes."""
        choice = {name: getattr(settings, name) for name in _CHOOSING_SETTINGS}
        try:
            if settings.draft_model:
                folder = choice["draft_model"] = self._locate(settings.draft_model)
                state: object = Path(folder).stat().st_mtime_ns
            else:
                if settings.cache_dir not in self._trained_heads:
                    self._trained_heads[settings.cache_dir] = trained_heads(settings)
                state = self._trained_heads[settings.cache_dir]
            return _pair(target, tuple(choice.items()), (stamp, state))
        except Exception:
            # Its files may hold anything. The worker warns of a broken drafter, and does without.
            return None


@functools.lru_cache(maxsize=4096)
def _pair(target: Path, choice: tuple[tuple[str, Any], ...], state: object) -> PairedDrafter | None:
    settings = Settings(**dict(choice))
    if (files := find_drafter(target, settings)) is None:
        return None
    config = read_json(target / "config.json")
    paired = PairedDrafter(files.name, added_bytes(files, config), drafter_cache_shape(files))
    try:
        check_fit(files, config)
    except ServeError as error:
        if not settings.draft_model or error.fault is Fault.BROKEN_CHECKPOINT:
            return None
        return replace(paired, refusal=error.message)
    return paired
