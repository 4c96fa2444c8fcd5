"""Every loader reads the weight files that the verdict counts, and no others."""

import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mlxserve.engine.kv_cache.disk.identity import open_store
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.weights import INDEX
from mlxserve.hub.convert import Conversion
from mlxserve.models.checkpoint import inspect
from mlxserve.models.loading import build_lazily
from mlxserve.models.text import TextModel
from mlxserve.models.vision import VisionModel
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.worker.jobs.convert import convert
from mlxserve.worker.tasks.embed.loaders import loader_for
from mlxserve.worker.tasks.transcribe.models.base import SpeechModel
from tests.support import checkpoints
from tests.support.checkpoints import write_json

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
TOWER = "optiq/optiq_vision.safetensors"


def speech(checkpoint):
    model = SpeechModel(checkpoint, trusted=False)
    model.load(float32=False)
    return model._module


LOADERS = {
    "llama": lambda checkpoint: TextModel(checkpoint, False, False).language_model,
    "qwen3-vl": lambda checkpoint: VisionModel(checkpoint, False, False, None, 1).module,
    "bert": lambda checkpoint: build_lazily(checkpoint, False, loader_for("bert", ranks=False)),
    "parakeet": speech,
    "voxtral": speech,
}


def assert_same_weights(name, folder, original):
    found, expected = (
        dict(tree_flatten(LOADERS[name](inspect(path, False)).parameters()))
        for path in (folder, original)
    )
    assert found.keys() == expected.keys()
    assert all(mx.array_equal(found[key], expected[key]) for key in expected)


def split(folder, file_of, indexed=True):
    """Move each tensor to the file that `file_of` gives for its number and its name."""
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    (folder / "model.safetensors").unlink()
    weight_map = {name: file_of(number, name) for number, name in enumerate(weights)}
    for file in set(weight_map.values()):
        (folder / file).parent.mkdir(exist_ok=True)
        own = {name: weights[name] for name in weights if weight_map[name] == file}
        mx.save_safetensors(str(folder / file), own)
    if indexed:
        write_json(folder / INDEX, weight_map=weight_map)
    return weights


def with_strays(source, target):
    """A copy in two shards, with other weights of the same shapes lying about."""
    weights = split(checkpoints.copy(source, target), lambda number, _: SHARDS[number % 2])
    (target / "checkpoint-500").mkdir()
    for name in ("model", "model_old", "zz", "checkpoint-500/model"):
        mx.save_safetensors(str(target / name), {key: w * 0 for key, w in weights.items()})
    return target


@pytest.mark.parametrize("name", ["llama", "qwen3-vl", "bert", "parakeet"])
def test_the_index_decides(models, tmp_path, name):
    folder = with_strays(models / name, tmp_path / name)
    entry = Entry.at(name, folder)
    assert entry.checkpoint.fault is None
    assert entry.checkpoint.stored_bytes == sum((folder / shard).stat().st_size for shard in SHARDS)
    assert_same_weights(name, folder, models / name)


def test_convert_reads_what_the_index_names(models, tmp_path):
    sources = {"plain": models / "llama", "stray": with_strays(models / "llama", tmp_path / "in")}
    for name, source in sources.items():
        convert(Conversion(str(source), str(tmp_path / name), 4, 32, False))
    assert_same_weights("llama", tmp_path / "stray", tmp_path / "plain")


@pytest.mark.parametrize("lost", [INDEX, SHARDS[1]])
def test_two_sets_are_never_mixed_or_chosen_by_chance(models, tmp_path, lost):
    folder = with_strays(models / "llama", tmp_path / "model")
    (folder / lost).unlink()
    assert ("two sets" if lost == INDEX else f"{lost}: is missing") in Entry.at(
        "m", folder
    ).checkpoint.fault


def test_an_index_may_name_files_that_no_library_looks_for(models, tmp_path):
    folder = checkpoints.copy(models / "llama", tmp_path / "model")
    split(folder, lambda number, _: ["layers-0.safetensors", "more/rest.safetensors"][number % 2])
    assert_same_weights("llama", folder, models / "llama")


@pytest.mark.parametrize("indexed", [True, False])
def test_a_vision_tower_in_a_file_apart(models, tmp_path, indexed):
    folder = checkpoints.copy(models / "qwen3-vl", tmp_path / "model")
    split(folder, lambda _, name: TOWER if "vision" in name else "model.safetensors", indexed)
    assert "image" not in Entry.at("m", folder).unsupported_inputs
    assert_same_weights("qwen3-vl", folder, models / "qwen3-vl")
    shutil.rmtree(folder / "optiq")
    entry = Entry.at("m", folder)
    assert entry.checkpoint.fault is None and "no vision tower" in entry.lost_inputs["image"]


def test_voxtral_realtime_loads_the_set_that_mlx_audio_can_map(models, tmp_path):
    folder = checkpoints.copy(models / "voxtral", tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    mx.save_safetensors(str(folder / "model"), {"audio_tower.norm.weight": mx.ones(4)})
    assert_same_weights("voxtral", folder, models / "voxtral")
    (folder / "consolidated.safetensors").unlink()
    assert "pull the model again" in Entry.at("m", folder).checkpoint.fault


def test_the_disk_cache_follows_weights_in_a_subfolder(models, tmp_path):
    folder = checkpoints.copy(models / "qwen3-vl", tmp_path / "model")
    split(folder, lambda _, name: TOWER if "vision" in name else "model.safetensors")
    cache = DiskCacheFolder(Settings(cache_dir=str(tmp_path / "cache")))
    before = open_store(cache, [folder], (), None).name
    (folder / TOWER).write_bytes((folder / TOWER).read_bytes()[:-1] + b"x")
    assert open_store(cache, [folder], (), None).name != before
