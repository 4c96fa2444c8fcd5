"""The policy of drafts, on a model of a 27B with each kind of published drafter."""

import pytest

from mlxserve.engine.sequence import Sequence
from tests.support.simulated_drafters import (
    ALL_DEVICES,
    KINDS,
    SimulatedDrafter,
    best_fixed_speed_up,
    speed_up,
)

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@every_kind
def test_a_simulated_drafter_has_the_length_that_was_reported(kind):
    drafter, row = SimulatedDrafter(kind, seed=0), Sequence(tokens=[0], max_tokens=99)
    drafts, _ = drafter._run([row] * 5000, kind.num_drafts)
    lengths = [1 + [*tokens, -1].index(-1) for tokens in drafts]
    assert sum(lengths) / len(lengths) == pytest.approx(kind.reported_length, rel=0.03)


@every_kind
@pytest.mark.parametrize("device", ALL_DEVICES.values(), ids=ALL_DEVICES)
@pytest.mark.parametrize(("num_rows", "num_tokens"), [(1, 1500), (4, 500)])
def test_the_policy_comes_near_the_best_fixed_width(kind, device, num_rows, num_tokens):
    """It knows neither the costs nor the acceptance at first. One seed's luck is about 4%."""
    gain = speed_up(device, kind, num_rows, num_tokens)
    assert gain >= 0.88 * best_fixed_speed_up(device, kind, num_rows)


@every_kind
def test_drafts_double_the_speed_of_a_large_model_on_a_large_chip(kind):
    """The Gemma assistant is within luck of 2, so a twentieth is allowed for that."""
    assert speed_up(ALL_DEVICES["a large model on a large chip"], kind, num_tokens=3000) >= 1.9
