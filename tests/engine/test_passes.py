"""How many forward passes the engine needs. On a GPU, each reads all the weights."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxserve.engine import limits, prefill_budget
from mlxserve.engine.kv_cache.attention import BatchKVCache
from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.probe import Probe
from mlxserve.engine.runner import ModelRunner
from mlxserve.models import seams
from mlxserve.models.mixer_trial import MixerTrial
from mlxserve.models.seams import attention
from tests.support import checkpoints, reference
from tests.support.checkpoints import COMMON, FAMILIES
from tests.support.engine import Rig, count_passes, reply, text_model, tokens
from tests.support.reference import TOLERANCE

every_family = pytest.mark.parametrize("family", FAMILIES)

DEEP = COMMON | {"num_hidden_layers": 4}
# The gated delta rule, a short convolution alone, and Mamba 2. Each has two recurrent layers.
RECURRENT = {
    "qwen3.5": {"model_type": "qwen3_5", "text_config": DEEP | checkpoints.RECURRENT},
    "lfm2": DEEP
    | {
        "model_type": "lfm2",
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"] * 2,
    },
    "nemotron_h": DEEP
    | {
        "model_type": "nemotron_h",
        "attention_bias": False,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "mamba_proj_bias": False,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "mlp_bias": False,
        "layer_norm_epsilon": 1e-5,
        "use_bias": False,
        "use_conv_bias": True,
        "hybrid_override_pattern": ["M", "*"] * 2,
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("more")
    for name, config in RECURRENT.items():
        checkpoints.save(folder / name, config, checkpoints.random_weights(config))
    return {name: folder / name for name in RECURRENT}


@pytest.fixture
def small_groups(monkeypatch):
    """Rows of 10, 60 and 200 tokens then fall into three groups, the last of them a lone row's."""
    monkeypatch.setattr(limits, "GROUP_SLACK", 8)
    monkeypatch.setattr(limits, "LONE_TOKENS", 150)


def all_decoding(rig, lengths, max_tokens=400, **options):
    sequences = [rig.add(tokens(n, n), max_tokens, seed=n, **options) for n in lengths]
    while not all(sequence.num_generated for sequence in sequences):
        rig.step()
    return sequences


def stop(rig, sequences):
    for sequence in sequences:
        sequence.finished = True
    rig.drain()


def test_rows_of_100_and_1500_and_4500_tokens_share_one_pass(models, monkeypatch):
    rig = Rig(models / "llama")
    sequences = all_decoding(rig, [100, 1500, 4500])
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.step(3)
    assert passes == [[1, 1, 1]] * 3
    assert [batch.groups for batch in rig.batches()] == [[[row.id] for row in sequences]]
    stop(rig, sequences)
    assert rig.error(*sequences) < TOLERANCE


@every_family
@pytest.mark.parametrize("widths", [(), (3, 1, 5)], ids=["plain", "drafts"])
def test_groups_that_come_and_go_in_one_pass(models, family, widths, small_groups, monkeypatch):
    rig = Rig(models / family, widths=widths)
    rig.speculator.ngram.continuation = lambda sequence, count: [7] * count
    options = {"logit_bias": {7: 5}}
    sequences = all_decoding(rig, [10, 12, 60, 140, 200], **options)
    passes = count_passes(rig.runner.model, monkeypatch)
    while len(passes) < 4:
        rig.step()
    assert list(map(len, passes)) == [5] * 4
    assert max(len(batch.groups) for batch in rig.batches()) >= 3
    sequences[2].finished = True
    sequences += all_decoding(rig, [55, 11], **options)
    rig.step(12)
    stop(rig, sequences)
    assert rig.error(*sequences) < TOLERANCE
    assert not widths or len({row.accepted for row in sequences}) > 1


def test_layers_that_borrow_another_s_keys_attend_by_group_too(tmp_path, small_groups):
    config = checkpoints.BORROWING
    checkpoints.save(tmp_path / "gemma4", config, checkpoints.random_weights(config))
    rig = Rig(tmp_path / "gemma4")
    sequences = all_decoding(rig, [10, 12, 200])
    rig.step(4)
    assert [len(batch.groups) for batch in rig.batches()] == [2]
    stop(rig, sequences)
    assert rig.error(*sequences) < TOLERANCE


def test_a_draft_model_follows_the_groups(models, small_groups):
    model = text_model(models / "gemma3")
    rig = Rig(models / "gemma3", widths=[3, 1, 1], draft=model)
    sequences = all_decoding(rig, [10, 60, 200], max_tokens=30)
    rig.drain()
    assert all(0 < row.accepted == row.drafted for row in sequences)
    assert rig.error(*sequences) < TOLERANCE


def test_the_comparison_sees_a_group_that_gets_no_mask(models, small_groups, monkeypatch):
    attend = BatchKVCache.attend

    def unmasked(self, queries, masks, *rest):
        return attend(self, queries, [Mask()] * len(masks), *rest)

    rig = Rig(models / "llama")
    monkeypatch.setattr(BatchKVCache, "attend", unmasked)
    sequences = all_decoding(rig, [10, 16, 200])
    rig.step(4)
    stop(rig, sequences)
    assert rig.error(*sequences) > 10 * TOLERANCE


@pytest.mark.parametrize(
    "meddle",
    [lambda keys, mask: (keys * 1, mask), lambda keys, mask: (keys, mask & mask)],
    ids=["keys", "mask"],
)
def test_a_family_that_computes_on_them_keeps_a_pass_for_each_group(
    models, meddle, small_groups, monkeypatch
):
    def meddling(queries, keys, values, cache, scale, mask):
        if not isinstance(mask, str | None):
            keys, mask = meddle(keys, mask)
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    monkeypatch.setattr("mlx_lm.models.llama.scaled_dot_product_attention", meddling)
    rig = Rig(models / "llama")
    assert rig.traits.fast_paths(None)["grouped_attention"] and not rig.traits.unbatched_because
    assert mx.fast.scaled_dot_product_attention is attention
    sequences = all_decoding(rig, [10, 12, 200])
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.step(2)
    assert passes == [[1, 1], [1]] * 2
    stop(rig, sequences)
    assert rig.error(*sequences) < TOLERANCE


def test_the_probe_sees_a_mask_that_is_changed_only_when_it_is_an_array(models, monkeypatch):
    def meddling(queries, keys, values, cache, scale, mask):
        mask = mask & mask if isinstance(mask, mx.array) else mask
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    monkeypatch.setattr("mlx_lm.models.llama.scaled_dot_product_attention", meddling)
    assert "does more with" in Rig(models / "llama").traits.ungrouped_because


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("replays", [True, False], ids=["replay", "fallback"])
def test_a_drafted_round_on_a_recurrent_model(folders, family, rows, replays, monkeypatch):
    if not replays:
        monkeypatch.setattr(MixerTrial, "replays", lambda self, num_tokens: False)
    rig = Rig(folders[family], widths=[4])
    rig.speculator.ngram.continuation = lambda sequence, count: [7] * count
    sequences = all_decoding(rig, range(20, 20 + rows), logit_bias={7: 5})
    passes = count_passes(rig.runner.model, monkeypatch)
    rig.step(8)
    assert (passes == [[4] * rows] * 8) == replays == (not rig.traits.unreplayed_because)
    stop(rig, sequences)
    assert 0 < sum(row.accepted for row in sequences) < sum(row.drafted for row in sequences)
    assert rows == 1 or len({row.accepted for row in sequences}) > 1
    assert rig.error(*sequences) < TOLERANCE


@pytest.mark.parametrize("family", RECURRENT)
def test_a_replay_reads_no_projection_again(folders, family):
    """With the projections' weights spoilt after the pass, a replay still gives the right state."""
    runner = ModelRunner(text_model.__wrapped__(folders[family]))
    (cache,), (expected,) = runner.new_caches(), runner.new_caches()
    runner.forward(expected, mx.array([tokens(5)[:3]]))
    output = runner.forward(cache, mx.array([tokens(5)]), rewindable=True)
    for module in runner.model.language_model.modules():
        if isinstance(module, nn.Linear):
            module.weight = module.weight * float("nan")
    runner.rollback(output, [3])
    pairs = list(zip(cache.other_arrays(), expected.other_arrays(), strict=True))
    assert pairs and all(mx.allclose(*pair, atol=1e-4) for pair in pairs)


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_snapshots_do_not_cut_a_short_turn(models, family, monkeypatch):
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 3600)
    rig = Rig(models / family)
    history = rig.run(tokens(200)).tokens
    passes = count_passes(rig.runner.model, monkeypatch)
    prompt = [*history, *tokens(300, 1)]
    turn = rig.run(prompt, boundaries=[100, 205, 330, 495])
    assert [width for (width,) in passes if width > 1] == [301]
    assert len(turn.snapshot_positions) >= 6
    for position in turn.snapshot_positions:
        edited = rig.run([*prompt[:position], 255 - prompt[position], 1])
        assert edited.num_cached == position and rig.error(edited) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "qwen3.5"])
@pytest.mark.parametrize("widths", [(), (4,)], ids=["plain", "drafts"])
def test_decoding_never_widens_a_quantized_cache(models, family, widths, small_groups, monkeypatch):
    def run():
        rig = Rig(models / family, kv_bits=8, widths=widths)
        rig.speculator.ngram.continuation = lambda sequence, count: [7] * count
        return rig, all_decoding(rig, [10, 12, 200], max_tokens=20, temperature=0)

    with monkeypatch.context() as patch:
        patch.setattr(Probe, "_try_groups", lambda *arguments: 1 / 0)
        widening, expected = run()
        widening.drain()
    rig, sequences = run()
    monkeypatch.setattr(mx, "dequantize", lambda *arguments: pytest.fail("it was widened"))
    rig.drain()
    assert list(map(reply, sequences)) == list(map(reply, expected))
    for ours, theirs in zip(sequences, expected, strict=True):
        for step, other in zip(rig.scored(ours), widening.scored(theirs), strict=True):
            assert step[0][1] == pytest.approx(other[0][1], abs=0.01)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_pass_returns_hidden_states(models, family):
    runner, prompt = ModelRunner(text_model(models / family)), mx.array([tokens(9)])
    runner._tapped = seams.find_layers(runner.model.language_model, (0, 1, -1))
    states = runner.forward(runner.new_caches()[0], prompt).hidden_states
    plain = reference.plain_model(models / family)
    trunk = getattr(plain, "language_model", plain).model
    assert mx.allclose(states[-1], trunk(prompt), atol=1e-4)
    assert mx.allclose(states[-1], trunk.norm(states[1]), atol=1e-4)
    assert mx.allclose(states[1], trunk.layers[1](states[0], "causal"), atol=1e-4)
