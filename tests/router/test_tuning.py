"""The tuner's choices, on simulated devices whose true speeds are known."""

import math
import random
from dataclasses import dataclass, field

import pytest

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.tuning import Candidate, Checked, Plan, Sample, Workload
from mlxserve.router.tuning.search import Search

DECODE, DRAFTS = Workload("decode", 16, 1), Workload("drafts", 32, 4)
SHORT, LONG = Workload("short_prefill", 64, 64), Workload("long_prefill", 2048, 1024)
WORKLOADS = [DECODE, DRAFTS, SHORT, LONG]
# As many as a Mac has for a hybrid mixture of experts.
CANDIDATES = {
    "dense": {1024: [LONG], 64: [SHORT], 4: [DRAFTS], 1: [DECODE]},
    "unfused": {1: WORKLOADS},
    "kernel": {64: [SHORT, LONG], 1: WORKLOADS},
    "compiled": {1: [DECODE, DRAFTS]},
    "chunk": {512: [LONG], 1024: [LONG]},
    "launch": {1: [DRAFTS, SHORT], 12: [DRAFTS, SHORT], 40: [DRAFTS, SHORT]},
    "buffers": {400: WORKLOADS, 2000: WORKLOADS},
}
GB = 2**30


@dataclass
class Device:
    """A bench on which each choice multiplies some workloads' speeds. A sample takes 0.1 s."""

    effects: dict = field(default_factory=dict)
    seed: int = 0
    noise: float = 0.1
    # It grows this much slower with each second, as one that heats up does.
    drift: float = 0.0
    memory: dict = field(default_factory=dict)
    wrong: tuple = ()
    crashing: tuple = ()
    dtype: str = "float32"
    float16_speedup: float = 1.0
    verify_fault: str | None = None

    def __post_init__(self):
        self.random, self.seconds, self.timed, self.verified = (
            random.Random(self.seed),
            0,
            set(),
            [],
        )

    def seconds_spent(self):
        return self.seconds

    def plan(self):
        candidates = {name: [] for name in CANDIDATES}
        for name, own in CANDIDATES.items():
            for choice, changed in own.items():
                is_step = name == "dense"
                candidates[name].append(Candidate(choice, f"{name} {choice}", changed, is_step))
        return Plan(self.dtype, WORKLOADS, candidates, {}, spare_bytes=2 * GB)

    def check(self, choices, workloads):
        return Checked("its logits are off" if set(choices.items()) & set(self.wrong) else None)

    def measure(self, setup, workload):
        chosen = setup.choices.items()
        if set(chosen) & set(self.crashing):
            raise ServeError("the model's process was ended by signal 6")
        self.timed |= set(chosen)
        self.seconds += 0.1
        speed = 100 * math.prod(self.effects.get(pair, {}).get(workload, 1) for pair in chosen)
        speed *= self.float16_speedup if setup.float16 else 1
        speed *= self.random.gauss(1, self.noise) / (1 + self.drift * self.seconds)
        return Sample(speed, 20 * GB + sum(self.memory.get(pair, 0) for pair in chosen))

    def verify(self, setup):
        self.verified.append(setup)
        return self.verify_fault


def tune(device, seconds=300):
    return Search(device, seconds, lambda _: None).run()


def reason(tuning, description):
    return next(trial.reason for trial in tuning.trials if trial.description == description)


def dense(*factors):
    """The effects of a product that has these speeds in the four workloads' passes."""
    speeds = dict(zip(WORKLOADS, factors, strict=True))
    return {
        ("dense", choice): {work: speeds[work] for work in WORKLOADS if work.pass_tokens >= choice}
        for choice in CANDIDATES["dense"]
    }


def everywhere(factor):
    return dict.fromkeys(WORKLOADS, factor)


MACHINES = {
    "a CPU": (dense(0.5, 2, 10, 30), {"dense": 4}),
    "a chip that gains only in long chunks": (dense(0.2, 0.3, 0.7, 1.25), {"dense": 1024}),
    "a chip that idles between buffers": (
        {("buffers", 400): {DECODE: 1.25}, ("buffers", 2000): {DECODE: 1.57, DRAFTS: 1.3}},
        {"buffers": 2000},
    ),
    "two winners and a loser": (
        {
            ("compiled", 1): {DECODE: 1.21},
            ("chunk", 512): {LONG: 1.3},
            ("unfused", 1): everywhere(0.9),
        },
        {"compiled": 1, "chunk": 512},
    ),
    "the better of two winners": (
        {("launch", 1): {DRAFTS: 1.2}, ("launch", 12): {DRAFTS: 1.45}},
        {"launch": 12},
    ),
    "no winner": ({}, {}),
    "only losers": (dense(0.3, 0.4, 0.8, 0.95), {}),
    "a gain that costs decoding": ({("buffers", 400): {LONG: 2, DECODE: 0.85}}, {}),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_with_ten_percent_noise_it_picks_the_true_winner_or_keeps_the_default(machine):
    effects, best = MACHINES[machine]
    assert [tune(Device(effects, seed)).choices for seed in range(10)] == [best] * 10


def test_a_quiet_device_shows_a_small_gain_and_one_that_heats_up_shows_none():
    small = {("compiled", 1): {DECODE: 1.04}, ("launch", 1): {DRAFTS: 1.01}}
    assert tune(Device(small, noise=0.01, drift=0.005)).choices == {"compiled": 1}
    assert tune(Device(noise=0.01, drift=0.02)).choices == {}


def test_the_table_has_the_true_gains_and_the_trials_say_why():
    tuning = tune(Device(dense(0.5, 2, 10, 30)))
    ratios = [gain.after / gain.before for gain in tuning.gains]
    assert ratios == pytest.approx([1, 2, 10, 30], rel=0.1)
    assert [gain.verdict for gain in tuning.gains] == ["same", "faster", "faster", "faster"]
    assert reason(tuning, "dense 1") == "slower at decoding"
    assert reason(tuning, "dense 1024") == "faster"
    assert reason(tuning, "compiled 1") == "no gain beyond the noise"


def test_a_winner_is_refused_if_it_is_wrong_crashes_or_does_not_fit():
    fast = [("compiled", 1), ("unfused", 1), ("buffers", 2000)]
    device = Device(
        dict.fromkeys(fast, everywhere(3)) | {("buffers", 400): everywhere(1.5)},
        wrong=fast[:1],
        crashing=fast[1:2],
        memory={("buffers", 2000): 3 * GB, ("buffers", 400): GB},
    )
    tuning = tune(device)
    assert (tuning.choices, tuning.extra_bytes) == ({"buffers": 400}, GB)
    assert reason(tuning, "compiled 1") == "wrong: its logits are off"
    assert ("compiled", 1) not in device.timed
    assert "signal 6" in reason(tuning, "unfused 1")
    assert "--memory-limit" in reason(tuning, "buffers 2000")


def test_a_win_that_does_not_repeat_is_dropped():
    device = Device({("compiled", 1): everywhere(2)})

    def report(progress):
        if progress.stage == "measuring the result":
            device.effects = {}

    tuning = Search(device, 300, report).run()
    assert tuning.choices == {}
    assert reason(tuning, "compiled 1").startswith("when measured again")


def test_it_keeps_to_its_time():
    device = Device(noise=0.2)
    tune(device, seconds=60)
    assert 30 < device.seconds < 70


@pytest.mark.parametrize(
    ("speedup", "fault", "expected"),
    [(1.34, None, (True, True)), (1.34, "it overflows", (True, False)), (1, None, (False, None))],
)
def test_float16_is_reported_and_never_chosen(speedup, fault, expected):
    device = Device(dtype="bfloat16", float16_speedup=speedup, verify_fault=fault)
    tuning = tune(device)
    assert (tuning.float16.is_faster, tuning.float16.verify_passed) == expected
    assert [setup.float16 for setup in device.verified] == [True] * tuning.float16.is_faster
    assert tuning.choices == {}
