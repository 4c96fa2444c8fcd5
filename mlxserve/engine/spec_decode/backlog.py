"""The target's passes that a drafter has not followed yet, so that it can take many in one."""

from typing import NamedTuple

import mlx.core as mx


class Run(NamedTuple):
    """Tokens that the target has kept. Each row's come first, and junk pads it to the longest."""

    tokens: mx.array
    # The token after each.
    following: mx.array
    # [rows, tokens, width]: the layers that the drafter reads, side by side. None if it reads none.
    hidden: mx.array | None
    counts: list[int]

    def last_hidden(self) -> mx.array | None:
        """[rows, 1, width]: at each row's last token."""
        if self.hidden is None:
            return None
        places = mx.array(self.counts)[:, None, None] - 1
        return mx.take_along_axis(self.hidden, places, axis=1)


class Backlog:
    """One batch's passes. Nothing is computed until they are taken as a `Run`."""

    def __init__(self, rows: int) -> None:
        self.width = 0
        self._tokens: list[mx.array] = []
        self._hidden: list[list[mx.array]] = []
        # For each row, the places of its kept tokens among those of all passes.
        self._kept: list[list[int]] = [[] for _ in range(rows)]
        self._sampled: mx.array | None = None

    def add(self, tokens: mx.array, hidden: list[mx.array]) -> None:
        """Note a pass. `commit` follows it."""
        self._tokens.append(tokens)
        self._hidden.append(hidden)

    def commit(self, sampled: mx.array, counts: list[int] | None) -> None:
        """Note how many tokens of that pass each row keeps, if not all, and its next token."""
        fed = self._tokens[-1].shape[1]
        for places, count in zip(self._kept, counts or [fed] * len(self._kept), strict=True):
            places += range(self.width, self.width + count)
        self.width, self._sampled = self.width + fed, sampled

    def run(self) -> Run:
        assert self._sampled is not None
        counts = list(map(len, self._kept))
        longest, sampled = max(counts), self._sampled[:, None].astype(mx.uint32)
        # After a row's own tokens comes the last place, where its sampled token is.
        places = mx.array([own + [self.width] * (longest + 1 - len(own)) for own in self._kept])
        tokens = mx.concatenate([*(own.astype(mx.uint32) for own in self._tokens), sampled], axis=1)
        tokens = mx.take_along_axis(tokens, places, axis=1)
        layers = [mx.concatenate(list(own), axis=1) for own in zip(*self._hidden, strict=True)]
        hidden = mx.concatenate(layers, axis=2) if layers else None
        if hidden is not None and all(own[-1] < len(own) for own in self._kept):
            hidden = hidden[:, :longest]
        elif hidden is not None:
            inside = mx.minimum(places[:, :-1, None], self.width - 1)
            hidden = mx.take_along_axis(hidden, inside, axis=1)
        return Run(tokens[:, :-1], tokens[:, 1:], hidden, counts)
