"""Each key of a checkpoint's generation_config.json is applied, or named in the log."""

import itertools

import pytest

from mlxserve.api.dialects.openai.bodies import CompletionBody
from mlxserve.engine.sampling.processor import LogitsProcessor
from mlxserve.protocol.request import Constraint, Request, TokenPrompt
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.generate.input_processor import InputProcessor
from tests.support import checkpoints
from tests.support.checkpoints import write_json
from tests.support.engine import Rig, tokens

PROMPT = tokens(9)


@pytest.fixture
def generate(models, tmp_path):
    """A function that gives the greedy reply of a checkpoint with these keys."""
    folder = checkpoints.copy(models / "llama", tmp_path / "model")

    def prepare(keys, **options):
        (folder / "generation_config.json").unlink(missing_ok=True)
        write_json(folder / "generation_config.json", **{"do_sample": False} | keys)
        request = Request(prompts=[TokenPrompt(PROMPT)], **{"max_tokens": 12} | options)
        return InputProcessor(str(folder), Settings(), on_cpu=True).prepare(request, {})

    def run(keys, **options):
        output, engine = prepare(keys, **options), Rig(folder).engine
        (sequence,) = output.sequences
        engine.add(sequence)
        count = 0
        while not output.complete:
            for sampled in engine.step().sampled:
                output.process(sampled)
                count += 1
                if output.complete:
                    break
        return sequence.tokens[len(PROMPT) :][:count]

    run.prepare = prepare
    return run


def test_suppressed_tokens_never_come_unless_a_request_asks(generate):
    plain = generate({})
    keys = {"suppress_tokens": [plain[0], plain[3], 10**6]}
    assert not {plain[0], plain[3]} & set(generate(keys))
    assert generate(keys, logit_bias={plain[0]: 0})[0] == plain[0]


def test_begin_suppress_tokens_holds_for_the_first_token_alone(generate):
    reply = generate({"begin_suppress_tokens": [65], "sequence_bias": [[[65], 100.0]]})
    assert reply[0] != 65 and set(reply[1:]) == {65}


def test_runs_of_tokens_are_banned_and_biased(generate):
    plain = generate({})
    banned = generate({"bad_words_ids": [plain[:2]]})
    assert banned[0] == plain[0] and banned[1] != plain[1]
    assert generate({"sequence_bias": [[[plain[0], 65], 100.0]]})[:2] == [plain[0], 65]


def test_no_ngram_is_repeated_except_in_structured_output(generate):
    keys = {"sequence_bias": [[[65], 100.0]], "no_repeat_ngram_size": 2}
    pairs = list(itertools.pairwise(generate(keys)))
    assert (65, 65) in pairs and len(set(pairs)) == len(pairs)
    assert generate(keys, constraint=Constraint("regex", "regex", "[A-Z]+")) == [65] * 12


def test_stop_strings_and_min_new_tokens(generate):
    keys = {"sequence_bias": [[[65], 100.0]]}
    assert generate(keys | {"stop_strings": "AAA"}) == [65] * 3
    assert generate(keys | {"eos_token_id": 65}) == [65]
    assert len(generate(keys | {"eos_token_id": 65, "min_new_tokens": 4})) == 5
    assert len(generate(keys | {"eos_token_id": 65, "min_new_tokens": 40})) == 12


def test_typical_p_is_only_for_sampling(generate):
    for temperature, typical_p in (0, None), (0.7, 0.5):
        output = generate.prepare({"typical_p": 0.5}, sampling={"temperature": temperature})
        assert output.sequences[0].logits_options.typical_p == typical_p


def test_a_neutral_value_in_a_request_wins(generate):
    def sequence(**fields):
        request = CompletionBody(prompt="a", temperature=0.7, **fields).request()
        options = {name: getattr(request, name) for name in ("sampling", "logits_options")}
        keys = {"typical_p": 0.5, "min_new_tokens": 4}
        return generate.prepare(keys, min_tokens=request.min_tokens, **options).sequences[0]

    assert LogitsProcessor.wanted_by(sequence(typical_p=1))
    assert LogitsProcessor.wanted_by(sequence(min_tokens=0))
    assert not LogitsProcessor.wanted_by(sequence(typical_p=1, min_tokens=0))


def test_what_is_not_applied_is_logged_and_stops_nothing(generate, caplog):
    idle = {"num_beams": 1, "use_cache": True, "max_new_tokens": 2, "eta_cutoff": 0.0}
    assert generate(idle | {"epsilon_cutoff": 0.1, "suppress_tokens": "all"}) == generate({})
    assert [message.split("`")[1] for message in caplog.messages] == [
        "epsilon_cutoff",
        "suppress_tokens",
    ]
