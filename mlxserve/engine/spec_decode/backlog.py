"""The target's passes that a drafter has not followed yet, so that it can take many in one."""

from typing import NamedTuple

import mlx.core as mx


class Run(NamedTuple):
    """Tokens that the target has kept. Each row is padded on the right to the longest."""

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
        # The most tokens that any row has kept.
        self.width = 0
        # Each pass's tokens and hidden states, one row's after another's.
        self._tokens: list[mx.array] = []
        self._hidden: list[list[mx.array]] = []
        self._total = 0
        self._last_num_tokens: list[int] = []
        # For each row, the places of its kept tokens among those of all passes.
        self._kept: list[list[int]] = [[] for _ in range(rows)]
        self._sampled: mx.array | None = None

    def add(self, tokens: mx.array, hidden: list[mx.array], num_tokens: list[int]) -> None:
        """Note a pass that fed each row this many tokens. `commit` follows it."""
        self._tokens.append(tokens)
        self._hidden.append(hidden)
        self._last_num_tokens = num_tokens

    def commit(self, sampled: mx.array, kept: list[int] | None) -> None:
        """Note how many tokens of that pass each row keeps, if not all, and its next token."""
        fed_counts = self._last_num_tokens
        for places, num_fed, num_kept in zip(
            self._kept, fed_counts, kept or fed_counts, strict=True
        ):
            places += range(self._total, self._total + num_kept)
            self._total += num_fed
        self.width = max(map(len, self._kept))
        self._sampled = sampled

    def run(self) -> Run:
        assert self._sampled is not None
        token_places, hidden_places = [], []
        for row, places in enumerate(self._kept):
            padding = self.width - len(places)
            # The sampled tokens come after all others. Padding repeats the row's own values.
            token_places.append(places + [self._total + row] * (padding + 1))
            hidden_places.append(places + places[-1:] * padding)
        all_tokens = [tokens.astype(mx.uint32) for tokens in (*self._tokens, self._sampled)]
        tokens = mx.concatenate(all_tokens)[mx.array(token_places)]
        layers = [mx.concatenate(list(passes)) for passes in zip(*self._hidden, strict=True)]
        hidden = None
        if layers:
            hidden = mx.concatenate(layers, axis=1)[mx.array(hidden_places)]
        return Run(tokens[:, :-1], tokens[:, 1:], hidden, list(map(len, self._kept)))
