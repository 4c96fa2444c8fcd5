"""Rank 0's model runner and caches, which pass each call on to the followers."""

from dataclasses import replace
from typing import cast

import mlx.core as mx

from mlxserve.engine.distributed import messages
from mlxserve.engine.distributed.group import ProcessGroup
from mlxserve.engine.kv_cache.manager import Batch, KVCacheManager
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.engine.model_io import Media, ModelOutput, PrefillInput
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.traits import Traits
from mlxserve.models.placement import Placement


class RankRunner(ModelRunner):
    """The model runner of any one rank."""

    def decode(self, batch: Batch, tokens: mx.array, media: Media | None = None) -> ModelOutput:
        """Launch the pass at once, so that all ranks run their collectives in the same order."""
        output = super().decode(batch, tokens, media)
        mx.async_eval(output.logits, self.unread_state(batch))
        return output


class LeaderRunner(RankRunner):
    """Rank 0's model runner."""

    def __init__(self, group: ProcessGroup, kv_bits: int | None) -> None:
        super().__init__(group.load(), kv_bits)
        self._group = group
        self.traits = _combined([self.traits, *group.follower_traits()], group.mode == "pipeline")
        self.caches = _LeaderCaches(self, group)
        group.broadcast(messages.Begin(self.traits))

    def prefill(self, id: int, chunk: PrefillInput, media: list[Placement]) -> mx.array | None:
        self._group.broadcast(messages.Prefill(id, chunk))
        return super().prefill(id, chunk, media)

    def decode(self, batch: Batch, tokens: mx.array, media: Media | None = None) -> ModelOutput:
        self._group.broadcast(messages.Decode(batch.ids[0], cast(list[list[int]], tokens.tolist())))
        return super().decode(batch, tokens, media)

    def accept(self, batch: Batch, kept: list[int]) -> None:
        self._group.broadcast(messages.Accept(batch.ids[0], kept))
        super().accept(batch, kept)

    def recover(self, error: Exception) -> None:
        """End the group: there is no telling which collectives the others have run."""
        self._group.fail(error)


class _LeaderCaches(KVCacheManager):
    def __init__(self, runner: ModelRunner, group: ProcessGroup) -> None:
        super().__init__(runner.new_caches, _LeaderPrefixes(runner.traits.needs_snapshots, group))
        self._group = group

    def allocate(self, id: int, cached: list[int]) -> None:
        self._group.broadcast(messages.Allocate(id, cached))
        super().allocate(id, cached)

    def release(self, id: int, keys: list[int]) -> None:
        self._group.broadcast(messages.Release(id, keys))
        super().release(id, keys)

    def discard(self, id: int) -> None:
        self._group.broadcast(messages.Discard(id))
        super().discard(id)

    def arrange(self, groups: list[list[int]]) -> Batch:
        if not self.is_arranged(groups):
            self._group.broadcast(messages.Arrange(groups))
        return super().arrange(groups)


class _LeaderPrefixes(PrefixCache):
    """Every rank's tree has the same shape and the same order of use, whatever its bytes."""

    def __init__(self, needs_snapshots: bool, group: ProcessGroup) -> None:
        super().__init__(needs_snapshots)
        self._group = group

    def touch(self, keys: list[int]) -> None:
        self._group.broadcast(messages.Touch(keys))
        super().touch(keys)

    def evict(self, count: int) -> None:
        self._group.broadcast(messages.Evict(count))
        super().evict(count)


def _combined(ranks: list[Traits], pipelined: bool) -> Traits:
    """The traits that all ranks go by: a fast path is used only if every one of them can."""
    names = "unbatched_because", "ungrouped_because", "unreplayed_because"
    unbatched, ungrouped, unreplayed = (
        next(filter(None, (getattr(rank, name) for rank in ranks)), None) for name in names
    )
    widths = [w for w in ranks[0].draft_widths if all(w in rank.draft_widths for rank in ranks)]
    return replace(
        ranks[0],
        unbatched_because=unbatched,
        ungrouped_because=ungrouped,
        unreplayed_because=unreplayed,
        pads_replay=all(rank.pads_replay for rank in ranks),
        is_recurrent=any(rank.is_recurrent for rank in ranks),
        needs_snapshots=any(rank.needs_snapshots for rank in ranks),
        snapshots_in_pass=all(rank.snapshots_in_pass for rank in ranks),
        token_bytes=max(rank.token_bytes for rank in ranks),
        state_bytes=max(rank.state_bytes for rank in ranks),
        score_bytes=max(rank.score_bytes for rank in ranks),
        # Without a replay, a rollback is a pass, which a stage with no recurrent layer would skip.
        draft_widths=() if pipelined and unreplayed else tuple(widths),
        logits_read_cache=all(rank.logits_read_cache for rank in ranks),
    )
