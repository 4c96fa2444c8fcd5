"""`mlxserve convert`, on tiny checkpoints."""

import json
import signal

import mlx.core as mx
import psutil
import pytest
from mlx_lm.utils import load_model

from mlxserve.hub.catalog.catalog import scan
from mlxserve.hub.checkpoint.heads import has_mtp_head
from tests.support import checkpoints
from tests.support.hub import assert_fails, write
from tests.support.server import eventually


def test_a_text_model_is_quantized_with_its_head_and_then_listed(user, models, tmp_path):
    source = checkpoints.copy(models / "qwen3.5", tmp_path / "my [qwen]")
    weights = mx.load(str(models / "qwen3.5" / "model.safetensors"))
    head = {"mtp.norm.weight": mx.arange(4.0), "mtp.fc.weight": mx.eye(4)}
    mx.save_safetensors(str(source / "model.safetensors"), weights | head, {"format": "pt"})
    result = user("convert", source, "--bits", 8, "--group-size", 32)
    assert result.returncode == 0, result.stderr

    (listed,) = user.json("list")
    assert (listed["id"], listed["precision"], listed["problem"]) == (
        "my [qwen]-8bit",
        "8bit",
        None,
    )
    converted = checkpoints.copy(listed["path"], tmp_path / "converted")
    kept, metadata = mx.load(str(converted / "mtp.safetensors"), return_metadata=True)
    assert has_mtp_head(converted) and metadata == {"format": "pt"}
    assert kept.keys() == head.keys() and all(mx.array_equal(kept[key], head[key]) for key in head)
    tokens = mx.arange(65, 75)[None]
    before, after = (load_model(folder)[0](tokens) for folder in (models / "qwen3.5", converted))
    assert 0 < mx.abs(after - before).mean() < 0.05 * mx.abs(before).mean()
    assert_fails(user("convert", source, "--bits", 8), "already exists")
    assert_fails(user("convert", listed["id"]), "already quantized")


def test_a_vision_model_keeps_its_tower_and_takes_no_stray_folder(user, models, tmp_path):
    source = write(checkpoints.copy(models / "qwen3-vl", tmp_path / "vl"), {".git/pack": b"big"})
    output = tmp_path / "new" / "small"
    result = user("convert", source, "--group-size", 32, "--output", output)
    assert result.returncode == 0, result.stderr
    (entry,) = scan([output.parent]).entries
    assert (entry.checkpoint.precision, entry.checkpoint.fault, list(entry.unsupported_inputs)) == (
        "4bit",
        None,
        ["audio"],
    )
    assert list(output.parent.iterdir()) == [output] and not (output / ".git").exists()


def test_a_conversion_that_fails_leaves_nothing(user, models, tmp_path):
    layers = json.loads((models / "llama" / "config.json").read_text())["num_hidden_layers"]
    source = checkpoints.copy(models / "llama", tmp_path / "short", num_hidden_layers=layers + 1)
    result = user("convert", source, "--output", tmp_path / "out" / "model")
    assert result.returncode == 1 and "cannot convert short" in result.stderr
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_conversion_that_is_stopped_leaves_nothing(user, models, tmp_path, ending):
    with user.starting("convert", models / "llama", "--output", tmp_path / "out" / "m") as command:
        (converter,) = eventually(psutil.Process(command.pid).children)
        eventually(lambda: converter.cpu_times().user > 0.05)
        command.send_signal(ending)
        command.communicate()
    eventually(lambda: not list((tmp_path / "out").iterdir()))
    eventually(lambda: not converter.is_running() or converter.status() == psutil.STATUS_ZOMBIE)
