"""Says which drafter a model would be served with, cheaply enough for every listing."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxserve.hub.catalog.drafter_choice import find_drafters, published_state
from mlxserve.hub.checkpoint.drafter_memory import added_bytes, drafter_cache_shape
from mlxserve.hub.checkpoint.drafters import DrafterFiles, check_fit, trained_heads
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.footprint import CacheShape
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings

# Those that `find_drafters` reads. Settings as a whole cannot be a cache's key.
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

    def find(self, target: Path, stamp: int, settings: Settings) -> tuple[PairedDrafter, ...]:
        """A checkpoint's drafters, with the best first.

        Files are read again only if `stamp` or a drafter changes.
        """
        choice = {name: getattr(settings, name) for name in _CHOOSING_SETTINGS}
        try:
            if settings.draft_model:
                folder = choice["draft_model"] = self._locate(settings.draft_model)
                state: object = Path(folder).stat().st_mtime_ns
            else:
                if settings.cache_dir not in self._trained_heads:
                    self._trained_heads[settings.cache_dir] = trained_heads(settings)
                state = self._trained_heads[settings.cache_dir], published_state(target)
            return _pairs(target, tuple(choice.items()), (stamp, state))
        except Exception:
            # The worker finds the same fault, and warns of it.
            return ()


@functools.lru_cache(maxsize=4096)
def _pairs(
    target: Path, choice: tuple[tuple[str, Any], ...], state: object
) -> tuple[PairedDrafter, ...]:
    settings, config = Settings(**dict(choice)), read_json(target / "config.json")
    pairs = []
    for files in find_drafters(target, settings):
        # Its files may hold anything. The worker warns of a broken drafter, and does without.
        with contextlib.suppress(Exception):
            pairs.append(_pair(files, config, is_named=bool(settings.draft_model)))
    return tuple(pairs)


def _pair(files: DrafterFiles, target: dict[str, Any], is_named: bool) -> PairedDrafter:
    """Describe a drafter. Raises if a worker would pass over it."""
    paired = PairedDrafter(files.name, added_bytes(files, target), drafter_cache_shape(files))
    try:
        check_fit(files, target)
    except ServeError as error:
        if not is_named or error.fault is Fault.BROKEN_CHECKPOINT:
            raise
        return replace(paired, refusal=error.message)
    return paired
