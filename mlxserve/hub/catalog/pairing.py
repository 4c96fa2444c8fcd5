"""Pairs a model with its drafter. The listings and the worker both decide that here."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.hub.catalog.drafter_choice import find_drafters, published_state
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.drafter_memory import added_bytes, drafter_cache_shape
from mlxserve.hub.checkpoint.drafters import DRAFT_MODEL, DrafterFiles, trained_heads, why_unfit
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.footprint import CacheShape
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.memory import MemoryEstimate
from mlxserve.protocol.errors import describe
from mlxserve.settings.declared import Settings

# The settings that `candidate_drafters` reads. Settings as a whole cannot be a cache's key.
_PAIRING_SETTINGS = ("speculation", "draft_model", "hostfile", "cache_dir", "trust_remote_code")

# Is told why a drafter was passed over.
Warn = Callable[[str], None]


@dataclass(frozen=True)
class PairedDrafter:
    """A drafter, and what it adds to one model's memory."""

    files: DrafterFiles
    # The memory that its weights add to the estimate for its target's files.
    added_bytes: int
    cache_shape: CacheShape = field(default_factory=CacheShape)
    # Why the pair cannot run, if --draft-model names a drafter that does not suit the model.
    refusal: str | None = None

    @property
    def name(self) -> str:
        return self.files.name

    def added_to(self, memory: MemoryEstimate) -> MemoryEstimate:
        """The estimate for it and its target together."""
        return memory.plus(self.added_bytes, self.cache_shape)


def _stay_silent(cause: str) -> None:
    """A listing warns of nothing. The worker finds the same faults, and logs them."""


def choose_drafter(
    candidates: Iterable[PairedDrafter],
    memory: MemoryEstimate,
    settings: Settings,
    warn: Warn = _stay_silent,
) -> PairedDrafter | None:
    """The drafter that was named, or else the first that fits beside a model of this size."""
    for drafter in candidates:
        if settings.draft_model or drafter.added_to(memory).load_bytes <= settings.memory_bytes:
            return drafter
        warn(f"it and the {drafter.name} do not fit in --memory-limit")
    return None


def candidate_drafters(
    target: Checkpoint, settings: Settings, float32: bool, warn: Warn = _stay_silent
) -> Iterator[PairedDrafter]:
    """A model's drafters, with the best first. A broken one is left out, and fails nothing."""
    # A drafter's files may hold anything, so any error is caught.
    try:
        found = find_drafters(target.folder, settings)
    except Exception as error:
        warn(describe(error))
        return
    for files in found:
        try:
            refusal = _refusal(files, target, settings)
            size = added_bytes(files, target.config, float32)
            drafter = PairedDrafter(files, size, drafter_cache_shape(files), refusal)
        except Exception as error:
            warn(describe(error))
            continue
        if refusal and not settings.draft_model:
            warn(refusal)
            continue
        yield drafter


def _refusal(files: DrafterFiles, target: Checkpoint, settings: Settings) -> str | None:
    """Why a drafter cannot run with this target, if it cannot. Raises if its files are broken."""
    if files.kind != DRAFT_MODEL:
        problem = why_unfit(files.kind, read_json(files.folder / "config.json"), target.config)
        return f"--draft-model {files.folder_name} {problem}" if problem else None
    model = inspect_checkpoint(files.folder)
    untrusted = model.why_untrusted(settings.trust_remote_code)
    if untrusted:
        return untrusted
    model.require_readable(settings.trust_remote_code)
    if not model.is_in_mlx_lm:
        return f"--draft-model {files.folder_name} is no text model that mlx-lm has"
    return None


class DrafterFinder:
    """A cache of `candidate_drafters`, for one listing. What all models share is read once.

    `locate` turns --draft-model into a folder, if it may still be a name.
    """

    def __init__(self, locate: Callable[[str], str] = str) -> None:
        self._locate = functools.cache(locate)
        self._trained_heads: dict[str, frozenset[str]] = {}

    def find(self, target: Checkpoint, settings: Settings, float32: bool) -> list[PairedDrafter]:
        """A checkpoint's drafters. Files are read again only if it or a drafter has changed."""
        values = {name: getattr(settings, name) for name in _PAIRING_SETTINGS}
        drafters_state: object
        try:
            if settings.draft_model:
                folder = values["draft_model"] = self._locate(settings.draft_model)
                drafters_state = Path(folder).stat().st_mtime_ns
            else:
                drafters_state = self._heads_in(settings), published_state(target.folder)
        except Exception:
            # The worker finds the same fault, and warns of it.
            return []
        return _cached_candidates(target, tuple(values.items()), float32, drafters_state)

    def _heads_in(self, settings: Settings) -> frozenset[str]:
        if settings.cache_dir not in self._trained_heads:
            self._trained_heads[settings.cache_dir] = trained_heads(settings)
        return self._trained_heads[settings.cache_dir]


@functools.lru_cache(maxsize=4096)
def _cached_candidates(
    target: Checkpoint, values: tuple[tuple[str, Any], ...], float32: bool, drafters_state: object
) -> list[PairedDrafter]:
    """`drafters_state` is only part of the cache's key."""
    return list(candidate_drafters(target, Settings(**dict(values)), float32))
