"""What the proposers that run a network share: following the target, and drawing draft tokens.

Invariants:
- A drafter's KV cache, if it has one, is the second of each batch. It has a slot for each of the
  target's tokens, so the prefix cache and the disk store both as one.
- It may lag. The target's passes wait in a backlog, and it takes many in one, so it costs almost
  nothing while it is not drafting. It catches up before any row is moved or released.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import sliced
from mlxserve.engine.kv_cache.cache import KVCache, Span
from mlxserve.engine.kv_cache.feed import Feed
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.model_io import ModelOutput
from mlxserve.engine.sampling.sampler import Draw, sample
from mlxserve.engine.sampling.step import draw_for
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.acceptance import RatesByConfidence, RatesByDepth
from mlxserve.engine.spec_decode.backlog import Backlog, Run
from mlxserve.engine.spec_decode.proposer import Outcome
from mlxserve.engine.traits import Traits
from mlxserve.models.arrays import bytes_in
from mlxserve.protocol.request import Sampling

_MAX_BACKLOG = 64


class DraftLogits(NamedTuple):
    """A drafter's logits for one token, [rows, candidates]."""

    values: mx.array
    # The candidates' token ids, for all rows or for each. None if they are the first so many.
    ids: mx.array | None = None


# Draws the draft token that is this many places ahead. Gives [rows, 1].
Choose = Callable[[DraftLogits, int], mx.array]


class Drafter(ABC):
    """A `Proposer` that runs a network. A kind implements `extend` and `draft`."""

    # The target's layers whose outputs it reads. -1 is the final norm.
    hidden_layers: tuple[int, ...] = ()
    max_drafts: int | None = None

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        # Each running sequence's batch. The runner puts its own here.
        self.batches: dict[int, Batch] = {}
        # Zeros in the shapes of one token's keys and values, from `try_on`.
        self.empty_slot: Span = []
        # Over all sequences, for reports.
        self.drafted = self.accepted = 0
        self._backlogs: dict[Batch, Backlog] = {}
        # By sequence: its batch's hidden states at their last tokens, and its row among those.
        self._latest: dict[int, tuple[mx.array, int]] = {}
        self._by_depth = RatesByDepth()
        self._by_confidence = RatesByConfidence()

    @abstractmethod
    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        """An empty row's cache, in a list that is empty if it has none."""

    @abstractmethod
    def extend(self, batch: Batch, run: Run) -> None:
        """Append to its cache what the target has kept."""

    @abstractmethod
    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        """Lazy draft tokens to follow `tokens` [rows, 1]. Its cache keeps its length.

        `hidden` is [rows, 1, width], at the token before those, or None if it reads no layer.
        """

    def traits(self, target: Traits) -> Traits:
        """The target's traits, with its own cache counted in."""
        return replace(target, token_bytes=target.token_bytes + bytes_in(self.empty_slot))

    def try_on(self, batch: Batch, output: ModelOutput, target: Traits) -> Traits:
        """Build a draft after one row's pass, which raises if shapes differ. Gives the traits."""
        self.note(batch, output, output.feeds[0])
        token = mx.array([0], mx.uint32)
        self._backlogs[batch].commit(token, None)
        hidden = self._take(batch)
        greedy = [Draw(Sampling(temperature=0), 0, 0)]
        self.draft(batch, token[None], hidden, lambda logits, _: self._draw(logits, greedy), 2)
        slot = sliced(Batch(batch.groups, batch.caches[1:]).span(0), 0, 1)
        self.empty_slot = [
            None if array is None else mx.zeros(array.shape, array.dtype) for array in slot
        ]
        return self.traits(target)

    # Following the target.

    def note(self, batch: Batch, output: ModelOutput, feed: Feed) -> None:
        """Note a batch's part in one of the target's passes. `commit` follows it."""
        tokens = output.tokens_of(feed)
        hidden = [output.hidden_states[layer].flatten(0, 1)[tokens] for layer in self.hidden_layers]
        backlog = self._backlogs.setdefault(batch, Backlog(len(batch.ids)))
        backlog.add(output.tokens[tokens], hidden, feed.num_tokens)

    def commit(self, batch: Batch, sampled: mx.array, kept: list[int] | None = None) -> None:
        """Note each row's next token, and how many of that pass's it keeps, if not all."""
        self._backlogs[batch].commit(sampled, kept)
        if self._backlogs[batch].width >= _MAX_BACKLOG:
            self.catch_up([batch])

    def follow_prefill(self, batch: Batch, following: mx.array, is_last: bool) -> None:
        """Take a prompt's chunk at once, since the prefix cache is about to get it."""
        self._backlogs[batch].commit(following, None)
        if is_last:
            # Its first drafts may start from this chunk's last hidden state.
            self.catch_up([batch])
        else:
            self.extend(batch, self._backlogs.pop(batch).run())

    def catch_up(self, batches: Collection[Batch] | None = None) -> None:
        """Take the backlogs of these batches, or of all."""
        for batch in list(self._backlogs):
            if batches is None or batch in batches:
                hidden = self._take(batch)
                mx.async_eval(hidden, [cache.arrays() for cache in batch.caches[1:]])

    def keep_only(self, batches: Collection[Batch]) -> None:
        """Drop the backlog of any other batch, whose rows have failed."""
        self._backlogs = {
            batch: backlog for batch, backlog in self._backlogs.items() if batch in batches
        }

    def _take(self, batch: Batch) -> mx.array | None:
        run = self._backlogs.pop(batch).run()
        self.extend(batch, run)
        hidden = run.last_hidden()
        if hidden is not None:
            self._latest |= {id: (hidden, row) for row, id in enumerate(batch.ids)}
            self._latest = {id: entry for id, entry in self._latest.items() if id in self.batches}
        return hidden

    # The `Proposer`.

    def propose(self, rows: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Draft for the whole batch, and then cut each row's draft where the drafter was unsure."""
        tokens, confidences = self._run(rows, max(counts))
        drafts = []
        for row, (sequence, count) in enumerate(zip(rows, counts, strict=True)):
            draft = tokens[row][:count]
            drafts.append(self._by_confidence.cut(sequence, draft, confidences[row][:count]))
        return drafts

    def chances(self, sequence: Sequence) -> Iterable[float]:
        return itertools.islice(self._by_depth.chances(sequence), self.max_drafts)

    def observe(self, sequence: Sequence, token: int) -> None:
        self._by_depth.observe(sequence)
        self._by_confidence.observe(sequence, token)

    def record(self, sequence: Sequence, outcome: Outcome) -> None:
        self.drafted += outcome.verified
        self.accepted += outcome.accepted
        self._by_depth.record(sequence, outcome)

    def forget(self, sequence: Sequence) -> None:
        self._by_depth.forget(sequence)
        self._by_confidence.forget(sequence)

    def _run(self, rows: list[Sequence], count: int) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's draft tokens, and the drafter's confidence in each. It waits for them."""
        batch = self.batches[rows[0].id]
        hidden = None
        if batch in self._backlogs:
            hidden = self._take(batch)
        elif self.hidden_layers:
            latest = (self._latest[id] for id in batch.ids)
            hidden = mx.concatenate([states[row : row + 1] for states, row in latest])
        last_tokens = mx.array([row.tokens[-1:] for row in rows], mx.uint32)
        peaks = []

        def choose(logits: DraftLogits, ahead: int) -> mx.array:
            peaks.append(mx.softmax(logits.values, axis=1, precise=True).max(axis=1))
            return self._draw(logits, [draw_for(row, ahead) for row in rows])

        tokens = mx.concatenate(self.draft(batch, last_tokens, hidden, choose, count), axis=1)
        confidences = mx.stack(peaks, axis=1)
        mx.eval(tokens, confidences)
        return cast(list[list[int]], tokens.tolist()), cast(list[list[float]], confidences.tolist())

    def _draw(self, logits: DraftLogits, draws: list[Draw]) -> mx.array:
        """Draw with the target's own noise, so that sampled tokens agree as often as they can."""
        values, ids = logits
        if ids is None:
            missing = max(self.vocabulary - values.shape[1], 0)
            values = mx.pad(values, [(0, 0), (0, missing)], constant_values=-mx.inf)
            return sample(values[:, : self.vocabulary], draws)[:, None]
        ids = mx.broadcast_to(ids, values.shape)
        if not any(draw.sampling.temperature for draw in draws):
            return mx.take_along_axis(ids, values.argmax(axis=1, keepdims=True), axis=1)
        whole = mx.full((len(draws), self.vocabulary), -mx.inf, values.dtype)
        return sample(mx.put_along_axis(whole, ids, values, axis=1), draws)[:, None]
