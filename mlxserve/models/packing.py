"""How a pass's tokens are laid out in the arrays that a model computes on.

A pass feeds each row its own number of tokens, one row after another. If all rows get the same
number, the model sees the usual [rows, width]. Otherwise the pass is *packed*: the model sees
[tokens, 1] or [1, tokens], with no padding, and is told each token's position. Matrix products do
not care which token belongs to which row. Attention and recurrent layers do, and run by block.
"""

import itertools
from typing import NamedTuple

import mlx.core as mx

# The first two dimensions of the model's arrays.
PassShape = tuple[int, int]


class Block(NamedTuple):
    """Neighbouring rows that get the same number of tokens in a pass."""

    # Its place among all the pass's tokens, and among the rows that it was cut from.
    first_token: int
    first_row: int
    num_rows: int
    width: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.num_rows)

    def take(self, array: mx.array) -> mx.array:
        """Its part of an array in the pass's shape, as [rows, width, ...]. Nothing is copied."""
        if array.shape[1] == self.width:
            first = self.first_token // self.width
            return array[first : first + self.num_rows]
        end = self.first_token + self.num_rows * self.width
        tokens = array.flatten(0, 1)[self.first_token : end]
        return tokens.reshape(self.num_rows, self.width, *array.shape[2:])


def split_into_blocks(num_tokens: list[int], first_token: int = 0) -> list[Block]:
    """The blocks of rows that get these numbers of tokens."""
    blocks = []
    first_row = 0
    for width, run in itertools.groupby(num_tokens):
        num_rows = len(list(run))
        blocks.append(Block(first_token, first_row, num_rows, width))
        first_token += num_rows * width
        first_row += num_rows
    return blocks


def join_blocks(parts: list[mx.array], shape: PassShape) -> mx.array:
    """All blocks' arrays [rows, width, ...], as one in the pass's shape."""
    if all(part.shape[1] == shape[1] for part in parts):
        return mx.concatenate(parts)
    tokens = mx.concatenate([part.flatten(0, 1) for part in parts])
    return tokens.reshape(*shape, *tokens.shape[1:])
