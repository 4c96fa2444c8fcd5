"""Decides who runs, and with whom. Plain Python: no arrays, no clock and no model.

A sequence waits, is admitted, catches up with its prompt in one-row chunks, and then decodes in a
rectangular group, which costs its rows times its longest row.
"""

import bisect
from dataclasses import dataclass

from mlxserve.worker.generate.sequence import Sequence, shared_length
from mlxserve.worker.prefill_budget import bounded

# A group's longest row is at most twice its shortest, plus this many tokens.
GROUP_SLACK = 1024
# A shorter shared prefix is not worth waiting for.
MIN_SHARED = 8
# The oldest prompt gets at least one chunk in this many, so short ones cannot starve it.
FAIR_TURN = 4
# Scoring a prompt takes a logit for each token of a chunk and each of the vocabulary.
SCORED_CHUNK = 128


@dataclass(frozen=True)
class Limits:
    max_batch: int
    token_bytes: int = 0
    state_bytes: int = 0
    needs_snapshots: bool = False
    shares_prefixes: bool = True
    # A sequence is admitted, and asks for memory, with this many more tokens than it has.
    headroom: int = 0


class Scheduler:
    def __init__(self, limits: Limits, allowance: int) -> None:
        self.allowance = allowance
        self._limits = limits
        self._chunks = 0
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=lambda each: each.precedence)

    def remove(self, sequence: Sequence) -> None:
        self.running = [each for each in self.running if each is not sequence]

    def retire(self) -> list[Sequence]:
        """Drop what needs no further step, and return it."""
        left = [each for each in self.waiting if each.finished]
        self.waiting = [each for each in self.waiting if not each.finished]
        done = [each for each in self.running if each.finished or each.launched >= each.max_tokens]
        self.running = [each for each in self.running if each not in done]
        return done + left

    def admit(self) -> Sequence | None:
        """The next sequence that may start, by priority and then in order of arrival."""
        if len(self.running) >= self._limits.max_batch:
            return None
        for sequence in self.waiting:
            if self._limits.shares_prefixes and self._follows_another(sequence):
                continue
            if self._bytes([*self.running, sequence], self._limits.headroom) > self.allowance:
                return None
            self.waiting.remove(sequence)
            sequence.shared_with.clear()
            sequence.known = len(sequence.tokens)
            self.running.append(sequence)
            return sequence
        return None

    @property
    def held_bytes(self) -> int:
        return self._bytes(self.running)

    def need(self) -> tuple[int, int, float]:
        """The memory for its oldest sequence and for all it could run, and when that one came."""
        ahead = sorted(self.running + self.waiting, key=lambda each: each.precedence)
        if not ahead:
            return 0, 0, 0.0
        headroom, most = self._limits.headroom, self._limits.max_batch
        return (
            self._bytes(ahead[:1], headroom),
            self._bytes(ahead[:most], headroom),
            ahead[0].arrived_at,
        )

    def pause(self) -> Sequence | None:
        """If they have outgrown the allowance, the newest goes back to wait."""
        if self.held_bytes <= self.allowance:
            return None
        newest = max(self.running, key=lambda each: each.precedence)
        self.running.remove(newest)
        self.add(newest)
        return newest

    def next_chunk(self, budget: int) -> tuple[Sequence, int] | None:
        """Who prefills next, and how many tokens. A short prompt goes ahead of a long one."""
        behind = [each for each in self.running if each.to_prefill]
        if not behind:
            return None
        self._chunks += 1
        fair = self._chunks % FAIR_TURN == 0
        sequence = (
            behind[0] if fair else min(behind, key=lambda each: (-each.priority, each.to_prefill))
        )
        to_marks = [mark - sequence.computed for mark in sequence.marks if mark > sequence.computed]
        if sequence.next_to_score:
            budget = min(budget, SCORED_CHUNK)
        count = bounded(min(budget, sequence.to_prefill, *to_marks), sequence.computed)
        if picture := sequence.uncuttable_at(sequence.computed + count):
            end = picture.start if picture.start > sequence.computed else picture.end
            count = end - sequence.computed
        return sequence, count

    def decode_groups(self) -> list[list[Sequence]]:
        ready = [each for each in self.running if not each.to_prefill]
        # A prompt of one token has no cache yet to join with others, so its first step is alone.
        fresh = [[each] for each in ready if not each.computed]
        return fresh + _by_length([each for each in ready if each.computed])

    def _follows_another(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to put this prompt's start in the prefix cache."""
        for leader in self.running:
            if leader.to_prefill >= MIN_SHARED:
                if leader not in sequence.shared_with:
                    sequence.shared_with[leader] = shared_length(sequence.keys, leader.keys)
                shared = sequence.shared_with[leader]
                shared = min(shared, sequence.reusable, leader.prompt_length - 1)
                if shared >= leader.computed + MIN_SHARED:
                    if self._limits.needs_snapshots:
                        leader.marks.add(shared)
                    return True
        return False

    def _bytes(self, sequences: list[Sequence], more: int = 0) -> int:
        padded = sum(len(group) * (len(group[-1].tokens) + more) for group in _by_length(sequences))
        media = sum(each.supply_bytes for sequence in sequences for each in sequence.media)
        return padded * self._limits.token_bytes + len(sequences) * self._limits.state_bytes + media


def _by_length(sequences: list[Sequence]) -> list[list[Sequence]]:
    """Keep very unequal rows apart: a title request must not be padded to an agent's context."""
    groups: list[list[Sequence]] = []
    for sequence in sorted(sequences, key=lambda each: len(each.tokens)):
        if groups and len(sequence.tokens) <= 2 * len(groups[-1][0].tokens) + GROUP_SLACK:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups
