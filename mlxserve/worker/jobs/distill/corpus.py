"""The model's answers with their hidden states, in shards on disk, so that memory stays flat."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.system.files import atomic_write

_PATTERN = "answers-*.safetensors"


class Tokens(NamedTuple):
    """Answers laid end to end. In a training batch, each array has a further axis in front."""

    # The target's final hidden state at each token.
    hidden: mx.array
    # The token after each.
    following: mx.array
    # The number of the prompt that each belongs to.
    answer: mx.array


class Corpus:
    """The shards in a folder. Each appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.shards = sorted(folder.glob(_PATTERN))
        self.tokens = self.next_number = 0
        for shard in self.shards:
            self._count(_read(shard))

    def add(self, answers: list[Tokens]) -> None:
        shard = Tokens(*(mx.concatenate(list(column)) for column in zip(*answers, strict=True)))
        path = self._folder / _PATTERN.replace("*", f"{len(self.shards):05}")
        write_tensors(path, shard._asdict())
        self.shards.append(path)
        self._count(shard)

    def token_counts(self, vocabulary: int) -> NDArray[np.int64]:
        """In how many answers each token occurs, which one that loops cannot inflate."""
        counts = np.zeros(vocabulary, np.int64)
        for shard in map(_read, self.shards):
            pairs = np.unique(np.stack([np.array(shard.following), np.array(shard.answer)]), axis=1)
            counts += np.bincount(pairs[0], minlength=vocabulary)
        return counts

    def batches(self, rows: int, length: int, seed: int) -> Iterator[Tokens]:
        """Batches of [rows, length] tokens, without end. Only one shard is in memory."""
        rng = random.Random(seed)
        while True:
            for shard in map(_read, rng.sample(self.shards, len(self.shards))):
                size = len(shard.answer)
                # Rows start somewhere else in each epoch, and the last wraps round.
                starts = list(range(rng.randrange(min(length, size)), size, length))
                rng.shuffle(starts)
                for first in range(0, len(starts), rows):
                    row_starts = [starts[(first + row) % len(starts)] for row in range(rows)]
                    places = (mx.array(row_starts)[:, None] + mx.arange(length)) % size
                    yield Tokens(*(column[places] for column in shard))

    def _count(self, shard: Tokens) -> None:
        self.tokens += len(shard.answer)
        self.next_number = max(self.next_number, int(shard.answer.max()) + 1)


def write_tensors(path: Path, tensors: dict[str, mx.array], **metadata: str) -> None:
    """Write a safetensors file atomically."""
    with atomic_write(path) as file:
        mx.save_safetensors(file, tensors, {"format": "mlx", **metadata})


def _read(path: Path) -> Tokens:
    """A shard's arrays. Each is read only once it is used."""
    tensors: Any = mx.load(str(path))
    return Tokens(**tensors)
