"""Keeps track of where each running sequence's KV cache is, and passes it to and from the prefixes.

Sequences are known by their ids, so that every rank of a sharded model can be told the same.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import CacheRow, GroupSource, KVCache, Snapshot, Span
from mlxserve.engine.kv_cache.damage import changes_caches
from mlxserve.engine.kv_cache.prefix import PrefixCache, SpanHolder


@dataclass(eq=False)
class Batch:
    """Sequences that share caches, and so a forward pass."""

    # The ids of each group's rows. Some may have left since.
    groups: list[list[int]]
    # The model's, and then its drafter's if it has one.
    caches: list[KVCache]

    def __post_init__(self) -> None:
        self.ids = list(itertools.chain.from_iterable(self.groups))

    @cached_property
    def model_cache(self) -> KVCache:
        return self.caches[0]

    @cached_property
    def drafter_cache(self) -> KVCache:
        return self.caches[1]

    def span(self, row: int) -> Span:
        """Views of a row's full-attention buffers."""
        span = []
        for cache in self.caches:
            buffers, row_in_group = cache.locate(row)
            span += buffers.row(row_in_group)
        return span

    def snapshot(self, row: int, back: int = 0) -> Snapshot:
        return [part for cache in self.caches for part in cache.snapshot(row, back)]


class _GroupPlan(NamedTuple):
    """A new group's sequences, in the order of its rows."""

    ids: list[int]
    # One of them, whose old group's buffers it takes over. None if it gets new buffers.
    host: int | None


class KVCacheManager:
    """The running sequences' batches, and the prefix cache."""

    def __init__(self, new_caches: Callable[[], list[KVCache]], prefixes: PrefixCache) -> None:
        self.prefixes = prefixes
        self.batches: dict[int, Batch] = {}
        self._new_caches = new_caches
        self._holders: dict[int, SpanHolder] = {}

    @changes_caches()
    def allocate(self, id: int, cached: list[int]) -> None:
        """Give a sequence a batch of its own, starting with these keys from the prefix cache."""
        batch = Batch([[id]], self._new_caches())
        self.batches[id] = batch
        self._holders[id] = SpanHolder(lambda: self._span_of(id))
        if cached:
            buffers, snapshot = self.prefixes.take(cached, self._holders[id])
            for cache in batch.caches:
                buffers, snapshot = cache.restore(len(cached), buffers, snapshot)
            # A buffer is written in place only once nothing else is still reading it.
            mx.eval([cache.arrays() for cache in batch.caches])
            mx.synchronize()

    def length(self, id: int) -> int:
        """How many tokens a sequence's cache holds."""
        cache, row = self._row_of(id, 0)
        return cache.lengths[row]

    @changes_caches()
    def publish(self, id: int, keys: list[int], snapshots: dict[int, Snapshot]) -> None:
        """Let other sequences start from what this one has computed. No span is copied."""
        if keys:
            self.prefixes.insert(keys, self._holders[id], snapshots)

    @changes_caches()
    def release(self, id: int, keys: list[int]) -> None:
        """End a sequence, and hand what it has computed of these keys to the prefix cache."""
        batch = self.batches[id]
        row = batch.ids.index(id)
        snapshots = {}
        if keys and self.prefixes.needs_snapshots:
            snapshots[len(keys)] = batch.snapshot(row)
        self.publish(id, keys, snapshots)
        groups = [cache.locate(row)[0] for cache in batch.caches]
        is_sole_row = all(group.layout.num_rows == 1 for group in groups)
        if is_sole_row:
            # No other row uses these buffers, so the prefix cache can have them without a copy.
            buffers = []
            for group in groups:
                buffers += group.arrays
                group.arrays = []
        else:
            buffers = batch.span(row)
        del self.batches[id]
        self.prefixes.adopt(self._holders.pop(id), buffers, is_sole_row)

    def discard(self, id: int) -> None:
        """End a sequence that has failed. It may have published, so every prefix goes too."""
        self.batches.pop(id, None)
        self._holders.pop(id, None)
        self.prefixes.clear()

    def is_arranged(self, groups: list[list[int]]) -> bool:
        """Whether these groups of sequences are a batch already."""
        batch = self.batches[groups[0][0]]
        same = list(map(set, groups)) == list(map(set, batch.groups))
        return same and all(self.batches[id] is batch for id in batch.ids)

    @changes_caches()
    def arrange(self, groups: list[list[int]]) -> Batch:
        """One batch of these groups of sequences. Rows are moved only where they have to be."""
        if self.is_arranged(groups):
            return self.batches[groups[0][0]]
        lone = {group[0] for group in groups if len(group) == 1}
        plans = [self._plan_group(group, lone) for group in groups]
        batch = Batch([plan.ids for plan in plans], self._new_caches())
        for index, cache in enumerate(batch.caches):
            sources = []
            for plan in plans:
                rows = [self._row_of(id, index) for id in plan.ids]
                host = None if plan.host is None else self._row_of(plan.host, index)
                sources.append(GroupSource(rows, host))
            cache.gather(sources)
        self.batches.update(dict.fromkeys(batch.ids, batch))
        return batch

    def _row_of(self, id: int, cache_index: int) -> CacheRow:
        batch = self.batches[id]
        return CacheRow(batch.caches[cache_index], batch.ids.index(id))

    def _span_of(self, id: int) -> Span:
        batch = self.batches[id]
        return batch.span(batch.ids.index(id))

    def _plan_group(self, members: list[int], lone: set[int]) -> _GroupPlan:
        """Order a new group's rows so that as few as possible move.

        It takes over the buffers of the largest old group that no other new group needs: each of
        that one's rows is among `members`, has left, or is about to be copied into buffers of its
        own, as those in `lone` are.
        """
        copied_out = lone if len(members) > 1 else set()
        old_groups: Counter[tuple[Batch, tuple[int, ...]]] = Counter()
        for id in members:
            batch = self.batches[id]
            old_groups.update((batch, tuple(group)) for group in batch.groups if id in group)
        for (batch, group), _ in old_groups.most_common():
            present = [id for id in group if self.batches.get(id) is batch and id not in copied_out]
            if set(present) <= set(members):
                # Rows that are present keep their places, and the other members fill the gaps.
                places = [id if id in present else None for id in group[: len(members)]]
                others = (id for id in members if id not in places)
                order = [next(others) if id is None else id for id in places]
                return _GroupPlan(order + list(others), host=present[0])
        return _GroupPlan(members, host=None)
