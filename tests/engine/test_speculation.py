import numpy as np
import pytest

from mlxserve.engine import prefill_budget
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode import costs
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.ngram import NgramMatcher, initial_rates
from mlxserve.engine.spec_decode.policy import PLAIN, Speculator
from tests.support import reference
from tests.support.checkpoints import FAMILIES
from tests.support.engine import Rig, reply, text_model, tokens
from tests.support.reference import TOLERANCE

CROWD = [
    {"temperature": 0},
    {"seed": 1, "top_p": 0.8},
    {"seed": 2, "frequency_penalty": 1.5, "repetition_penalty": 1.3},
    {"seed": 3, "top_k": 5, "logit_bias": {7: 3}},
]
LENGTH = 40


def crowd(rig):
    sequences = []
    for row, options in enumerate(CROWD):
        sequences.append(rig.add(tokens(9 + 13 * row, row), LENGTH - 5 * row, **options))
        rig.step(2)
    return sequences


def plain(folder, **options):
    rig = Rig(folder, **options)
    sequences = crowd(rig)
    rig.drain()
    return list(map(reply, sequences))


def propose_partly_right(rig, answers):
    """Each row's drafts are right up to a place of their own, so that rows rewind unequally."""

    def propose(sequence, count):
        row = (sequence.prompt_length - 9) // 13
        ahead = enumerate(answers[row], start=1)
        wrong = [(token + 1) % 256 if at % (3 + 2 * row) == 0 else token for at, token in ahead]
        return wrong[sequence.generated :][:count]

    rig.speculator.ngram.continuation = propose


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_change_no_answer_and_no_log_probability(models, family):
    expected = plain(models / family)
    rig = Rig(models / family, widths=[4, 1, 1, 8, 2, 1, 24])
    propose_partly_right(rig, expected)
    sequences = crowd(rig)
    rig.drain()
    assert list(map(reply, sequences)) == expected
    assert sum(0 < sequence.accepted < sequence.drafted for sequence in sequences) > 2
    assert rig.error(*sequences) < TOLERANCE
    # And what was rewound is what the prefix cache keeps.
    later = rig.run([*sequences[0].tokens, 1, 2])
    assert later.cached >= len(sequences[0].tokens) - 1 and rig.error(later) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "draft"), [("qwen3.5", "qwen3.5"), ("gemma3", "gemma3"), ("llama", "qwen3.5")]
)
def test_a_draft_model(models, family, draft):
    widths = [3, 1, 1, 1, 1, 6]
    rig = Rig(models / family, widths=widths, draft=text_model(models / draft))
    for _ in ("cold", "from the prefix cache"):
        sequences = crowd(rig)
        rig.drain()
        assert list(map(reply, sequences)) == plain(models / family)
        # A model that drafts for itself is always right, if its own cache is.
        assert sequences[1].drafted
        assert (sequences[1].accepted == sequences[1].drafted) == (family == draft)
    assert sequences[-1].cached == sequences[-1].prompt_length - 1


def test_speculation_keeps_the_distribution(models, monkeypatch):
    """Of the third token, after drafts that are always the likeliest token, right or wrong."""
    prompt, count, bias = tokens(6), 600, dict.fromkeys(range(3), 30.0)
    rig = Rig(models / "llama", max_batch=100, widths=[3])
    rig.speculator.ngram.continuation = lambda sequence, count: [0] * count
    # So that each hundred start together.
    monkeypatch.setattr(prefill_budget, "SHARED_SECONDS", 1000)
    sequences = []
    for first in range(0, count, 100):
        sequences += [rig.add(prompt, 4, seed=first + n, logit_bias=bias) for n in range(100)]
        rig.drain()
    assert (
        0
        < sum(sequence.accepted for sequence in sequences)
        < sum(sequence.drafted for sequence in sequences)
    )

    expected = np.zeros((3, 3, 3))
    for first, second in np.ndindex(3, 3):
        rows = np.exp(reference.logprobs(models / "llama", prompt, [first, second, 0])[:, :3])
        rows /= rows.sum(axis=1, keepdims=True)
        expected[first, second] = count * rows[0, first] * rows[1, second] * rows[2]
    seen = np.zeros_like(expected)
    for sequence in sequences:
        seen[tuple(reply(sequence)[:3])] += 1
    # Chi-squared with 26 degrees of freedom passes this once in a thousand times.
    assert ((seen - expected) ** 2 / expected).sum() < 54


class TestNgramMatcher:
    def test_the_longest_and_then_the_latest_match_wins(self):
        assert NgramMatcher([1, 2, 3, 4, 9, 2, 5, 1, 2], initial_rates()).propose(2) == [3, 4]
        assert NgramMatcher([2, 3, 9, 2, 5, 1, 2], initial_rates()).propose(2) == [5, 1]
        assert NgramMatcher([1, 2, 3], initial_rates()).propose(2) == []

    def test_a_loop_goes_on_and_any_token_id_works(self):
        assert NgramMatcher([0xD800, 250_000, 0xD800], initial_rates()).propose(3) == [
            250_000,
            0xD800,
            250_000,
        ]

    def test_it_finds_its_place_again_after_a_rename(self):
        proposer = NgramMatcher([*range(30), 99], initial_rates())
        for token in [*range(12), 77, 13]:
            proposer.observe(token)
        assert proposer.propose(3) == [14, 15, 16]


class NoNetwork(Drafter):
    new_caches = extend = draft = None


class TestThePlan:
    """On simulated devices, whose steps cost what the test says."""

    COPYING = tuple(range(1000))
    PROSE = tokens(1000)

    def speed(self, texts, cost):
        """Each row's tokens for each unit of time, where plain steps give 1."""
        speculator, spent = Speculator(costs.WIDTHS), 0
        rows = [Sequence(tokens=list(self.COPYING), max_tokens=10**6, computed=999) for _ in texts]
        while max(sequence.generated for sequence in rows) < 900:
            plan = speculator.plan(rows)
            spent += (seconds := 1 if plan is PLAIN else cost(plan.width))
            for sequence, text in zip(rows, texts, strict=True):
                drafts = (
                    plan.proposer.propose([sequence], plan.width - 1)[0] if plan.proposer else []
                )
                for draft in [*drafts, None]:
                    sequence.tokens.append(token := text[sequence.generated])
                    speculator.observe(sequence, token)
                    if token != draft:
                        break
                    sequence.accepted += 1
            speculator.record(rows, plan, seconds)
        return [sequence.generated / spent for sequence in rows]

    def test_it_drafts_far_where_width_is_cheap(self):
        assert self.speed([self.COPYING], lambda width: 1 + width / 32)[0] > 10

    @pytest.mark.parametrize("text", [COPYING, PROSE], ids=["copying", "prose"])
    def test_it_stops_where_width_costs_more_than_it_gains(self, text):
        assert self.speed([text], lambda width: 1.5 * width)[0] > 0.9

    def test_a_row_with_nothing_to_copy_does_not_pay_for_its_neighbour(self):
        assert self.speed([self.COPYING, self.PROSE], lambda width: 1.8)[1] > 0.95

    def test_a_batch_loses_little_in_finding_that_every_width_is_too_dear(self):
        speculator, spent = Speculator(costs.WIDTHS, NoNetwork(vocabulary=100)), 0
        rows = [Sequence(tokens=[0], max_tokens=10**6) for _ in range(4)]
        for step in range(50):
            plan = speculator.plan(rows)
            spent += (seconds := 1 + 0.7 * (plan.width - 1))
            for row, sequence in enumerate(rows):
                accepted = int(plan.width > 1 and (row + step) % 2)
                sequence.drafted += plan.width - 1
                sequence.accepted += accepted
                for _ in range(1 + accepted):
                    sequence.tokens.append(len(sequence.tokens))
                    speculator.observe(sequence, sequence.tokens[-1])
            speculator.record(rows, plan, seconds)
        assert all(row.drafted and row.generated / spent > 0.95 for row in rows)

    def test_a_kernel_that_compiles_does_not_keep_a_batch_from_drafting(self):
        compiled = set()

        def cost(width):
            is_first = width not in compiled
            compiled.add(width)
            return 1.1 + 20 * is_first

        assert min(self.speed([self.COPYING] * 4, cost)) > 3

    def test_a_drafter_that_is_always_wrong_is_given_up_early_in_the_first_reply(self):
        speculator, widths = Speculator(costs.WIDTHS, NoNetwork(vocabulary=100)), []
        sequence = Sequence(tokens=[0], max_tokens=10**6)
        for token in range(1, 100):
            plan = speculator.plan([sequence])
            widths.append(plan.width)
            sequence.drafted += plan.width - 1
            sequence.tokens.append(token)
            speculator.observe(sequence, token)
            speculator.record([sequence], plan, 1 + 0.1 * (plan.width - 1))
        assert max(widths[:10]) > 1 and set(widths[30:50]) == {1}

    def test_a_slow_measurement_is_forgotten(self):
        table = costs.StepCosts()
        table.record_plain(1)
        for _ in range(2):
            table.record(False, 2, 50)
        assert table.of(False)[2] == 50
        for _ in range(1024):
            table.record_plain(1)
        assert table.of(False)[2] < 2


def test_a_machine_that_slows_down_while_drafting_does_not_make_drafts_seem_dear():
    table = costs.StepCosts()
    table.record_plain(1.0)
    for _ in range(5):
        table.record(True, 2, 2.4)
    assert table.of(True)[2] == 2.4
    for _ in range(3):
        table.record_plain(2.0)
    assert table.of(True)[2] == 1.2
