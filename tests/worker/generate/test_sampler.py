import mlx.core as mx
import numpy as np
import pytest

from mlxserve.core.request import Sampling
from mlxserve.worker.generate.sampling.sampler import Draw, largest, sample
from tests.support import reference
from tests.support.engine import Rig, reply, tokens

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
DRAWS = 4000

# Each with the weights that the five tokens should be left with.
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


def assert_drawn_from(drawn, weights):
    expected = np.array(weights) / np.sum(weights)
    seen = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert np.all(np.abs(seen - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(drawn)))


def draw(settings):
    rows = [Draw(each, seed, 0) for seed, each in enumerate(settings)]
    return np.array(sample(mx.tile(mx.array(np.log(SHARES)), (len(rows), 1)), rows))


@pytest.mark.parametrize(("sampling", "weights"), CASES)
def test_the_distribution(sampling, weights):
    assert_drawn_from(draw([sampling] * DRAWS), weights)


def test_each_row_of_a_batch_keeps_its_own_settings():
    drawn = draw([sampling for sampling, _ in CASES] * DRAWS)
    for row, (_, weights) in enumerate(CASES):
        assert_drawn_from(drawn[row :: len(CASES)], weights)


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
def test_penalties_follow_their_definitions(models, options):
    rig, prompt = Rig(models / "llama"), tokens(80)
    said = reply(rig.run(prompt, 60, temperature=0, **options))
    assert said != reply(rig.run(prompt, 60, temperature=0))

    model = reference.plain_model(models / "llama")
    rows = np.array(model(mx.array([prompt + said]))[0, len(prompt) - 1 : -1])
    for position, logits in enumerate(rows):
        counts = np.bincount(said[:position], minlength=len(logits))
        for token in {*prompt, *said[:position]}:
            logits[token] *= options.get("repetition_penalty", 1) ** -np.sign(logits[token])
        logits -= options.get("presence_penalty", 0) * (counts > 0)
        logits -= options.get("frequency_penalty", 0) * counts
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        assert said[position] == logits.argmax()


def test_no_setting_lands_on_a_neighbour_as_rows_come_and_go(models):
    crowd = [
        {"max_tokens": 6, "logit_bias": {65: 100}},
        {"max_tokens": 40, "seed": 1},
        {"max_tokens": 12, "seed": 2, "frequency_penalty": -2},
        {"max_tokens": 30, "temperature": 0},
        {"max_tokens": 9, "seed": 3, "top_k": 3, "repetition_penalty": 3},
        {"max_tokens": 25, "seed": 4, "presence_penalty": 2, "top_p": 0.4},
    ]
    rig = Rig(models / "llama")
    alone = [reply(rig.run(tokens(30 - 4 * row, row), **each)) for row, each in enumerate(crowd)]
    together = []
    for row, each in enumerate(crowd):
        together.append(rig.add(tokens(30 - 4 * row, row), **each))
        rig.step(4)
    rig.drain()
    assert [reply(each) for each in together] == alone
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
