"""A sequence's tokens on the device, as the logits processors read them."""

from typing import NamedTuple

import mlx.core as mx


class History(NamedTuple):
    """The tokens that come before each of a row's draws in one step.

    A step draws once after the last token, and once more after each draft token. The last tokens
    may still be lazy, so nothing here reads one.
    """

    # The end of the prompt, the reply, and then the draft tokens.
    tokens: mx.array
    # How many of those are the prompt's.
    prompt_length: int
    draws: int
    # The first draw's position in the reply.
    position: int
    # One past the last token id. It also stands for a token before the first.
    vocabulary: int

    @property
    def reply(self) -> "History":
        """The same without the prompt."""
        return self._replace(tokens=self.tokens[self.prompt_length :], prompt_length=0)

    def last(self, count: int) -> mx.array:
        """The tokens before each draw, as [draws, count], padded on the left."""
        needed = count + self.draws - 1
        tokens = self.tokens[max(len(self.tokens) - needed, 0) :]
        missing = needed - len(tokens)
        if missing:
            tokens = mx.pad(tokens, (missing, 0), constant_values=self.vocabulary)
        return mx.as_strided(tokens, (self.draws, count), (1, 1))

    def span(self, window: int | None) -> int:
        """How many tokens a window covers: at least one, and no more than there are."""
        return max(min(window or len(self.tokens), len(self.tokens)), 1)

    def counts(self, window: int | None) -> mx.array:
        """How often each token occurs in the window before each draw, as [draws, vocabulary]."""
        counts = mx.zeros((self.draws, self.vocabulary + 1))
        rows = mx.arange(self.draws)[:, None]
        return counts.at[rows, self.last(self.span(window))].add(1)[:, :-1]
