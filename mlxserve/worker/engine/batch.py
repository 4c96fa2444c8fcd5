"""Sequences that share a cache and take their steps together."""

from dataclasses import dataclass, field
from typing import Self, cast

import mlx.core as mx
import numpy as np

from mlxserve.worker.engine.cache import BatchCache, Cache
from mlxserve.worker.engine.model import Model
from mlxserve.worker.engine.penalties import Penalties
from mlxserve.worker.engine.sampler import sample
from mlxserve.worker.engine.sequence import Sequence

# Read back in the place of a token.
NOT_A_NUMBER = -1


@dataclass
class Sampled:
    sequence: Sequence
    token: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = field(default_factory=list)


class Flight:
    """A decode step that has been launched, and whose tokens have not been read."""

    def __init__(self, sequences: list[Sequence], tokens: mx.array, logits: mx.array) -> None:
        self.sequences = sequences
        self._scored = [row for row, each in enumerate(sequences) if each.logprobs is not None]
        # A NaN or an infinity wins any argmax, so the chosen token's logit speaks for the row.
        sound = mx.isfinite(mx.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0])
        self.arrays = [mx.where(sound, tokens.astype(mx.int32), NOT_A_NUMBER)]
        if self._scored:
            picked = mx.array(self._scored)
            widest = max(each.logprobs or 0 for each in sequences)
            self.arrays += _score(logits[picked], tokens[picked], widest)

    def read(self) -> list[Sampled]:
        """The step's one wait for the device."""
        tokens, *scores = (cast(list, array.tolist()) for array in self.arrays)  # type: ignore[type-arg]
        results = [Sampled(*pair) for pair in zip(self.sequences, tokens, strict=True)]
        for row, ids, values in zip(self._scored, *scores, strict=True):
            result = results[row]
            result.logprob = values[0]
            best = sorted(zip(ids[1:], values[1:], strict=True), key=lambda pair: -pair[1])
            result.alternatives = best[: result.sequence.logprobs]
        return results


def _score(logits: mx.array, tokens: mx.array, alternatives: int) -> list[mx.array]:
    """Ids and log-probabilities: the chosen token's, then the likeliest ones' in no order."""
    logits = logits.astype(mx.float32)
    ids = tokens[:, None]
    if alternatives:
        best = mx.argpartition(-logits, alternatives - 1, axis=-1)[:, :alternatives]
        ids = mx.concatenate([ids, best], axis=-1)
    total = mx.logsumexp(logits, axis=-1, keepdims=True)
    return [ids, mx.take_along_axis(logits, ids, axis=-1) - total]


@dataclass(eq=False)
class Batch:
    sequences: list[Sequence]
    cache: Cache
    # The token that each row decodes next. It stays on the device from one step to the next.
    inputs: mx.array
    penalties: dict[Sequence, Penalties] = field(default_factory=dict)

    @classmethod
    def of(cls, sequence: Sequence, cache: Cache) -> Self:
        return cls([sequence], cache, mx.array(sequence.tokens[-1:], mx.uint32))

    @classmethod
    def gather(cls, model: Model, sources: dict["Batch", list[int]]) -> Self:
        """A new batch from these rows of others."""
        cache = BatchCache(model)
        cache.gather([(cast(BatchCache, batch.cache), rows) for batch, rows in sources.items()])
        sequences = [batch.sequences[row] for batch, rows in sources.items() for row in rows]
        inputs = mx.concatenate([batch.inputs[mx.array(rows)] for batch, rows in sources.items()])
        known = {key: value for batch in sources for key, value in batch.penalties.items()}
        return cls(sequences, cache, inputs, {key: known[key] for key in sequences if key in known})

    def prefill(self, count: int) -> None:
        (sequence,) = self.sequences
        start = sequence.computed
        self.cache.forward(mx.array([sequence.tokens[start : start + count]]), [sequence.media])
        # The logits are dropped while still lazy, so the output head never runs.
        mx.eval(self.cache.arrays())
        sequence.advance(count)

    @property
    def guided(self) -> bool:
        return any(each.guide and each.guide.binding for each in self.sequences)

    def forward(self) -> mx.array:
        media = [sequence.media for sequence in self.sequences]
        return self.cache.forward(self.inputs[:, None], media)[:, -1]

    def launch(self, logits: mx.array) -> Flight:
        self.inputs = sample(self._restrict(self._penalise(logits)), self.sequences)
        for row, sequence in enumerate(self.sequences):
            sequence.advance(1)
            if sequence in self.penalties:
                self.penalties[sequence].count(self.inputs[row])
        flight = Flight(self.sequences, self.inputs, logits)
        counts = [each.counts for each in self.penalties.values()]
        mx.async_eval(flight.arrays, self.cache.arrays(), counts)
        return flight

    def _restrict(self, logits: mx.array) -> mx.array:
        masks = [each.guide.mask if each.guide else None for each in self.sequences]
        if not any(masks):
            return logits
        allowed = np.ones(logits.shape, np.bool_)
        for row, mask in enumerate(masks):
            if mask:
                bits = np.frombuffer(mask, np.uint8)
                allowed[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little")
        return mx.where(mx.array(allowed), logits, -mx.inf)  # type: ignore[arg-type]

    def _penalise(self, logits: mx.array) -> mx.array:
        for sequence in self.sequences:
            if not sequence.launched and Penalties.wanted_by(sequence):
                self.penalties[sequence] = Penalties(sequence, logits.shape[-1])
        if not self.penalties:
            return logits
        return mx.stack(
            [
                self.penalties[sequence].apply(row) if sequence in self.penalties else row
                for sequence, row in zip(self.sequences, logits, strict=True)
            ]
        )
