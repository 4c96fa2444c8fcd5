import numpy as np
import pytest

from mlxserve.engine import prefill_budget
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode import costs, replies
from mlxserve.engine.spec_decode.acceptance import RatesByConfidence
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.ngram import NgramMatcher, NgramProposer, initial_rates
from mlxserve.engine.spec_decode.policy import PLAIN, Speculator
from mlxserve.protocol.request import Sampling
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
        return wrong[sequence.num_generated :][:count]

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
    assert later.num_cached >= len(sequences[0].tokens) - 1 and rig.error(later) < TOLERANCE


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
    assert sequences[-1].num_cached == sequences[-1].prompt_length - 1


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


def matcher_after(earlier):
    matcher = NgramMatcher(earlier[:-1], initial_rates())
    matcher.observe(earlier[-1])
    return matcher


class TestNgramMatcher:
    def test_the_longest_and_then_the_latest_match_wins(self):
        assert matcher_after([1, 2, 3, 4, 9, 2, 5, 1, 2]).propose(2) == [3, 4]
        assert matcher_after([2, 3, 9, 2, 5, 1, 2]).propose(2) == [5, 1]
        assert matcher_after([1, 2, 3]).propose(2) == []

    def test_a_loop_goes_on_and_any_token_id_works(self):
        assert matcher_after([0xD800, 250_000, 0xD800]).propose(3) == [250_000, 0xD800, 250_000]

    def test_it_finds_its_place_again_after_a_rename(self):
        proposer = matcher_after([*range(30), 99])
        for token in [*range(12), 77, 13]:
            proposer.observe(token)
        assert proposer.propose(3) == [14, 15, 16]


class TestEarlierReplies:
    ANSWER = tuple(range(100, 140))

    def say(self, proposer, said, prompt=(1,), **options):
        """What is drafted for a new sequence that has said these tokens."""
        sequence = Sequence(tokens=list(prompt), max_tokens=10**6, **options)
        for token in said:
            sequence.tokens.append(token)
            proposer.observe(sequence, token)
        (drafts,) = proposer.propose([sequence], [3])
        proposer.forget(sequence)
        return drafts

    @pytest.fixture
    def proposer(self):
        proposer = NgramProposer(replies.ReplyIndex())
        self.say(proposer, self.ANSWER)
        return proposer

    def test_a_reply_is_found_from_its_middle_and_again_after_a_change(self, proposer):
        assert self.say(proposer, [7, 110, 111]) == [112, 113, 114]
        assert self.say(proposer, [*self.ANSWER[:20], 7, 121, 122]) == [123, 124, 125]
        assert self.say(proposer, self.ANSWER[:-1]) == [139]
        assert self.say(proposer, self.ANSWER) == []

    def test_the_longer_match_wins_and_of_equals_the_sequences_own(self, proposer):
        assert self.say(proposer, [110, 111], prompt=[110, 111, 5, 6]) == [5, 6, 110]
        assert self.say(proposer, [108, 109, 110, 111], prompt=[110, 111, 5]) == [112, 113, 114]

    @pytest.mark.parametrize("options", [{"salt": "other"}, {"reads_cache": False}], ids=str)
    def test_nothing_crosses_a_salt_even_if_every_hash_collides(self, options, monkeypatch):
        monkeypatch.setattr(replies, "_slot", lambda scope, tokens: ord(tokens[-1]))
        proposer = NgramProposer(replies.ReplyIndex())
        self.say(proposer, self.ANSWER)
        assert self.say(proposer, [110, 111], **options) == []
        self.say(proposer, [200, 201, 202], **options)
        assert self.say(proposer, [200, 201]) == []
        assert self.say(proposer, [120, 121]) == [122, 123, 124]

    def test_a_prompt_is_not_indexed(self, proposer):
        self.say(proposer, [7], prompt=range(200, 220))
        assert self.say(proposer, [205, 206]) == []

    def test_the_oldest_reply_goes_when_the_index_is_full(self, monkeypatch):
        monkeypatch.setattr(replies, "MAX_TOKENS", 500)
        proposer = NgramProposer(replies.ReplyIndex())
        for first in range(1000, 1600, 100):
            self.say(proposer, range(first, first + 40))
        assert self.say(proposer, [1000, 1001]) == []
        assert self.say(proposer, [1500, 1501]) == [1502, 1503, 1504]
        # One that is longer than the whole index only stops being added to.
        self.say(proposer, range(2000, 3000))
        self.say(proposer, self.ANSWER)
        assert self.say(proposer, [110, 111]) == [112, 113, 114]

    @pytest.mark.parametrize("family", ["llama", "qwen3.5"])
    def test_the_engine_drafts_another_conversations_reply(self, models, family):
        rig = Rig(models / family, widths=[8])
        first, other_salt, second = (
            rig.run(tokens(20), 40, seed=1, salt=salt, temperature=1) for salt in ("a", "b", "a")
        )
        assert reply(first) == reply(other_salt) == reply(second)
        assert other_salt.accepted == first.accepted < 10 and second.accepted > 30


class TestCuttingADraft:
    def teach(self, rates, sequence, right_if):
        """Drafts of one token, of which those with this confidence are right."""
        for confidence in [0.05, 0.95] * 50:
            rates.cut(sequence, [1], [confidence])
            rates.observe(sequence, int(confidence == right_if))

    def test_it_ends_where_the_drafter_has_been_wrong_when_as_unsure(self):
        rates = RatesByConfidence()
        greedy = Sequence(tokens=[0], max_tokens=9, sampling=Sampling(temperature=0))
        self.teach(rates, greedy, right_if=0.95)
        assert rates.cut(greedy, [1, 2, 3, 4], [0.95, 0.95, 0.05, 0.95]) == [1, 2]
        assert rates.cut(greedy, [1, 2], [0.05, 0.95]) == [1]
        # A sampled token can be unlikely and still agree, since both draw with the same noise.
        sampled = Sequence(tokens=[0], max_tokens=9, sampling=Sampling(temperature=1))
        self.teach(rates, sampled, right_if=0.05)
        assert rates.cut(sampled, [1, 2, 3], [0.05] * 3) == [1, 2, 3]

    def test_tokens_that_were_cut_are_still_checked(self):
        rates, sequence = RatesByConfidence(), Sequence(tokens=[0], max_tokens=9)
        self.teach(rates, sequence, right_if=0.95)
        lengths = []
        for _ in range(20):
            lengths.append(len(rates.cut(sequence, [1, 2], [0.95, 0.05])))
            rates.observe(sequence, 1)
            rates.observe(sequence, 2)
        assert (lengths[0], lengths[-1]) == (1, 2)


class NoNetwork(Drafter):
    new_caches = extend = draft = None


class TestThePlan:
    """On simulated devices, whose steps cost what the test says."""

    COPYING = tuple(range(1000))
    PROSE = tokens(1000)

    def speed(self, texts, cost, plans=None, **options):
        """Each row's tokens for each unit of time until it has 900, where plain steps give 1.

        `cost` is given the mean number of tokens for a row.
        """
        speculator, spent, speeds = Speculator(costs.WIDTHS, **options), 0, {}
        rows = {Sequence(tokens=list(self.COPYING), max_tokens=900): text for text in texts}
        while running := [sequence for sequence in rows if sequence not in speeds]:
            plan = speculator.plan(running)
            if plans is not None:
                plans.append([plan.width_of(sequence) for sequence in running])
            spent += (seconds := 1 if plan is PLAIN else cost(plan.size / len(running)))
            for sequence in running:
                (drafts,) = speculator.ngram.propose([sequence], [plan.width_of(sequence) - 1])
                for draft in [*drafts, None]:
                    sequence.tokens.append(token := rows[sequence][sequence.num_generated])
                    sequence.num_computed = len(sequence.tokens) - 1
                    speculator.observe(sequence, token)
                    if token != draft:
                        break
                    sequence.accepted += 1
                if sequence.is_done:
                    speeds[sequence] = sequence.num_generated / spent
            speculator.record(running, plan, seconds)
        return [speeds[sequence] for sequence in rows]

    def test_it_drafts_far_where_width_is_cheap(self):
        assert self.speed([self.COPYING], lambda width: 1 + width / 32)[0] > 10

    @pytest.mark.parametrize("text", [COPYING, PROSE], ids=["copying", "prose"])
    def test_it_stops_where_width_costs_more_than_it_gains(self, text):
        assert self.speed([text], lambda width: 1.5 * width)[0] > 0.9

    def test_a_row_with_nothing_to_copy_does_not_pay_for_its_neighbour(self):
        assert self.speed([self.COPYING, self.PROSE], lambda width: 1.8)[1] > 0.95

    def test_one_row_copies_far_while_its_neighbours_draft_little(self):
        plans = []
        speeds = self.speed([self.COPYING, *[self.PROSE] * 3], lambda width: 1 + width / 50, plans)
        assert speeds[0] > 15 and min(speeds) > 0.97
        copying, *others = plans[25]
        assert copying >= 29 and max(others) <= 3

    def test_it_copies_less_far_where_its_neighbours_would_pay_more(self):
        plans = []
        self.speed([self.COPYING, *[self.PROSE] * 3], lambda width: 1 + (width - 1) / 5, plans)
        assert 4 <= plans[60][0] <= 9

    def test_where_rows_are_padded_a_draft_costs_as_much_as_one_for_each_row(self):
        plans, texts = [], [self.COPYING, *[self.PROSE] * 3]
        self.speed(texts, lambda width: 1 + (width - 1) / 5, plans, pads_rows=True)
        assert {widths[0] for widths in plans[60:100]} == {1}

    def test_each_row_gets_the_proposer_that_suits_it(self):
        drafter = NoNetwork(vocabulary=100)
        speculator = Speculator(costs.WIDTHS, drafter)
        copying = Sequence(tokens=list(self.COPYING), max_tokens=10**6)
        prose = Sequence(tokens=[0], max_tokens=10**6)
        rows = [copying, prose]
        for token in range(40):
            for sequence in rows:
                sequence.tokens.append(token + 1)
                speculator.observe(sequence, token + 1)
        speculator.record(rows, PLAIN, 1)
        for _ in range(12):
            plan = speculator.plan(rows)
            prose.accepted += min(plan.width_of(prose) - 1, 1)
            speculator.record(rows, plan, 1 + plan.size / 100)
        assert plan.rows[copying].proposer is speculator.ngram and plan.width_of(copying) > 20
        assert plan.rows[prose].proposer is drafter and plan.width_of(prose) < 6

    def test_a_batch_loses_little_in_finding_that_every_width_is_too_expensive(self):
        speculator, spent = Speculator(costs.WIDTHS, NoNetwork(vocabulary=100)), 0
        rows = [Sequence(tokens=[0], max_tokens=10**6) for _ in range(4)]
        for step in range(50):
            plan = speculator.plan(rows)
            spent += (seconds := 1 + 0.7 * sum(plan.width_of(row) - 1 for row in rows) / 4)
            for row, sequence in enumerate(rows):
                accepted = int(sequence in plan.rows and (row + step) % 2)
                sequence.drafted += plan.width_of(sequence) - 1
                sequence.accepted += accepted
                for _ in range(1 + accepted):
                    sequence.tokens.append(len(sequence.tokens))
                    speculator.observe(sequence, sequence.tokens[-1])
            speculator.record(rows, plan, seconds)
        assert all(row.drafted and row.num_generated / spent > 0.95 for row in rows)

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
            widths.append(plan.width_of(sequence))
            sequence.drafted += widths[-1] - 1
            sequence.tokens.append(token)
            speculator.observe(sequence, token)
            speculator.record([sequence], plan, 1 + 0.1 * (widths[-1] - 1))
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


def test_a_machine_that_slows_down_while_drafting_does_not_make_drafts_seem_expensive():
    table = costs.StepCosts()
    table.record_plain(1.0)
    for _ in range(5):
        table.record(True, 2, 2.4)
    assert table.of(True)[2] == 2.4
    for _ in range(3):
        table.record_plain(2.0)
    assert table.of(True)[2] == 1.2
