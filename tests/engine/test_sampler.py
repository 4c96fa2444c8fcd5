"""The sampler's distributions and seeds, and the logits processors."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.engine.sampling import sampler
from mlxserve.engine.sampling.sampler import Draw, largest, sample
from mlxserve.protocol.request import Sampling
from tests.support import reference
from tests.support.engine import Rig, reply, tokens

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
DRAWS = 4000

# Settings, and the weights that they should leave the five tokens with.
CASES = [
    (Sampling(), SHARES),
    (Sampling(temperature=0), [0, 1, 0, 0, 0]),
    (Sampling(temperature=0.5), SHARES**2),
    (Sampling(top_k=2), [0, 0.4, 0, 0.25, 0]),
    (Sampling(top_k=99), SHARES),
    (Sampling(top_p=0.7), [0, 0.4, 0, 0.25, 0.2]),
    (Sampling(top_p=0), [0, 1, 0, 0, 0]),
    (Sampling(min_p=0.2), [0, 0.4, 0.1, 0.25, 0.2]),
    (Sampling(min_p=1), [0, 1, 0, 0, 0]),
    # Top-p is a share of what top-k leaves.
    (Sampling(top_k=3, top_p=0.7), [0, 0.4, 0, 0.25, 0]),
    # And it is taken after the temperature.
    (Sampling(temperature=0.5, top_p=0.7), [0, 0.4**2, 0, 0.25**2, 0]),
]

# Settings, and the tokens that release e38d003 drew with them from the same logits and seeds.
RELEASED = [
    (Sampling(), [24, 1649, 614, 3652, 2595, 36, 3922, 715]),
    (Sampling(temperature=0.7, top_p=0.95), [3447, 1649, 614, 408, 1188, 4576, 3922, 4012]),
    (Sampling(top_p=0.9), [24, 1649, 614, 3652, 2437, 36, 3922, 715]),
    (Sampling(top_p=0.5), [24, 3693, 1517, 3652, 2437, 4557, 3922, 1059]),
    (Sampling(top_p=0.05), [3118, 1982, 887, 462, 1788, 465, 3384, 945]),
    (Sampling(top_k=20, top_p=0.8), [3447, 4601, 887, 408, 1788, 4576, 3922, 1695]),
    (Sampling(min_p=0.05, top_p=0.6), [465, 1649, 614, 408, 1188, 4576, 3922, 4228]),
    (Sampling(temperature=0), [3118, 1982, 887, 462, 1788, 1840, 3384, 1774]),
]


@pytest.fixture(params=[False, True], ids=["uncompiled", "compiled"])
def either_way(request, monkeypatch):
    """Runs a test with the sampler as a CPU has it, and as a GPU has it."""
    monkeypatch.setattr(sampler, "compiles", lambda: request.param)


def assert_drawn_from(drawn, weights):
    expected = np.array(weights) / np.sum(weights)
    seen = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert np.all(np.abs(seen - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(drawn)))


def draw(settings):
    rows = [Draw(sampling, seed, 0) for seed, sampling in enumerate(settings)]
    return np.array(sample(mx.tile(mx.array(np.log(SHARES)), (len(rows), 1)), rows))


@pytest.mark.parametrize(("sampling", "weights"), CASES)
def test_the_distribution(sampling, weights):
    assert_drawn_from(draw([sampling] * DRAWS), weights)


def test_each_row_of_a_batch_keeps_its_own_settings():
    drawn = draw([sampling for sampling, _ in CASES] * DRAWS)
    for row, (_, weights) in enumerate(CASES):
        assert_drawn_from(drawn[row :: len(CASES)], weights)


@pytest.mark.usefixtures("either_way")
def test_seeds_give_the_tokens_of_the_last_release_alone_and_in_any_batch():
    # An odd number of columns, the last of them partly padding.
    logits = mx.array(np.random.RandomState(0).normal(0, 2, (8, 5300)).astype(np.float32))
    mixed = []
    for sampling, released in RELEASED:
        draws = [Draw(sampling, 7 ** (3 * row), 100 * row) for row in range(8)]
        assert [sample(logits[row : row + 1], [draws[row]]).item() for row in range(8)] == released
        assert sample(logits, draws).tolist() == released
        mixed += draws
    together = sample(mx.tile(logits, (len(RELEASED), 1)), mixed)
    assert together.reshape(-1, 8).tolist() == [released for _, released in RELEASED]


def test_new_batch_sizes_and_settings_take_few_traces(monkeypatch):
    monkeypatch.setattr(sampler, "compiles", lambda: True)

    def build(rows):
        sampling = Sampling(temperature=1 / rows, top_p=0.9 + rows / 1000)
        sample(mx.zeros((rows, 7000)), [Draw(sampling, rows, row) for row in range(rows)])

    build(1)
    # A compiled function's Python runs only while it is being traced.
    spies = {
        name: mock.Mock(wraps=getattr(mx, name)) for name in ("power", "sign", "minimum", "vmap")
    }
    with mock.patch.multiple(mx, **spies):
        for rows in range(2, 65):
            build(rows)
    # Only the noise is traced again, for 16, 32, 64, 128 and 256 keys.
    assert [spy.call_count for spy in spies.values()] == [0, 0, 0, 5]


def test_one_seed_draws_afresh_at_each_position():
    rows = [Draw(Sampling(), 7, at) for at in range(DRAWS)]
    assert_drawn_from(np.array(sample(mx.tile(mx.array(np.log(SHARES)), (DRAWS, 1)), rows)), SHARES)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 2.0},
        {"frequency_penalty": -0.4, "logit_bias": {7: 2.5, 9: 2.0}},
    ],
)
def test_logits_processors_follow_their_definitions(models, options):
    rig, prompt = Rig(models / "llama"), tokens(80)
    generated = reply(rig.run(prompt, 60, temperature=0, **options))
    assert generated != reply(rig.run(prompt, 60, temperature=0))

    model = reference.plain_model(models / "llama")
    rows = np.array(model(mx.array([prompt + generated]))[0, len(prompt) - 1 : -1])
    for position, logits in enumerate(rows):
        counts = np.bincount(generated[:position], minlength=len(logits))
        for token in {*prompt, *generated[:position]}:
            logits[token] *= options.get("repetition_penalty", 1) ** -np.sign(logits[token])
        logits -= options.get("presence_penalty", 0) * (counts > 0)
        logits -= options.get("frequency_penalty", 0) * counts
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        assert generated[position] == logits.argmax()


def test_settings_stay_with_their_rows_as_the_batch_changes(models):
    requests = [
        {"max_tokens": 6, "logit_bias": {65: 100}},
        {"max_tokens": 40, "seed": 1},
        {"max_tokens": 12, "seed": 2, "frequency_penalty": -2},
        {"max_tokens": 30, "temperature": 0},
        {"max_tokens": 9, "seed": 3, "top_k": 3, "repetition_penalty": 3},
        {"max_tokens": 25, "seed": 4, "presence_penalty": 2, "top_p": 0.4},
    ]
    rig = Rig(models / "llama")
    alone = [
        reply(rig.run(tokens(30 - 4 * row, row), **options)) for row, options in enumerate(requests)
    ]
    together = []
    for row, options in enumerate(requests):
        together.append(rig.add(tokens(30 - 4 * row, row), **options))
        rig.step(4)
    rig.drain()
    assert [reply(sequence) for sequence in together] == alone
    assert alone[0] == [65] * 6


@pytest.mark.parametrize("sampling", [Sampling(top_p=0.9), Sampling(top_p=0.3), Sampling(top_k=12)])
def test_a_vocabulary_of_many_columns_against_a_sort(sampling):
    logits = np.random.default_rng(0).normal(0, 3, 1500).astype(np.float32)
    order = np.argsort(-logits)
    ranked = np.exp(logits[order]) / np.exp(logits).sum()
    kept = ranked[: sampling.top_k or np.searchsorted(ranked.cumsum(), sampling.top_p) + 1]
    rows = [Draw(sampling, seed, 3) for seed in range(DRAWS)]
    drawn = np.array(sample(mx.tile(mx.array(logits), (DRAWS, 1)), rows))
    seen, expected = np.bincount(drawn, minlength=1500)[order], DRAWS * kept / kept.sum()
    assert not seen[len(kept) :].any()
    chi_squared = ((seen[: len(kept)] - expected) ** 2 / expected).sum()
    assert chi_squared < len(kept) + 4 * np.sqrt(2 * len(kept))


@pytest.mark.parametrize("count", [1, 20, 40])
def test_the_largest_are_found_even_when_they_share_a_group(count):
    values = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    values[1, ::32] += 10
    indexes, _ = largest(mx.array(values), count)
    assert np.array_equal(np.sort(indexes), np.sort(np.argsort(-values)[:, :count]))
