"""Counts the operations in one decode step's lazy graph, beside those of mlx-lm's own loops."""

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler

from mlxserve.engine.sampling import sampler
from tests.support import reference
from tests.support.engine import Rig, tokens
from tests.support.graphs import kernels, operations

MAX_TOKENS = 20
PROMPT_LENGTHS = {"alone": [40], "batched": [40, 37, 44, 35]}

pytestmark = [
    pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"]),
    pytest.mark.parametrize("rows", PROMPT_LENGTHS),
]


def our_step(folder, prompts, temperature, top_p):
    rig = Rig(folder)
    for seed, prompt in enumerate(prompts):
        rig.add(prompt, MAX_TOKENS, seed, temperature=temperature, top_p=top_p).logprobs = None
    return operations(rig.step)


def mlx_lm_step(folder, prompts, temperature, top_p):
    model, sample = reference.plain_model(folder), make_sampler(temperature, top_p)
    if len(prompts) == 1:
        return operations(generate_step(mx.array(prompts[0]), model, sampler=sample).__next__)
    generator = BatchGenerator(model, max_tokens=MAX_TOKENS, sampler=sample)
    generator.insert(prompts)
    try:
        return operations(generator.next)
    finally:
        generator.close()


def excess(folder, rows, temperature, top_p):
    """How many more nodes, and how many more kernels, our step has than mlx-lm's."""
    prompts = [tokens(length, length) for length in PROMPT_LENGTHS[rows]]
    ours = our_step(folder, prompts, temperature, top_p)
    theirs = mlx_lm_step(folder, prompts, temperature, top_p)
    # Both graphs hold one whole forward pass.
    assert ours["Matmul"] == theirs["Matmul"] > 0
    assert not {"Sort", "ArgSort", "Partition", "ArgPartition"} & set(ours)
    return ours.total() - theirs.total(), kernels(ours) - kernels(theirs)


def test_a_greedy_step_is_no_larger_than_mlx_lms(models, family, rows):
    extra_nodes, extra_kernels = excess(models / family, rows, 0, 1)
    assert extra_nodes <= 0
    assert extra_kernels <= 0


@pytest.mark.parametrize(("top_p", "nodes", "launches"), [(0.95, 35, 27), (0.9, 46, 37)])
def test_a_top_p_step_exceeds_mlx_lms_by_no_more_than_its_later_rounds(
    models, family, rows, top_p, nodes, launches, monkeypatch
):
    """Where mlx-lm sorts the vocabulary, we take 4 or 5 rounds of rejection, of 10 kernels each."""
    # The graph that a GPU gets. A CPU runs the sampler uncompiled.
    monkeypatch.setattr(sampler, "compiles", lambda: True)
    extra_nodes, extra_kernels = excess(models / family, rows, 0.7, top_p)
    assert extra_nodes <= nodes
    assert extra_kernels <= launches
