"""Rank 0's caches, which pass on all that is done to them."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import mlx.core as mx

from mlxserve.worker.generate.distributed import orders
from mlxserve.worker.generate.distributed.group import Group
from mlxserve.worker.generate.kv_cache.cache import Cache, Media, Rows, Snapshot, Span
from mlxserve.worker.generate.kv_cache.prefix import PrefixCache
from mlxserve.worker.generate.probe import Traits
from mlxserve.worker.generate.runner import ModelRunner


def launch(cache: Cache, tokens: mx.array) -> mx.array:
    """At once and not lazily, so that all ranks run the same collectives in the same order."""
    logits = cache.forward(tokens)
    mx.async_eval(logits, cache.arrays())
    return logits


class GroupDecoder(ModelRunner):
    def __init__(self, group: Group, kv_bits: int | None, speculation: bool) -> None:
        super().__init__(group.load(), kv_bits, speculation)
        self._group = group
        self._numbers = itertools.count()
        self.traits = _combined([self.traits, *group.others_traits()], group.mode == "pipeline")
        self.speculates = speculation and self.traits.takes_drafts
        group.tell(orders.Begin(self.traits))

    def new_cache(self) -> Cache:
        return _MirroredCache(super().new_cache(), next(self._numbers), self._group)

    def new_prefixes(self, capacity: int) -> PrefixCache:
        return _MirroredPrefixes(capacity, self.traits.needs_snapshots, self._group)

    def recover(self, error: Exception) -> None:
        """There is no telling which collectives the others have run."""
        self._group.fail(error)


def _combined(ranks: list[Traits], pipelined: bool) -> Traits:
    snapshots = any(each.needs_snapshots for each in ranks)
    return replace(
        ranks[0],
        unbatched_because=next(filter(None, (each.unbatched_because for each in ranks)), None),
        needs_snapshots=snapshots,
        token_bytes=max(each.token_bytes for each in ranks),
        state_bytes=max(each.state_bytes for each in ranks),
        # Taking drafts back runs recurrent layers again, which a stage with none would not do.
        takes_drafts=all(each.takes_drafts for each in ranks) and not (pipelined and snapshots),
    )


class _MirroredCache(Cache):
    def __init__(self, own: Any, number: int, group: Group) -> None:
        self._own, self.number, self._tell = own, number, group.tell
        self._tell(orders.New(number))
        weakref.finalize(self, group.tell_soon, orders.Drop(number))

    def forward(self, tokens: mx.array, media: Media | None = None) -> mx.array:
        self._tell(orders.Forward(self.number, _listed(tokens)))
        return launch(self._own, tokens)

    def fill(self, tokens: mx.array, media: Media | None = None) -> None:
        self._tell(orders.Fill(self.number, _listed(tokens)))
        self._own.fill(tokens)

    def reserve(self, count: int) -> None:
        self._tell(orders.Reserve(self.number, count))
        self._own.reserve(count)

    def mark(self, count: int) -> None:
        self._tell(orders.Mark(self.number, count))
        self._own.mark(count)

    def rewind(self, kept: list[int], tokens: mx.array, media: Media | None = None) -> None:
        self._tell(orders.Rewind(self.number, kept, _listed(tokens)))
        self._own.rewind(kept, tokens)

    def gather(self, seats: Sequence[tuple[Self, int]]) -> None:
        self._tell(orders.Gather(self.number, [(each.number, row) for each, row in seats]))
        self._own.gather([(each._own, row) for each, row in seats])

    def arrays(self) -> list[mx.array]:
        return cast(Cache, self._own).arrays()

    def span(self, row: int, start: int, end: int) -> Span:
        return cast(Cache, self._own).span(row, start, end)

    def snapshot(self, row: int) -> Snapshot:
        return cast(Cache, self._own).snapshot(row)

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        """The others restore from their own trees."""
        self._own.restore(length, spans, snapshot)


class _MirroredPrefixes(PrefixCache):
    """Every rank's tree has the same shape and the same order of use, whatever its bytes."""

    def __init__(self, capacity: int, needs_snapshots: bool, group: Group) -> None:
        super().__init__(capacity, needs_snapshots)
        self._tell = group.tell

    def restore(self, tokens: list[int], cache: Cache) -> tuple[int, int]:
        self._tell(orders.Restore(cast(_MirroredCache, cache).number, tokens))
        return super().restore(tokens, cache)

    def keep(self, tokens: list[int], cache: Rows, row: int, snapshot: Snapshot | None) -> None:
        self._tell(
            orders.Keep(cast(_MirroredCache, cache).number, tokens, row, snapshot is not None)
        )
        super().keep(tokens, cache, row, snapshot)

    def evict(self) -> None:
        self._tell(orders.Evict())
        super().evict()


def _listed(tokens: mx.array) -> orders.Tokens:
    return cast(orders.Tokens, tokens.tolist())
