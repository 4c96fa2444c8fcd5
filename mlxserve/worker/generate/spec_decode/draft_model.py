"""A model's cache together with its draft model's, moved, stored and rewound as one.

The draft model may lag. It is owed the tokens of plain steps and takes many in one pass, so it
costs next to nothing while it is not drafting.
"""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from mlxserve.worker.generate.kv_cache.cache import BatchCache, Cache, Media, Snapshot, Span
from mlxserve.worker.generate.sampling.sampler import Draw, sample

_MOST_OWED = 64


class PairedCache(Cache):
    def __init__(self, main: BatchCache, draft: BatchCache, vocabularies: tuple[int, int]) -> None:
        self._main, self._draft = main, draft
        self._vocabularies = vocabularies
        self._owed: list[mx.array] = []

    def propose(self, inputs: mx.array, draws: list[Draw], count: int) -> mx.array:
        """[rows, count]. It draws with the noise that the model will, so that they agree more."""
        self._catch_up()
        self._draft.mark(count + 1)
        drafts = [inputs]
        for ahead in range(count):
            logits = self._draft.forward(self._known(drafts[-1][:, None]))[:, -1]
            missing = max(self._vocabularies[0] - logits.shape[1], 0)
            logits = mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
            shifted = [each._replace(position=each.position + ahead) for each in draws]
            drafts.append(sample(logits[:, : self._vocabularies[0]], shifted))
            mx.async_eval(drafts[-1], self._draft.arrays())
        self._draft.rewind([0] * len(draws), inputs[:, None])
        return mx.stack(drafts[1:], axis=1)

    def forward(self, tokens: mx.array, media: Media | None = None) -> mx.array:
        self._owed.append(tokens)
        if tokens.shape[1] > 1 or len(self._owed) >= _MOST_OWED:
            self._catch_up()
        return self._main.forward(tokens, media)

    def arrays(self) -> list[mx.array]:
        return self._main.arrays() + self._draft.arrays()

    def reserve(self, count: int) -> None:
        self._main.reserve(count)
        self._draft.reserve(count + len(self._owed))

    def mark(self, count: int) -> None:
        self._catch_up()
        self._main.mark(count)
        self._draft.mark(count)

    def rewind(self, kept: list[int], tokens: mx.array, media: Media | None = None) -> None:
        self._catch_up()
        self._main.rewind(kept, tokens, media)
        self._draft.rewind(kept, self._known(tokens))

    def gather(self, seats: Sequence[tuple[Self, int]]) -> None:
        for source, _ in seats:
            source._catch_up()
        self._main.gather([(source._main, row) for source, row in seats])
        self._draft.gather([(source._draft, row) for source, row in seats])

    def span(self, row: int, start: int, end: int) -> Span:
        self._catch_up()
        return self._main.span(row, start, end) + self._draft.span(row, start, end)

    def snapshot(self, row: int) -> Snapshot:
        self._catch_up()
        return self._main.snapshot(row) + self._draft.snapshot(row)

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        in_span, in_snapshot = self._main.array_counts
        own, rest = (snapshot[:in_snapshot], snapshot[in_snapshot:]) if snapshot else (None, None)
        self._main.restore(length, [span[:in_span] for span in spans], own)
        self._draft.restore(length, [span[in_span:] for span in spans], rest)

    def _catch_up(self) -> None:
        if self._owed:
            self._draft.forward(self._known(mx.concatenate(self._owed, axis=1)))
            self._owed = []

    def _known(self, tokens: mx.array) -> mx.array:
        """A family's sizes pad their vocabularies differently, and the device checks no bounds."""
        return mx.minimum(tokens, self._vocabularies[1] - 1)
