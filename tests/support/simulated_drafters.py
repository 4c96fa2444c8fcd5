"""A model of decoding a 27B with each kind of published drafter. No network runs.

The scheduler, the policy and a drafter's estimates are the real ones. A draft token is right by a
seeded chance, and a drafter's pass costs its share of the bytes that the target's pass reads.

`python -m tests.support.simulated_drafters` prints what the model gives.
"""

import random
import statistics
from typing import NamedTuple

from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.policy import Speculator
from tests.support.simulation import DEVICES, Device, Simulation

# Everything is in 4 bits, so parameters stand for bytes. A pass reads no table of embeddings.
QWEN_27B, QWEN_OUTPUT_HEAD = 25.6e9, 248_320 * 5120
GEMMA_31B = 30.7e9

# From mlx-dspark's figures for a 4-bit 27B: 14.7 tokens a second plain, and with DFlash2 33.8, at
# 5.14 for each step of 8. That step less the drafter's share is 135 ms.
M4_PRO = Device(0.0584, 0.0096)
ALL_DEVICES = DEVICES | {"a 27B on an M4 Pro": M4_PRO}


class Kind(NamedTuple):
    """A published drafter, and the mean tokens of a step with `num_drafts` that was reported."""

    share_of_target: float
    # Whether one pass drafts a whole block. If not, each token takes a pass.
    drafts_a_block: bool
    reported_length: float
    num_drafts: int

    @property
    def chance(self):
        """The chance, the same at every depth, that gives the reported length."""
        low, high = 0.0, 1.0
        for _ in range(40):
            middle = (low + high) / 2
            if step_length(middle, self.num_drafts) < self.reported_length:
                low = middle
            else:
                high = middle
        return low

    def seconds(self, device, num_rows, count):
        """The time to draft `count` tokens for each row."""
        if self.drafts_a_block:
            return self.share_of_target * device.seconds(num_rows * (count + 1))
        return self.share_of_target * device.seconds(num_rows) * count


def beside_qwen(parameters):
    """A drafter's share of the 27B, whose output head it reads in each of its passes."""
    return (parameters + QWEN_OUTPUT_HEAD) / QWEN_27B


# docs/performance.md has the sources.
KINDS = {
    "MTP head": Kind(beside_qwen(0.425e9), False, 4.28, 7),
    # It has a narrow output head of its own.
    "Gemma assistant": Kind(0.47e9 / GEMMA_31B, False, 3.1, 7),
    "DFlash": Kind(beside_qwen(1.72e9), True, 4.44, 15),
    "DFlash2": Kind(beside_qwen(1.92e9), True, 4.80, 7),
    "DSpark": Kind(beside_qwen(1.86e9), True, 3.62, 7),
}


def step_length(chance, count):
    """The mean tokens of a step with `count` drafts."""
    return sum(chance**depth for depth in range(count + 1))


class SimulatedDrafter(Drafter):
    """Drafts a text in which token i is i. Its confidence says nothing about which are right."""

    def __init__(self, kind, seed):
        super().__init__(vocabulary=0)
        self._chance, self._random = kind.chance, random.Random(seed)
        if kind.drafts_a_block:
            self.max_drafts = kind.num_drafts

    def _run(self, rows, count):
        tokens = [[self._guess(len(row.tokens) + ahead) for ahead in range(count)] for row in rows]
        return tokens, [[self._chance] * count for _ in rows]

    def _guess(self, token):
        return token if self._random.random() < self._chance else -1

    # It has no network.
    new_caches = extend = draft = None


class DraftingSimulation(Simulation):
    """Decodes a text that never repeats, so that only the drafter has anything to propose."""

    def __init__(self, device, kind, seed=0):
        self._device, self._kind = device, kind
        self.drafter = SimulatedDrafter(kind, seed)
        super().__init__(device.seconds, speculator=Speculator(WIDTHS, self.drafter))

    def drafting_seconds(self, plan, rows):
        count = max(plan.counts(self.drafter, rows), default=0)
        return self._kind.seconds(self._device, len(rows), count) if count else 0

    def next_token(self, row):
        return len(row.tokens)


def speed_up(device, kind, num_rows=1, num_tokens=1000, seed=0):
    """How many times as fast as plain steps a cold engine decodes, all exploring included."""
    simulation = DraftingSimulation(device, kind, seed)
    rows = [simulation.add(range(16)) for _ in range(num_rows)]
    simulation.run_until(rows[-1], 1)
    before = sum(row.num_generated for row in rows)
    seconds = simulation.run_until(rows[-1], num_tokens)
    num_plain_steps = (sum(row.num_generated for row in rows) - before) / num_rows
    return num_plain_steps * device.seconds(num_rows) / seconds


def best_fixed_speed_up(device, kind, num_rows=1):
    """The expected gain of the best fixed number of drafts, which may be none."""
    best = 1.0
    most = kind.num_drafts if kind.drafts_a_block else WIDTHS[-1] - 1
    for count in range(1, most + 1):
        seconds = kind.seconds(device, num_rows, count) + device.seconds(num_rows * (count + 1))
        best = max(best, step_length(kind.chance, count) * device.seconds(num_rows) / seconds)
    return best


def main():
    for num_rows in (1, 4):
        print(f"\n| {num_rows} stream(s): the policy (the best fixed width)", *KINDS, sep=" | ")
        for name, device in ALL_DEVICES.items():
            cells = []
            for kind in KINDS.values():
                gains = [speed_up(device, kind, num_rows, seed=seed) for seed in range(10)]
                best = best_fixed_speed_up(device, kind, num_rows)
                cells.append(f"{statistics.mean(gains):.2f} ({best:.2f})")
            print(f"| {name}", *cells, sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
