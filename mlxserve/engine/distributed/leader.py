"""Rank 0's model runner and caches, which pass each call on to the followers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx

from mlxserve.engine.distributed import messages
from mlxserve.engine.distributed.group import ProcessGroup
from mlxserve.engine.kv_cache.manager import Batch, KVCacheManager
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.engine.model_io import ModelOutput, PassInput
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.traits import Traits
from mlxserve.models.interface import Model
from mlxserve.models.lora.handle import Lora
from mlxserve.models.placement import Placement
from mlxserve.protocol.tuning import Choices


class RankRunner(ModelRunner):
    """The model runner of any one rank."""

    def __init__(self, model: Model, kv_bits: int | None, choices: Choices | None = None) -> None:
        super().__init__(model, kv_bits, choices)
        self.launches_early = False

    def launch_logits(self, inputs: PassInput, output: ModelOutput) -> None:
        """Start the same graph on every rank, so that all run their collectives in one order."""
        mx.async_eval(output.logits, self._state_to_evaluate(inputs, output))

    def launch(self, inputs: PassInput, output: ModelOutput, results: Any = ()) -> list[mx.array]:
        self.launch_logits(inputs, output)
        return super().launch(inputs, output, results)


class LeaderRunner(RankRunner):
    """Rank 0's model runner."""

    def __init__(
        self, group: ProcessGroup, kv_bits: int | None, choices: Choices | None = None
    ) -> None:
        super().__init__(group.load(), kv_bits, choices)
        self._group = group
        self.traits = _combined([self.traits, *group.follower_traits()], group.mode == "pipeline")
        self.caches = _LeaderCaches(self, group)
        group.broadcast(messages.Begin(self.traits))

    def execute(
        self,
        inputs: PassInput,
        tokens: mx.array,
        media: Mapping[int, list[Placement]],
        device_is_idle: bool = False,
        adapters: Mapping[int, Lora] | None = None,
    ) -> ModelOutput:
        assert not adapters
        self._group.broadcast(messages.Execute(inputs, cast(list[int], tokens.tolist())))
        return super().execute(inputs, tokens, media, device_is_idle)

    def accept(self, id: int, kept: list[int]) -> None:
        self._group.broadcast(messages.Accept(id, kept))
        super().accept(id, kept)

    def publish(self, id: int, end: int, keys: list[int]) -> None:
        self._group.broadcast(messages.Publish(id, end, keys))
        super().publish(id, end, keys)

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
    unreplayed_because = _any_reason(rank.unreplayed_because for rank in ranks)
    widths = [w for w in ranks[0].draft_widths if all(w in rank.draft_widths for rank in ranks)]
    return replace(
        ranks[0],
        unbatched_because=_any_reason(rank.unbatched_because for rank in ranks),
        ungrouped_because=_any_reason(rank.ungrouped_because for rank in ranks),
        unreplayed_because=unreplayed_because,
        unpacked_because=_any_reason(rank.unpacked_because for rank in ranks),
        pads_replay=all(rank.pads_replay for rank in ranks if rank.is_recurrent),
        is_recurrent=any(rank.is_recurrent for rank in ranks),
        needs_snapshots=any(rank.needs_snapshots for rank in ranks),
        snapshots_in_pass=all(rank.snapshots_in_pass for rank in ranks),
        token_bytes=max(rank.token_bytes for rank in ranks),
        window=max(rank.window for rank in ranks),
        window_token_bytes=max(rank.window_token_bytes for rank in ranks),
        recurrent_bytes=max(rank.recurrent_bytes for rank in ranks),
        score_bytes=max(rank.score_bytes for rank in ranks),
        # Without a replay, a rollback is a pass, which a stage with no recurrent layer would skip.
        draft_widths=() if pipelined and unreplayed_because else tuple(widths),
        logits_read_cache=all(rank.logits_read_cache for rank in ranks),
    )


def _any_reason(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
