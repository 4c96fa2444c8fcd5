"""The logits processors, against plain loops over their definitions."""

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.engine.sampling.processor import LogitsProcessor
from mlxserve.engine.sequence import Sequence
from mlxserve.protocol.logits import Dry, LogitsOptions
from mlxserve.protocol.request import Sampling
from tests.support.engine import Rig, reply, tokens

VOCABULARY = 70
BANNED = -5000
PENALTIES = Sampling(repetition_penalty=1.5, presence_penalty=0.7, frequency_penalty=0.3)


def windows(repetition, presence, frequency):
    return LogitsOptions(
        repetition_window=repetition, presence_window=presence, frequency_window=frequency
    )


CASES = {
    "no windows": {"sampling": PENALTIES},
    "windows": {"sampling": PENALTIES, "logits_options": windows(6, 2, 4)},
    "wide and closed windows": {"sampling": PENALTIES, "logits_options": windows(999, 0, 999)},
    "dry": {"logits_options": LogitsOptions(dry=Dry(0.8)), "dry_breakers": [3]},
    "dry in a window": {"logits_options": LogitsOptions(dry=Dry(2.0, 1.2, 1, window=9))},
    "dry with a penalty": {"sampling": PENALTIES, "logits_options": LogitsOptions(dry=Dry(1.0))},
    "typical": {"logits_options": LogitsOptions(typical_p=0.4)},
    "typical of top-k": {
        "sampling": Sampling(top_k=2),
        "logits_options": LogitsOptions(typical_p=0.5),
    },
    "xtc": {
        "sampling": Sampling(min_p=0.05),
        "logits_options": LogitsOptions(xtc_probability=1, xtc_threshold=0.07),
        "end_tokens": frozenset(range(20)),
    },
    "allowed": {"logits_options": LogitsOptions(allowed_tokens=(1, 9)), "logit_bias": {9: 2.0}},
    "bad words": {"bad_words": [[5], [0, 1], [2, 1], [1, 2, 0]]},
    "min tokens": {"min_tokens": 6, "end_tokens": frozenset({4, 8})},
}


def recent(items, window):
    return items if window is None else items[max(len(items) - window, 0) :]


def expected(sequence, generated, logits):
    """One draw's logits, with minus infinity for a token that is ruled out."""
    sampling, options, logits = sequence.sampling, sequence.logits_options, logits.astype(float)
    everything = sequence.tokens[: sequence.prompt_length] + generated
    for token in set(recent(everything, options.repetition_window)):
        logits[token] *= sampling.repetition_penalty ** -np.sign(logits[token])
    for token in set(recent(generated, options.presence_window)):
        logits[token] -= sampling.presence_penalty
    for token in recent(generated, options.frequency_window):
        logits[token] -= sampling.frequency_penalty
    if dry := options.dry:
        for token, length in runs(recent(everything, dry.window), sequence.dry_breakers).items():
            if length >= dry.allowed_length and token not in sequence.dry_breakers:
                logits[token] -= dry.multiplier * dry.base ** (length - dry.allowed_length)
    for token, amount in sequence.logit_bias.items():
        logits[token] += amount

    cut = set(range(VOCABULARY)) - set(options.allowed_tokens or range(VOCABULARY))
    cut |= {last for *start, last in sequence.bad_words if recent(generated, len(start)) == start}
    cut |= sequence.end_tokens if len(generated) < sequence.min_tokens else set()
    if options.typical_p is not None:
        cut |= set(range(VOCABULARY)) - typical(logits, options.typical_p, sampling.top_k)
    if options.xtc_probability:
        weights = np.exp(logits - logits.max())
        weights[weights < sampling.min_p] = 0
        top = [
            t for t in np.argsort(-logits) if weights[t] / weights.sum() >= options.xtc_threshold
        ]
        cut |= (set(top[:-1]) - sequence.end_tokens) | set(np.flatnonzero(weights == 0))
    logits[list(cut)] = -np.inf
    return logits


def runs(seen, breakers):
    """For each token, the longest run that ends both the text and what came before that token."""
    longest = {}
    for at, token in enumerate(seen):
        length = 0
        while length < at and seen[at - 1 - length] == seen[-1 - length] not in breakers:
            length += 1
        longest[token] = max(longest.get(token, 0), length)
    return longest


def typical(logits, share, top_k):
    candidates = np.argsort(-logits)[: top_k or None]
    probabilities = np.exp(logits[candidates]) / np.exp(logits[candidates]).sum()
    entropy = -(probabilities * np.log(probabilities)).sum()
    order = np.argsort(np.abs(-np.log(probabilities) - entropy))
    return set(candidates[order[: np.searchsorted(probabilities[order].cumsum(), share) + 1]])


@pytest.mark.parametrize("case", CASES)
def test_each_draw_of_a_step_follows_the_definition(case):
    random = np.random.default_rng(0)
    sequence = Sequence(tokens=random.integers(4, size=12).tolist(), max_tokens=99, **CASES[case])
    processor, generated, changed = LogitsProcessor(sequence, VOCABULARY), [], False
    for width in [3, 0, 0, 1, 4, 0, 2] * 4:
        drafts = random.integers(4, size=width).tolist()
        logits = random.normal(0, 2, (width + 1, VOCABULARY)).astype(np.float32)
        found = np.array(processor.apply(mx.array(logits), drafts, len(generated)))
        found[found < BANNED] = -np.inf
        for ahead, row in enumerate(logits):
            right = expected(sequence, generated + drafts[:ahead], row)
            np.testing.assert_allclose(found[ahead], right, atol=1e-4)
        changed |= not np.allclose(found, logits)
        accepted = [*drafts[: width // 2], int(random.integers(4))]
        processor.append(mx.array(accepted))
        generated += accepted
    assert changed


def test_xtc_applies_as_often_as_asked():
    options = LogitsOptions(xtc_probability=0.25)
    processor = LogitsProcessor(Sequence(tokens=[0], max_tokens=1, logits_options=options), 2)
    logits = processor.apply(mx.tile(mx.array([1.0, 0.0]), (1000, 1)), [0] * 999, 0)
    assert 200 < mx.isinf(logits[:, 0]).sum().item() < 300


@pytest.mark.parametrize(
    "options", [LogitsOptions(typical_p=0.1), LogitsOptions(xtc_probability=1, xtc_threshold=0)]
)
def test_a_filter_leaves_a_token_that_the_grammar_allows(options):
    processor = LogitsProcessor(Sequence(tokens=[0], max_tokens=1, logits_options=options), 4)
    logits = processor.apply(mx.array([[-mx.inf, 1.0, -mx.inf, 0.5]]), [], 0)
    assert mx.isfinite(logits).sum().item() == 1


def test_a_window_alone_costs_nothing():
    sequence = Sequence(tokens=[0], max_tokens=1, logits_options=windows(64, 64, 64))
    assert not LogitsProcessor.wanted_by(sequence)


def test_a_batch_and_drafts_change_no_reply(models):
    each = [
        LogitsOptions(dry=Dry(0.8), allowed_tokens=(1, 2, 3)),
        LogitsOptions(xtc_probability=0.5, allowed_tokens=(1, 2, 3)),
        LogitsOptions(typical_p=0.5, allowed_tokens=(1, 2, 3), repetition_window=2),
        LogitsOptions(),
    ]

    def add(rig, row):
        sequence = rig.add([*tokens(10, row), 1, 2, 3], 40, row, repetition_penalty=1.3)
        sequence.logits_options = each[row]
        return sequence

    plain, drafting = Rig(models / "llama"), Rig(models / "llama", widths=[1, 1, 4])
    together = [add(drafting, row) for row in range(len(each))]
    drafting.drain()
    for row, sequence in enumerate(together):
        alone = add(plain, row)
        plain.drain()
        assert reply(sequence) == reply(alone)
    assert all(0 < sequence.accepted < sequence.drafted for sequence in together[:3])
