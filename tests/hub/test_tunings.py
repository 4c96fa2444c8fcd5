"""Stored tunings: whose they are, and which are ignored."""

import dataclasses
import json

import pytest

from mlxserve.hub.catalog import tunings
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.tuning import Tuning
from mlxserve.settings.declared import Settings
from tests.support import checkpoints

TUNING = Tuning(choices={"dense_product": 64}, in_use={"dense_product": "dense products"})
# What the first release with tunings wrote. Every later one must read it.
FORMAT_1 = {
    "format": 1,
    "chip": "Apple M1",
    "tuning": {
        "choices": {"command_buffers": 400},
        "in_use": {"command_buffers": "command buffers of 400 MB"},
        "extra_bytes": 5,
        "gains": [
            {"workload": "decoding", "before": 1, "after": 2, "noise": 0.1, "verdict": "faster"}
        ],
        "trials": [{"optimization": "a", "description": "b", "kept": False, "reason": "c"}],
        "skipped": {"gated_delta": "it has no gated delta layers"},
        "float16": {"gains": [], "is_faster": False, "verify_passed": None, "fault": None},
    },
}


@pytest.fixture
def settings(tmp_path):
    return Settings(cache_dir=str(tmp_path / "cache"), dtype="checkpoint")


@pytest.fixture
def entry(models):
    return Entry.at("small", models / "llama-4bit")


def test_a_tuning_is_for_one_shape_on_one_chip(entry, settings, tmp_path, monkeypatch):
    tunings.save_tuning(entry, settings, TUNING)

    def found(name, **config):
        copy = Entry.at(name, checkpoints.copy(entry.path, tmp_path / name, **config))
        return tunings.tuning_for(copy, settings)

    assert found("fine-tune", eos_token_id=7, transformers_version="9") == TUNING
    assert found("wider", intermediate_size=128) is None
    assert found("finer", quantization={"bits": 8, "group_size": 32}) is None
    assert tunings.tuning_for(entry, dataclasses.replace(settings, dtype="float16")) == TUNING
    assert tunings.tuning_for(entry, dataclasses.replace(settings, dtype="float32")) is None
    monkeypatch.setattr(tunings, "chip", lambda: "Apple M9")
    assert tunings.tuning_for(entry, settings) is None


def test_the_first_format_is_read(entry, settings):
    file = tunings.save_tuning(entry, settings, TUNING)
    checkpoints.write_json(file, **FORMAT_1)
    tuning = tunings.tuning_for(entry, settings)
    assert (tuning.choices, tuning.extra_bytes) == ({"command_buffers": 400}, 5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:60], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("dense products", "\udcff"), "damaged"),
        (lambda text: text.replace(": 64", ': "many"'), "damaged"),
        (lambda text: text.replace(": 64", ": -1"), "damaged"),
        (lambda text: text.replace(": 64", ": 99999999999"), "damaged"),
        (lambda text: json.dumps({"format": 2}), "needs a newer mlxserve"),
        (lambda text: json.dumps(json.loads(text) | {"mlx": "0.1"}), "is for MLX 0.1,"),
    ],
)
def test_a_stale_or_damaged_one_costs_a_line_in_the_log(entry, settings, caplog, spoil, cause):
    file = tunings.save_tuning(entry, settings, TUNING)
    file.write_text(spoil(file.read_text()), errors="surrogateescape")
    assert tunings.tuning_for(entry, settings) is None
    (line,) = caplog.messages
    assert cause in line
