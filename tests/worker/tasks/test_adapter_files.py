"""Which adapter a request gets, from the files that it names."""

import os
import shutil

import mlx.core as mx
import pytest

from mlxserve.hub.checkpoint.adapter import inspect_adapter
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.models.lora.replacing import replace_weights
from mlxserve.models.text import TextModel
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import AdapterRef
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.generate.adapters import AdapterFinder
from tests.support import adapters, checkpoints, reference
from tests.support.engine import Rig, tokens
from tests.support.server import eventually

Q_PROJ = "model.layers.0.self_attn.q_proj"


def finder(base, room=2**30):
    """Gives the adapter in a folder, for a model that leaves this much memory."""
    checkpoint = inspect(base, False)
    memory = estimate_memory(checkpoint, Settings(), True)
    found = AdapterFinder(checkpoint, Settings(memory_limit=memory.load_bytes + room), memory, None)
    return lambda folder: found.find(AdapterRef(str(folder), 0))


def test_its_key_is_its_content_and_a_newer_version_takes_its_place(models, tmp_path):
    base, folder = models / "llama", tmp_path / "tuned"
    find, rig = finder(base), Rig(base, max_batch=1)
    original = adapters.write_mlx_lm(base, folder)
    # Its weights are read lazily, and its file is about to change.
    mx.eval(original.parameters())
    first = find(folder)
    rig.run(tokens(9), adapter=first)
    assert find(shutil.copytree(folder, tmp_path / "copy")).key == first.key

    file = folder / "adapters.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert find(folder) is first

    rig.add(tokens(9))
    queued = rig.add(tokens(9, 1), adapter=first)
    retrained = adapters.write_mlx_lm(base, folder, seed=1, rank=5)
    second = find(folder)
    sequence = rig.run(tokens(9), adapter=second)
    assert second.key != first.key and sequence.num_cached == 0
    assert adapters.error(rig, sequence, retrained) < reference.TOLERANCE
    assert adapters.error(rig, queued, original) < reference.TOLERANCE
    assert rig.runner.adapters.loaded == [second]


def test_new_weights_with_the_old_size_and_mtime_get_a_new_key(models, tmp_path):
    adapters.write_mlx_lm(models / "llama", tmp_path)
    find, file = finder(models / "llama"), tmp_path / "adapters.safetensors"
    first, before = find(tmp_path), file.stat()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))

    def restore_mtime():
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        # The file system's clock may not have ticked yet.
        return file.stat().st_ctime_ns != before.st_ctime_ns

    eventually(restore_mtime)
    second = find(tmp_path)
    assert second.files.stamp == first.files.stamp and second.key != first.key


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"peft_type": "IA3"}, "`peft_type` is IA3"),
        ({"alora_invocation_tokens": [1]}, "sets `alora_invocation_tokens`"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "sets `target_parameters`"),
        ({"init_lora_weights": "pissa_niter_4"}, "`init_lora_weights` is pissa_niter_4"),
        ({"rank_pattern": {"(": 2}}, "`rank_pattern` is not a table of regular expressions"),
        ({"r": 0}, "`r` is not above 0"),
        ({"whole": ["lm_head.weight"]}, "replaces lm_head.weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, words, models, tmp_path):
    adapters.write_peft(models / "llama", tmp_path / "peft", [Q_PROJ], **options)
    with pytest.raises(ServeError, match=words):
        finder(models / "llama")(tmp_path / "peft")


def test_a_family_that_is_served_with_layers_left_out_takes_none(models, tmp_path):
    """An update would land on the layer that now has its number."""
    adapters.write_peft(models / "llama", tmp_path / "peft", [Q_PROJ])
    base = checkpoints.copy(models / "llama", tmp_path / "base", model_type="mllama")
    cause = inspect_adapter(tmp_path / "peft").why_unusable(inspect_checkpoint(base))
    assert "an mllama model takes no adapter" in cause


def test_one_that_can_never_fit_is_refused_at_once(models, tmp_path):
    adapters.write_peft(models / "llama", tmp_path / "peft", [Q_PROJ])
    with pytest.raises(ServeError, match="--memory-limit"):
        finder(models / "llama", room=100)(tmp_path / "peft")


def test_whole_weights_replace_those_of_a_model_of_its_own(models, tmp_path):
    base, folder = models / "llama", tmp_path / "peft"
    merged = adapters.write_peft(base, folder, [Q_PROJ], whole=["lm_head.weight"])
    files = inspect_adapter(folder)
    model = TextModel(inspect(base, False), True, False, lambda it: replace_weights(files, it))
    rig = Rig(merged, model=model)
    assert rig.error(rig.run(tokens(9), adapter=adapters.handle(folder))) < reference.TOLERANCE
