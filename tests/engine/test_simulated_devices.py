"""The scheduler against devices whose passes cost what the test says. No model runs."""

import itertools
import random
import statistics
from typing import NamedTuple

import pytest

from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import MAX_TOKENS, SHARED_SECONDS
from mlxserve.engine.scheduler import BASE_SCORE_BYTES, Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.spec_decode.policy import PLAIN, Speculator
from mlxserve.models.kernels import AttentionShape, fused_widths


class Device(NamedTuple):
    fixed: float
    per_token: float
    # A mixture of experts reads only a few of them for a single token.
    single_token: float | None = None

    def seconds(self, tokens):
        return (tokens == 1 and self.single_token) or self.fixed + tokens * self.per_token


DEVICES = {
    "160 ms a pass": Device(0.160, 0.001),
    "a small chip": Device(0.025, 0.003),
    "a large model on a large chip": Device(0.100, 0.008),
    "a small model on a large chip": Device(0.006, 0.0002),
    "a mixture of experts": Device(0.090, 0.0006, single_token=0.012),
}


class Simulation:
    """Plays the engine's part, on a clock of its own."""

    def __init__(self, seconds, limits=None, cache_budget=2**40, widths=()):
        """`seconds` gives the time of a pass from its tokens and its context."""
        self._seconds, self.now = seconds, 0.0
        self.scheduler = Scheduler(limits or Limits(8), cache_budget, Speculator(widths))
        self.outputs, self.token_times = [], []

    def add(self, prompt, max_tokens=10**6):
        self.scheduler.add(sequence := Sequence(tokens=list(prompt), max_tokens=max_tokens))
        return sequence

    def run_until(self, sequence, generated):
        began = self.now
        while sequence.generated < generated:
            self._step()
        return self.now - began

    def _step(self):
        scheduler = self.scheduler
        scheduler.retire()
        self.outputs.append(output := scheduler.schedule(self.now))
        for sequence, start, end in output.chunks:
            self.now += (seconds := self._seconds(end - start, start))
            scheduler.prefill.record(end - start, seconds, start)
            sequence.advance(end - start)
        for groups in output.passes:
            self._decode([row for group in groups for row in group], output.drafts)

    def _decode(self, rows, drafts):
        """Every row says its prompt again, so that its n-gram drafts are right."""
        speculator = self.scheduler.speculator
        seconds = self._seconds(len(rows) * drafts.width, max(row.computed for row in rows))
        self.now += seconds
        self.token_times.append(self.now)
        for row in rows:
            own = drafts.proposer.propose([row], drafts.width - 1)[0] if drafts.proposer else []
            for draft in [*own, None]:
                row.tokens.append(token := row.tokens[row.generated])
                row.advance(1)
                speculator.observe(row, token)
                if token != draft:
                    break
                row.accepted += 1
        speculator.record(rows, drafts, seconds)
        if drafts is PLAIN:
            self.scheduler.prefill.record_decode_step(seconds)

    def chunk_sizes(self):
        return [end - start for output in self.outputs for _, start, end in output.chunks]


def beside_a_stream(device, length, stream_prompt):
    """How many times as long a prompt takes as alone, and the stream's longest pause in seconds."""
    alone, shared = (Simulation(lambda tokens, _: device.seconds(tokens)) for _ in range(2))
    shared.run_until(shared.add([1] * stream_prompt), 5)
    shared.token_times[:-1] = []
    ratio = shared.run_until(shared.add([2] * length), 1) / alone.run_until(
        alone.add([2] * length), 1
    )
    times = shared.token_times
    return ratio, max(after - before for before, after in itertools.pairwise(times)), shared


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("length", [2000, 20_000])
@pytest.mark.parametrize("stream_prompt", [20, 300, 5000])
def test_a_prompt_beside_a_stream(name, length, stream_prompt):
    device = DEVICES[name]
    ratio, pause, _ = beside_a_stream(device, length, stream_prompt)
    assert ratio <= 2
    # A pause that nobody sees is allowed, and a mixture's own step is no measure of a pass.
    full_pass = device.fixed + device.per_token
    assert pause <= max(6 * full_pass, SHARED_SECONDS + full_pass)


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("seed", range(20))
def test_noisy_times_never_make_a_long_pause(name, seed):
    """Short prompts that took about a decode step must not suggest that tokens are free."""
    device, noise = DEVICES[name], random.Random(seed)
    simulation = Simulation(lambda tokens, _: device.seconds(tokens) * noise.uniform(0.6, 1.4))
    for _ in range(6):
        simulation.run_until(simulation.add([1] * noise.randint(5, 40), max_tokens=4), 4)
    simulation.run_until(simulation.add([1] * 20), 5)
    simulation.token_times[:-1] = []
    simulation.run_until(simulation.add([2] * 5000), 1)
    pause = max(after - before for before, after in itertools.pairwise(simulation.token_times))
    # The noise alone can make a pass 2.3 times as long as the last one of its size.
    assert pause <= 2.5 * max(6 * device.seconds(2), SHARED_SECONDS + device.seconds(2))


def test_chunks_fill_whole_tiles_where_the_device_is_fast_enough():
    _, _, simulation = beside_a_stream(DEVICES["160 ms a pass"], 20_000, 300)
    assert {size % 64 for size in simulation.chunk_sizes()[2:-1]} == {0}


@pytest.mark.parametrize("heads", [0, 8, 64], ids=["fused", "8 heads", "64 heads"])
def test_only_unfused_attention_bounds_a_chunk_and_by_its_bytes(heads):
    score_bytes, budget = 6 * heads, 2**28
    limits = Limits(8, token_bytes=1000, score_bytes=score_bytes)
    simulation = Simulation(lambda tokens, _: 0.01 + tokens * 1e-4, limits, budget)
    simulation.run_until(simulation.add([1] * 10_000), 1)
    for output in simulation.outputs:
        scores = max((score_bytes * (end - at) * end for _, at, end in output.chunks), default=0)
        assert scores + output.spare_bytes + 10_000 * 1000 <= budget + BASE_SCORE_BYTES
    sizes = simulation.chunk_sizes()
    assert (sizes[-2] == MAX_TOKENS) == (heads == 0)


class TestDraftWidths:
    PROMPT = tuple(range(1000))

    def usual_width(self, seconds, rows=1, prompt=PROMPT, widths=WIDTHS, simulation=None):
        simulation = simulation or Simulation(seconds, widths=widths)
        sequences = [simulation.add([row + 10**5, *prompt]) for row in range(rows)]
        simulation.run_until(sequences[0], 900)
        for sequence in sequences:
            sequence.finished = True
        return statistics.mode(output.drafts.width for output in simulation.outputs[-30:])

    @pytest.mark.parametrize(("limit", "rows", "width"), [(6, 1, 5), (12, 1, 11), (13, 3, 4)])
    def test_they_stop_below_the_step_of_a_staircase(self, limit, rows, width):
        def seconds(tokens, context):
            return 0.02 + tokens * 1e-4 if tokens < limit else 0.3

        assert self.usual_width(seconds, rows) == width

    def test_they_are_measured_anew_for_a_long_context(self):
        def seconds(tokens, context):
            return 0.02 + tokens * 1e-4 + (0.5 if tokens > 4 and context > 9000 else 0)

        simulation = Simulation(seconds, widths=WIDTHS)
        widths = [
            self.usual_width(seconds, prompt=range(length), simulation=simulation)
            for length in (1000, 10_000, 1000)
        ]
        assert widths == [32, 4, 32]

    def test_they_keep_the_fused_kernel(self):
        def widths(heads, kv_heads, size, on_gpu=True):
            return fused_widths({AttentionShape(heads, kv_heads, size, size, 2)}, WIDTHS, on_gpu)

        assert widths(16, 2, 256) == [2, 3, 4]
        assert widths(32, 4, 128) == [2, 3, 4, 11, 12, 16, 24, 32]
        assert widths(16, 2, 256, on_gpu=False) == widths(16, 2, 512) == list(WIDTHS)
        cheap = self.usual_width(lambda tokens, _: 0.02, widths=tuple(widths(32, 4, 128)))
        assert cheap == 32
