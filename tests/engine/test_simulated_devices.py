"""The scheduler against devices whose passes cost what the test says. No model runs."""

import itertools
import math
import random
import statistics

import pytest

from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import MAX_TOKENS
from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.traits import BASE_SCORE_BYTES
from tests.support.simulation import DEVICES, Simulation

every_device = pytest.mark.parametrize("name", DEVICES)
# For a family that has a pass for each kind of work.
UNMIXED = Limits(32, packs_chunks=False, mixes_steps=False)


def longest_pause(simulation):
    return max(after - before for before, after in itertools.pairwise(simulation.token_times))


def allowed_pause(device):
    return max(0.5, 5 * device.seconds(1))


def beside_a_stream(device, length, stream_prompt, limits=None):
    """How many times as long a prompt takes as alone, and the simulation that had the stream."""
    alone, shared = Simulation(device.seconds, limits), Simulation(device.seconds, limits)
    shared.run_until(shared.add([1] * stream_prompt), 5)
    for record in (shared.passes, shared.chunk_sizes):
        record.clear()
    shared.token_times[:-1] = []
    seconds = [own.run_until(own.add([2] * length), 1) for own in (shared, alone)]
    return seconds[0] / seconds[1], shared


@every_device
@pytest.mark.parametrize("length", [20_000, 100_000])
def test_a_prompt_alone_is_nearly_as_quick_as_in_chunks_of_2048(name, length):
    device = DEVICES[name]
    simulation = Simulation(device.seconds)
    seconds = simulation.run_until(simulation.add([1] * length), 1)
    assert seconds <= 1.05 * (math.ceil(length / 2048) * device.fixed + length * device.per_token)
    assert max(simulation.pass_seconds) <= 2.2


@every_device
@pytest.mark.parametrize("length", [2000, 20_000])
@pytest.mark.parametrize("stream_prompt", [20, 300, 5000])
def test_a_prompt_beside_a_stream(name, length, stream_prompt):
    ratio, shared = beside_a_stream(DEVICES[name], length, stream_prompt)
    assert ratio <= 1.3
    assert longest_pause(shared) <= allowed_pause(DEVICES[name])
    # Every pass gave the stream a token.
    assert len(shared.passes) == len(shared.token_times) - 1


@every_device
def test_a_prompt_beside_a_stream_whose_drafts_are_all_right(name):
    device = DEVICES[name]
    alone, shared = Simulation(device.seconds), Simulation(device.seconds, widths=WIDTHS)
    stream = shared.add([*range(3000)] * 9)
    shared.run_until(stream, 300)
    shared.token_times[:-1] = []
    accepted = stream.accepted
    seconds = [own.run_until(own.add([2] * 20_000), 1) for own in (shared, alone)]
    assert seconds[0] / seconds[1] <= 1.35
    # On the mixture, a second token costs seven plain steps, so no draft has been worth trying.
    assert stream.accepted > accepted or device.single_token
    assert longest_pause(shared) <= allowed_pause(device)


@every_device
@pytest.mark.parametrize("length", [2000, 20_000])
@pytest.mark.parametrize("stream_prompt", [20, 300, 5000])
def test_a_prompt_in_passes_of_its_own_beside_a_stream(name, length, stream_prompt):
    ratio, shared = beside_a_stream(DEVICES[name], length, stream_prompt, UNMIXED)
    assert ratio <= 2
    assert longest_pause(shared) <= allowed_pause(DEVICES[name])


@every_device
def test_16_short_prompts_that_arrive_together(name):
    simulation = Simulation(DEVICES[name].seconds)
    prompts = [simulation.add([row] * (25 + row)) for row in range(16)]
    while not all(prompt.num_generated for prompt in prompts):
        simulation.step()
    assert len(simulation.passes) <= 4


@every_device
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
    # The noise alone can make a pass 2.3 times as long as the last one of its size.
    assert longest_pause(simulation) <= 2.5 * allowed_pause(device)


def test_passes_fill_whole_tiles_where_the_device_is_fast_enough():
    _, simulation = beside_a_stream(DEVICES["160 ms a pass"], 20_000, 300)
    assert {size % 64 for size in simulation.passes[2:-1]} == {0}


@pytest.mark.parametrize("heads", [0, 8, 64], ids=["fused", "8 heads", "64 heads"])
@pytest.mark.parametrize("tiles", [True, False], ids=["tiled", "not tiled"])
def test_only_attention_that_cannot_be_tiled_bounds_a_chunk(heads, tiles):
    score_bytes, budget, length = 6 * heads, 2**28, 10_000
    limits = Limits(8, 1000, 1000, score_bytes=score_bytes, attends_by_block=tiles)
    simulation = Simulation(lambda tokens, _: 0.01 + tokens * 1e-4, limits, budget)
    prompt = simulation.add([1] * length)
    while prompt.num_to_prefill:
        start = prompt.num_computed
        simulation.step()
        output = simulation.outputs[-1]
        scores = score_bytes * (prompt.num_computed - start) * prompt.num_computed
        if tiles:
            scores = min(scores, output.max_score_bytes)
        assert scores + output.spare_bytes + length * 1000 <= budget + BASE_SCORE_BYTES
    assert (simulation.chunk_sizes[-2] == MAX_TOKENS) == (tiles or heads == 0)


class TestDraftWidths:
    PROMPT = tuple(range(1000))

    def usual_width(self, seconds, rows=1, prompt=PROMPT, widths=WIDTHS, simulation=None):
        simulation = simulation or Simulation(seconds, widths=widths)
        sequences = [simulation.add([row + 10**5, *prompt]) for row in range(rows)]
        simulation.run_until(sequences[0], 900)
        for sequence in sequences:
            sequence.finished = True
        return statistics.mode(output.drafts.size for output in simulation.outputs[-30:]) / rows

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
