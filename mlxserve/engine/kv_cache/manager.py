"""Keeps track of where each running sequence's KV cache is, and passes it to and from the prefixes.

Sequences are known by their ids, so that every rank of a sharded model can be told the same.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import GroupSource, KVCache, Snapshot, Span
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

    def span(self, row: int) -> Span:
        """Views of a row's full-attention buffers."""
        located = (cache.locate(row) for cache in self.caches)
        return [array for buffers, own in located for array in buffers.row(own)]

    def snapshot(self, row: int, back: int = 0) -> Snapshot:
        return [part for cache in self.caches for part in cache.snapshot(row, back)]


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
        self.batches[id] = batch = Batch([[id]], self._new_caches())
        self._holders[id] = SpanHolder(
            lambda: self.batches[id].span(self.batches[id].ids.index(id))
        )
        if cached:
            buffers, snapshot = self.prefixes.take(cached, self._holders[id])
            for cache in batch.caches:
                buffers, snapshot = cache.restore(len(cached), buffers, snapshot)
            # A buffer is written in place only once nothing else is still reading it.
            mx.eval([cache.arrays() for cache in batch.caches])
            mx.synchronize()

    def length(self, id: int) -> int:
        """How many tokens a sequence's cache holds."""
        cache, row = self._place(id, 0)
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
        wants_snapshot = keys and self.prefixes.needs_snapshots
        self.publish(id, keys, {len(keys): batch.snapshot(row)} if wants_snapshot else {})
        groups = [cache.locate(row)[0] for cache in batch.caches]
        own = all(group.layout.rows == 1 for group in groups)
        buffers = [array for group in groups for array in group.arrays] if own else batch.span(row)
        for group in groups if own else ():
            group.arrays = []
        del self.batches[id]
        self.prefixes.adopt(self._holders.pop(id), buffers, own)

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
        seated = [self._seated(group, lone if len(group) > 1 else set()) for group in groups]
        batch = Batch([order for order, _ in seated], self._new_caches())
        for index, cache in enumerate(batch.caches):
            places = {id: self._place(id, index) for id in batch.ids}
            sources = [
                GroupSource([places[id] for id in order], None if host is None else places[host])
                for order, host in seated
            ]
            cache.gather(sources)
        self.batches.update(dict.fromkeys(batch.ids, batch))
        return batch

    def _place(self, id: int, index: int) -> tuple[KVCache, int]:
        batch = self.batches[id]
        return batch.caches[index], batch.ids.index(id)

    def _seated(self, members: list[int], lone: set[int]) -> tuple[list[int], int | None]:
        """A new group's rows in order, and one of them whose old group's buffers it takes over.

        That is the largest old group whose rows are all among these, gone, or about to be copied
        into `lone` buffers. Its rows stay put.
        """
        old = Counter(
            (self.batches[id], tuple(group))
            for id in members
            for group in self.batches[id].groups
            if id in group
        )
        for (batch, group), _ in old.most_common():
            present = [id for id in group if self.batches.get(id) is batch and id not in lone]
            if set(present) <= set(members):
                staying = [id if id in present else None for id in group[: len(members)]]
                others = (id for id in members if id not in staying)
                order = [next(others) if id is None else id for id in staying]
                return order + list(others), present[0]
        return members, None
