import gc
import io
import itertools
import weakref

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.engine import prefill_budget
from mlxserve.engine.executor import Executor
from mlxserve.engine.kv_cache.cache import GroupSource, KVCache
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sampling.step import PendingStep
from tests.support.checkpoints import FAMILIES, UNBATCHED, copy
from tests.support.engine import Rig, count_passes, reply, text_model, tokens
from tests.support.reference import TOLERANCE

layer_kinds = pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])


def test_a_step_is_launched_before_the_last_one_is_read(models, monkeypatch):
    rig, order = Rig(models / "llama"), []
    rig.step_until(rig.add(tokens(5), 50), 2)
    launch, read = Executor.launch, PendingStep.read
    monkeypatch.setattr(Executor, "launch", lambda *all: order.append("launch") or launch(*all))
    monkeypatch.setattr(PendingStep, "read", lambda self: order.append("read") or read(self))
    rig.step(3)
    assert order == ["launch", "read"] * 3


def test_seeds_penalties_and_logprobs_share_one_pass(models, monkeypatch):
    rig = Rig(models / "llama")
    options = [{}, {"seed": 5}, {"presence_penalty": 1}, {"logit_bias": {1: 2}}, {"top_p": 0.5}]
    sequences = [rig.add(tokens(5, row), 50, **own) for row, own in enumerate(options)]
    rig.step_until(sequences[-1], 2)
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.step(3)
    assert passes == [[1] * 5] * 3


def test_decoding_goes_on_between_the_chunks_of_a_prefill(models, monkeypatch):
    monkeypatch.setattr(prefill_budget, "SHARED_SECONDS", 0.002)
    rig = Rig(models / "llama")
    decoding = rig.add(tokens(5), 10_000)
    rig.step_until(decoding, 2)
    long = rig.add(tokens(1500, 1))
    progress = set()
    while long.num_to_prefill:
        rig.step()
        progress.add((long.num_computed, decoding.num_generated))
    assert len({computed for computed, _ in progress}) > 3
    assert len({generated for _, generated in progress}) > 3


def test_a_prompt_that_comes_during_the_first_prefill_joins_its_first_step(models, monkeypatch):
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 3600)
    rig = Rig(models / "llama")
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.add(tokens(10), max_tokens=9)
    rig.step()
    rig.step_until(rig.add(tokens(10, 1), max_tokens=9), 2)
    assert passes[:3] == [[10], [1, 10], [1, 1]]


def test_every_forward_pass_is_bounded_however_fast_the_device(models, monkeypatch):
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 1e6)
    rig = Rig(models / "llama")
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.run(tokens(5000))
    assert max(map(sum, passes)) == prefill_budget.MAX_TOKENS


def test_chunks_shrink_as_the_context_grows():
    assert prefill_budget.bounded(2048, 0) == 2048
    assert prefill_budget.bounded(2048, 100_000) == 328
    assert prefill_budget.bounded(2048, 10_000_000) == prefill_budget.MIN_TOKENS


@layer_kinds
def test_a_cancelled_prefill_is_resumed_by_its_retry(models, family, monkeypatch):
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 0.002)
    rig = Rig(models / family)
    first = rig.add(tokens(900))
    while not first.num_computed:
        rig.step()
    first.finished = True
    rig.step()
    assert not rig.engine.busy
    retry = rig.run(tokens(900))
    assert 0 < retry.num_cached == first.num_computed < 899
    assert rig.error(retry) < TOLERANCE


def test_a_cancelled_sequence_is_gone_within_a_step(models):
    rig = Rig(models / "llama", max_batch=1)
    decoding, queued = rig.add(tokens(5), 1000), rig.add(tokens(5, 1))
    rig.step_until(decoding, 3)
    decoding.finished = queued.finished = True
    rig.step()
    assert not rig.engine.busy
    assert (decoding.num_generated, queued.num_generated) == (3, 0)


@layer_kinds
def test_prompts_that_arrive_together_compute_their_shared_start_once(models, family):
    rig = Rig(models / family)
    sequences = [rig.add(tokens(90) + [row] * 10, seed=row) for row in range(4)]
    rig.drain()
    assert [sequence.num_cached for sequence in sequences] == [0, 90, 90, 90]
    assert rig.error(*sequences) < TOLERANCE


@layer_kinds
def test_a_system_prompt_is_shared_and_a_branch_resumes_at_a_message_boundary(models, family):
    rig = Rig(models / family)
    system, question, answer = tokens(50), [1] * 45, [2] * 200
    rig.run(system + question + answer + [3] * 20, boundaries=[50, 95, 295])
    other = rig.run(system + [4] * 30, boundaries=[50])
    branch = rig.run(system + question + [5] * 30, boundaries=[50, 95])
    assert (other.num_cached, branch.num_cached) == (50, 95)
    assert rig.error(other, branch) < TOLERANCE


def test_prefill_moves_at_every_turn_however_little_time_it_has(models, monkeypatch):
    monkeypatch.setattr(prefill_budget, "SHARED_SECONDS", 0)
    rig = Rig(models / "llama")
    rig.step_until(rig.add(tokens(5), 1000), 2)
    late = rig.add(tokens(40, 1))
    rig.step(10)
    assert late.num_generated


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_fail_that_sequence_alone(models, tmp_path, temperature):
    folder = copy(models / "llama", tmp_path / "damaged")
    weights = mx.load(str(models / "llama" / "model.safetensors"))
    weights["model.embed_tokens.weight"][260] = float("nan")
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    rig = Rig(folder)
    sound = rig.add(tokens(9), 8, temperature=0)
    damaged = rig.add([1, 260, 2], 8, temperature=temperature, top_p=0.9)
    with pytest.raises(FloatingPointError, match="not numbers"):
        rig.drain()
    rig.drain()
    assert damaged.num_generated == 0
    assert reply(sound) == reply(Rig(models / "llama").run(tokens(9), 8, temperature=0))


@pytest.mark.parametrize("limit", [2, 40])
def test_a_row_that_was_not_numbers_does_not_harm_the_next_in_its_place(models, tmp_path, limit):
    folder = copy(models / "llama", tmp_path / "damaged")
    weights = mx.load(str(models / "llama" / "model.safetensors"))
    weights["model.embed_tokens.weight"][260] = float("nan")
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    rig, sound = Rig(folder), {260: -100}
    others = [rig.add(tokens(length), 40, logit_bias=sound) for length in (200, 150)]
    rig.step_until(others[1], 2)
    rig.add(tokens(100, 1), limit, logit_bias={260: 100})
    with pytest.raises(FloatingPointError):
        rig.drain()
    newcomer = rig.run(tokens(10, 2), logit_bias=sound)
    assert others[0].num_generated == 40 and rig.error(newcomer) < TOLERANCE


def test_a_sequence_that_reaches_its_limit_is_not_kept(models):
    rig = Rig(models / "llama", widths=[1])
    sequence = weakref.ref(rig.run(tokens(9)))
    rig.sampled.clear()
    gc.collect()
    assert sequence() is None


def test_no_prefix_cache_means_no_hits(models):
    rig = Rig(models / "llama", prefix_bytes=0)
    first, second = rig.run(tokens(50)), rig.run(tokens(50))
    assert (second.num_cached, rig.engine.prefixes.bytes) == (0, 0)
    assert reply(first) == reply(second)


@pytest.mark.parametrize("family", [*FAMILIES, *UNBATCHED])
def test_nothing_piles_up_behind_the_cache(models, family):
    """Metal allows 499,000 buffers. A lazy graph that grows by a node a token runs out of them."""

    def pending_and_alive():
        gc.collect()
        mx.synchronize()
        graph = io.StringIO()
        arrays = [value for value in gc.get_objects() if isinstance(value, mx.array)]
        held = [array for batch in rig.batches() for array in batch.model_cache.arrays()]
        mx.export_to_dot(graph, *held, *arrays)
        return graph.getvalue().count("shape=rectangle"), len(arrays) + len(held)

    rig = Rig(models / family)
    sequences = [rig.add(tokens(5 + row), 1000, frequency_penalty=0.1) for row in range(3)]
    rig.step_until(sequences[0], 10)
    before = pending_and_alive()
    rig.step(60)
    assert pending_and_alive() == before


@pytest.mark.parametrize("lengths", [(20,), (20, 20), (20, 31)])
def test_an_append_writes_in_place(models, lengths):
    def addresses():
        mx.eval(cache.arrays())
        mx.synchronize()
        return [np.asarray(array).ctypes.data for array in cache.arrays()]

    runner = ModelRunner(text_model(models / "llama"))
    *rows, cache = [runner.new_caches()[0] for _ in range(len(lengths) + 1)]
    for row, length in zip(rows, lengths, strict=True):
        runner.forward(row, mx.array([tokens(length)]))
    cache.gather([GroupSource([(row, 0) for row in rows])])
    before = addresses()
    for _ in range(3):
        runner.forward(cache, mx.ones((len(lengths), 1), mx.int32))
        assert addresses() == before


def test_a_row_that_joins_or_leaves_moves_no_other(models):
    def addresses():
        rig.step(4)
        mx.synchronize()
        (batch,) = rig.batches()
        return [np.asarray(array).ctypes.data for array in batch.model_cache.arrays()]

    rig = Rig(models / "llama")
    sequences = [rig.add(tokens(10 + row, row), 60) for row in range(5)]
    before = addresses()
    sequences[1].finished = True
    assert addresses() == before
    sequences += [rig.add(tokens(30, row), 20) for row in (8, 9)]
    assert addresses() == before
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "qwen3.5"])
def test_a_quantized_cache_is_close_and_the_same_in_a_batch_with_drafts_and_a_hit(models, family):
    errors = []
    for bits in (8, 4):
        rig = Rig(models / family, kv_bits=bits)
        alone = [rig.run(tokens(30 + 9 * row, row), 12, temperature=0) for row in range(3)]
        errors.append(rig.error(*alone))
        busy = Rig(models / family, kv_bits=bits, widths=[3, 1])
        busy.run(tokens(30))
        together = [busy.add(tokens(30 + 9 * row, row), 12, temperature=0) for row in range(3)]
        busy.drain()
        assert together[0].num_cached and list(map(reply, together)) == list(map(reply, alone))
    assert 0 < errors[0] < 0.1 and errors[0] < errors[1]
    assert rig.traits.token_bytes < Rig(models / family).traits.token_bytes / 2


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5", "llama4"])
def test_a_preempted_sequence_goes_on_with_the_same_text(models, family):
    def replies(budgets):
        rig = Rig(models / family, widths=[1, 1, 3] if family != "llama4" else [])
        options = {"frequency_penalty": 1, "top_p": 0.9}
        sequences = [rig.add(tokens(20 + n, n), 40, seed=n, **options) for n in range(3)]
        for budget in budgets:
            rig.step(7)
            rig.engine.set_cache_budget(budget)
        rig.drain()
        return list(map(reply, sequences))

    assert replies([0, 2**30, 40_000, 2**30, 0, 2**30]) == replies([])


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_requests_own_error_costs_no_cached_prefix(models, monkeypatch, family, stage):
    """The failing sequence has taken over the shared prefix's buffers, and fails in mid-pass."""

    def broken(*arguments):
        raise IndexError("ours")

    rig, shared, other = Rig(models / family), tokens(1100), tokens(40, 1)
    for prompt in (shared, other):
        rig.run([*prompt, 1], 1, boundaries=[len(prompt)])
    doomed = rig.add([*shared, *tokens(20, 2)], 9)
    rig.step_until(doomed, 2 * (stage == "decode"))
    with monkeypatch.context() as patch:
        layer = rig.runner.model.language_model.layers[-1]
        patch.setitem(layer, "mlp", broken)
        with pytest.raises(IndexError, match="ours"):
            rig.drain()
    assert doomed.num_cached == len(shared) and not rig.batches()
    for prompt in (shared, other):
        later = rig.run([*prompt, 2, 3])
        assert later.num_cached == len(prompt) and rig.error(later) < TOLERANCE


class TestADeviceError:
    def test_in_prefill_fails_only_that_sequence(self, models, monkeypatch):
        rig = Rig(models / "llama")
        bystander = rig.add(tokens(5), 20)
        rig.step_until(bystander, 2)
        doomed = rig.add(tokens(50, 1))
        with monkeypatch.context() as patch:
            patch.setattr(KVCache, "newest_arrays", self.raise_device_error)
            with pytest.raises(RuntimeError, match="METAL"):
                rig.step(3)
        rig.drain()
        assert (doomed.finished, doomed.num_generated, bystander.num_generated) == (True, 0, 20)
        assert rig.error(bystander) < TOLERANCE

    def test_that_surfaces_late_fails_the_batch_and_empties_the_cache(self, models, monkeypatch):
        rig = Rig(models / "llama", max_batch=2)
        *running, queued = [rig.add(tokens(30, row), 20) for row in range(3)]
        rig.step_until(running[1], 2)
        assert rig.engine.prefixes.bytes
        with monkeypatch.context() as patch:
            patch.setattr(PendingStep, "read", self.raise_device_error)
            output = rig.engine.step()
        assert [sequence for sequence, _ in output.failed] == running
        assert rig.engine.prefixes.bytes == 0
        rig.drain()
        assert rig.error(queued) < TOLERANCE

    def test_at_any_launch_leaves_nothing_behind(self, models, monkeypatch):
        def launch(*arrays):
            return (real if next(calls) != failing else self.raise_device_error)(*arrays)

        real, calls, failing = mx.async_eval, itertools.count(), -1
        monkeypatch.setattr(mx, "async_eval", launch)
        rig = Rig(models / "gemma3", draft=text_model(models / "llama"), clock=lambda: 0.0)
        for failing in itertools.count():
            calls = itertools.count()
            rig.engine.prefixes.clear()
            sequences = [rig.add(tokens(4, row), 2) for row in range(2)]
            errors = []
            while rig.engine.busy:
                errors += [str(error) for _, error in rig.engine.step().failed]
            assert all("METAL" in error for error in errors)
            assert not rig.batches() and not rig.runner.drafter._backlogs
            if next(calls) <= failing:
                break
        assert failing > 5 and [sequence.num_generated for sequence in sequences] == [2, 2]

    @staticmethod
    def raise_device_error(*arguments):
        raise RuntimeError("[METAL] Command buffer execution failed")
