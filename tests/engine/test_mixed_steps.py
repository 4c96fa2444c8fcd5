"""Prefill chunks, decodes and drafts in one pass, and how passes are handed to the device."""

import mlx.core as mx
import pytest

from mlxserve.engine import prefill_budget, scheduler
from mlxserve.engine.executor import Executor
from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.engine.probe import Probe
from mlxserve.models import seams
from mlxserve.protocol.request import PromptScoring
from tests.support import checkpoints, drafters, reference
from tests.support.checkpoints import FAMILIES
from tests.support.engine import Rig, count_passes, reply, text_model, tokens
from tests.support.reference import TOLERANCE

layer_kinds = pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
# Three streams draft these many tokens in every step.
NUM_DRAFTS = {10: 3, 11: 0, 12: 1}


@pytest.fixture
def chunks_of_40(monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 40)
    monkeypatch.setattr(scheduler, "DRAFT_SHARE", 1)


def start_streams(rig):
    rig.speculator.ngram.continuation = lambda row, count: (
        [7] * NUM_DRAFTS.get(row.prompt_length, 0)
    )
    streams = [rig.add(tokens(n, n), 60, seed=n, logit_bias={7: 5}) for n in NUM_DRAFTS]
    while not all(stream.num_generated > 1 for stream in streams):
        rig.step()
    return streams


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_decodes_and_unequal_drafts_share_a_pass(models, family, chunks_of_40, monkeypatch):
    rig = Rig(models / family, widths=[4])
    streams = start_streams(rig)
    passes = count_passes(rig.runner.model, monkeypatch)
    prompts = [rig.add(tokens(9, 1), 3), rig.add(tokens(70, 2), 3, boundaries=[20, 50])]
    rig.step(3)
    assert passes == [[4, 1, 2, 9, 19], [4, 1, 2, 1, 26], [4, 1, 2, 1, 25]]
    rig.drain()
    assert 0 < streams[0].accepted < streams[0].drafted
    # The snapshots from inside those passes are right too.
    forks = [rig.run([*tokens(70, 2)[:cut], 1, 2]) for cut in (20, 50)]
    assert [fork.num_cached for fork in forks] == [20, 50]
    assert rig.error(*streams, *prompts, *forks) < TOLERANCE


@layer_kinds
def test_a_family_that_fails_the_probe_has_a_pass_for_each_kind(
    models, family, chunks_of_40, monkeypatch
):
    monkeypatch.setattr(Probe, "_try_packing", lambda self: 1 / 0)
    monkeypatch.setattr(PrefillBudget, "tokens_for_a_pass", lambda self: 0)
    rig = Rig(models / family, widths=[4])
    assert rig.traits.fast_paths(None)["mixed_steps"] == "division by zero"
    streams = start_streams(rig)
    passes = count_passes(rig.runner.model, monkeypatch)
    prompts = [rig.add(tokens(9, 1), 3), rig.add(tokens(70, 2), 3)]
    rig.step()
    assert passes == [[8], [32], [4, 4, 4]]
    rig.drain()
    assert rig.error(*streams, *prompts) < TOLERANCE


def test_layers_that_borrow_their_cache_never_run_on_a_prompt(tmp_path, chunks_of_40, monkeypatch):
    config = checkpoints.BORROWING
    checkpoints.save(tmp_path / "gemma4", config, checkpoints.random_weights(config))
    rig = Rig(tmp_path / "gemma4", widths=[4])
    assert "borrow" in rig.traits.fast_paths(None)["mixed_steps"]
    streams = start_streams(rig)
    passes = count_passes(rig.runner.model, monkeypatch)
    prompts = [rig.add(tokens(9, 1), 3), rig.add(tokens(70, 2), 3)]
    rig.step()
    assert passes == [[8, 32], [4, 1, 2]]
    rig.drain()
    assert rig.error(*streams, *prompts) < TOLERANCE


@layer_kinds
@pytest.mark.parametrize("shared", [0, 24], ids=["distinct", "after one system prompt"])
def test_16_short_prompts_that_arrive_together(models, family, shared, monkeypatch):
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 3600)
    rig = Rig(models / family, max_batch=32)
    passes = count_passes(rig.runner.model, monkeypatch)
    prompts = [rig.add(tokens(shared) + tokens(20 + row, row + 1), 3) for row in range(16)]
    while not all(prompt.num_generated for prompt in prompts):
        rig.step()
    assert len(passes) == 2
    rig.drain()
    assert rig.error(*prompts) < TOLERANCE


@layer_kinds
def test_a_prompt_adds_no_pass_to_a_streams(models, family, chunks_of_40, monkeypatch):
    rig = Rig(models / family)
    passes = count_passes(rig.runner.model, monkeypatch)
    stream = rig.add(tokens(5), 30)
    rig.step_until(stream, 2)
    prompt = rig.add(tokens(300, 1), 2)
    rig.drain()
    assert prompt.num_generated == 2 and len(passes) == stream.num_generated == 30


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_a_prompt_that_comes_in_mid_prefill_starts_where_the_two_part(models, family, chunks_of_40):
    rig = Rig(models / family)
    rig.add(tokens(600))
    rig.step(2)
    late = rig.run([*tokens(600)[:205], 1, 2])
    assert late.num_cached == 205 and rig.error(late) < TOLERANCE


def test_the_output_head_sees_only_the_tokens_that_want_logits(models, chunks_of_40):
    rig, seen = Rig(models / "llama", widths=[4]), []
    start_streams(rig)
    rig.add(tokens(9, 1)), rig.add(tokens(70, 2))
    head = rig.runner.model.language_model.lm_head
    with seams.observed([head], lambda _, logits: seen.append(logits.shape[:2])):
        rig.step()
    assert seen == [(1, 4 + 1 + 2 + 1)]


def test_prompts_are_scored_in_a_pass_that_they_share(models, chunks_of_40):
    rig = Rig(models / "qwen3.5", widths=[4])
    start_streams(rig)
    prompts = {1: rig.add(tokens(9, 1), 1), 50: rig.add(tokens(70, 2), 1)}
    for first, prompt in prompts.items():
        prompt.prompt_scoring = PromptScoring(start=first, alternatives=0)
    rig.drain()
    for first, prompt in prompts.items():
        known, scored = prompt.tokens[:first], prompt.tokens[first : prompt.prompt_length]
        pairs = [
            [(token, own.logprob)] for token, own in zip(scored, prompt.prompt_scores, strict=True)
        ]
        assert reference.error(models / "qwen3.5", known, scored, pairs) < TOLERANCE


@pytest.mark.parametrize("name", ["mtp", "assistant", "dflash", "eagle3"])
def test_a_drafter_drafts_beside_a_prompts_chunks(name, tmp_path, chunks_of_40, monkeypatch):
    target, files = drafters.build(tmp_path, name)
    rig = Rig(target, widths=[4], draft=files)
    streams = [rig.add(tokens(10, 1), 30), rig.add(tokens(11, 2), 4)]
    rig.step_until(streams[1], 1)
    passes = count_passes(rig.runner.model, monkeypatch)
    prompt = rig.add(tokens(70, 3), 9)
    rig.drain()
    # The second stream has room for only three more tokens.
    assert passes[0] == [4, 3, 33]
    assert prompt.drafted and rig.error(*streams, prompt) < TOLERANCE


def note_calls(monkeypatch, events, owner, *names):
    for name in names:
        original = getattr(owner, name)

        def noted(*arguments, name=name, original=original, **options):
            events.append(name)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, noted)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_the_next_chunk_is_built_before_the_last_is_waited_for(
    models, family, chunks_of_40, monkeypatch
):
    rig, events = Rig(models / family), []
    prompt = rig.add(tokens(200))
    rig.step()
    note_calls(monkeypatch, events, Executor, "build", "read", "launch")
    note_calls(monkeypatch, events, mx, "eval")
    rig.step(3)
    assert events == ["build", "read", "launch"] * 3
    rig.drain()
    assert rig.error(prompt) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_on_a_gpu_a_drafted_steps_first_layers_start_while_the_rest_are_built(
    tmp_path, family, monkeypatch
):
    deep = {"num_hidden_layers": 10}
    config = FAMILIES[family] | deep
    if "text_config" in config:
        config["text_config"] = config["text_config"] | deep
    checkpoints.save(tmp_path / "deep", config, checkpoints.random_weights(config))
    rig, events = Rig(tmp_path / "deep", widths=[4]), []
    rig.runner.launches_early = True
    streams = start_streams(rig)
    layers = rig.runner.model.language_model.layers
    with monkeypatch.context() as patch, seams.observed(layers, lambda *_: events.append("layer")):
        note_calls(patch, events, mx, "async_eval")
        rig.step()
    launched_after = [events[:at].count("layer") for at, e in enumerate(events) if e != "layer"]
    assert launched_after[:4] == [1, 5, 9, 10]
    rig.drain()
    assert rig.error(*streams) < TOLERANCE


class TestAnErrorInASharedPass:
    def break_on(self, rig, monkeypatch, doomed):
        """Any pass that has that sequence's prompt in it raises, after the model has run."""
        forward = rig.runner.model.forward

        def failing(ids, cache, rows):
            logits = forward(ids, cache, rows)
            if any(row.media is doomed.media for row in rows):
                raise IndexError("this prompt")
            return logits

        monkeypatch.setattr(rig.runner.model, "forward", failing)

    @layer_kinds
    @pytest.mark.parametrize("length", [30, 600], ids=["beside a stream", "chunks that overlap"])
    def test_fails_only_the_prompt_that_caused_it(self, models, family, length, monkeypatch):
        monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 2048)
        monkeypatch.setattr(PrefillBudget, "is_measured_at", lambda self, context: True)

        def replies(with_doomed):
            rig = Rig(models / family, model=text_model.__wrapped__(models / family))
            streams = [rig.add(tokens(20), 12, frequency_penalty=1)] if length == 30 else []
            for stream in streams:
                rig.step_until(stream, 3)
            others = [rig.add(tokens(length, row), 6, seed=row) for row in (1, 2)]
            if with_doomed:
                doomed, failed = rig.add(tokens(length + 9, 3)), []
                self.break_on(rig, monkeypatch, doomed)
                for _ in range(20):
                    failed += [sequence for sequence, _ in rig.engine.step().failed]
                assert failed == [doomed]
            rig.drain()
            return list(map(reply, streams + others))

        assert replies(with_doomed=True) == replies(with_doomed=False)
