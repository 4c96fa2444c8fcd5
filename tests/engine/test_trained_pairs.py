"""Tiny targets and drafters, trained for seconds on a made-up language in mlx-vlm's own loop.

A wrongly wired drafter changes no answer. Here it shows as it would with real weights: by its
acceptance, which random weights never have.
"""

import copy
import functools
import itertools
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.loading import load_drafter
from tests.support import checkpoints, drafters, reference
from tests.support.engine import Rig

LETTERS, LENGTH, DRAFTS = 5, 5, 2
PAIRS = dict.fromkeys(["mtp", "mtp-glm", "mtp-nemotron", "dflash", "dflash2", "dspark"], "llama")
PAIRS |= {"eagle3": "llama"} | dict.fromkeys(
    ["assistant", "dflash-gemma", "dspark-gemma"], "gemma4"
)


def sentences(length):
    """All sentences of the language. The first token is the stride by which its letters count."""
    rows = itertools.product(range(1, LETTERS), range(LETTERS))
    return mx.array(
        [
            [LETTERS + stride, *((first + stride * n) % LETTERS for n in range(length - 1))]
            for stride, first in rows
        ]
    )


def fit(weights, logits_and_targets, steps):
    """These weights, after so many steps of learning."""
    optimizer = optim.Adam(optim.linear_schedule(4e-3, 5e-4, steps))

    def loss(own):
        return nn.losses.cross_entropy(*logits_and_targets(list(own.items()))).mean()

    # DFlash2 gathers by the result of this, which has no gradient.
    def argpartition(*arguments, original=mx.argpartition, **options):
        return mx.stop_gradient(original(*arguments, **options))

    with drafters.uncompiled(), mock.patch.object(mx, "argpartition", argpartition):
        for _ in range(steps):
            weights = optimizer.apply_gradients(mx.grad(loss)(weights), weights)
            mx.eval(weights)
    return weights


@functools.cache
def trained_target(root, family):
    config, text = drafters.TARGETS[family], sentences(LENGTH + 1)
    mx.random.seed(0)
    model = checkpoints.architecture(config)

    def predict(weights):
        return model.load_weights(weights)(text[:, :-1])[:, 1:], text[:, 2:]

    checkpoints.save(
        root / family, config, fit(dict(tree_flatten(model.parameters())), predict, 70)
    )
    return root / family


def trained_pair(root, name):
    target, config = trained_target(root, PAIRS[name]), drafters.DRAFTERS[name][1]
    model, module = reference.plain_model(target), drafters.module_for(config)
    if name == "dflash2":
        # It could not learn a token that is not yet among its candidates.
        module.candidate_selector.top_k = checkpoints.VOCABULARY
    weights = dict(tree_flatten(module.parameters()))
    learnt = {key: array for key, array in weights.items() if array.dtype == mx.float32}

    def predict(own):
        text = sentences(3 + DRAFTS)
        known, drafts = text[:, :-DRAFTS], text[:, -DRAFTS:]
        # The loop leaves things on its module, such as a copy of some weights.
        fresh = copy.copy(module.load_weights(own, strict=False))
        return drafters.library_loop(name, model, fresh, known, drafts), drafts

    steps = 200 if name.startswith(("dflash", "dspark")) else 60
    module.load_weights(list(fit(learnt, predict, steps).items()), strict=False)
    return target, drafters.save(root / name, config, module)


def acceptance(target, files):
    rig = Rig(target, widths=[DRAFTS + 1], draft=files, max_batch=LETTERS**2, clock=lambda: 0.0)
    rows = [rig.add(prompt, DRAFTS + 2, temperature=0) for prompt in sentences(2).tolist()]
    rig.drain()
    assert [row.tokens for row in rows] == sentences(LENGTH + 1).tolist()
    return sum(row.accepted for row in rows) / sum(row.drafted for row in rows)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.mark.parametrize("name", PAIRS)
def test_drafts_are_accepted_only_if_the_wiring_is_right(root, name, monkeypatch):
    target, files = trained_pair(root, name)
    assert acceptance(target, files) > 0.9
    with mock.patch("tests.support.engine.load_drafter", functools.partial(load_drafter, bits=4)):
        assert acceptance(target, files) > 0.9
    note = Drafter.note

    def with_other_rows_states(drafter, batch, output, feed):
        mirrored = {layer: states[::-1] for layer, states in output.hidden_states.items()}
        note(drafter, batch, replace(output, hidden_states=mirrored), feed)

    monkeypatch.setattr(Drafter, "note", with_other_rows_states)
    assert acceptance(target, files) < 0.85
