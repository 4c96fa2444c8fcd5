"""Checkpoints as they are really found on disk: odd, broken, or carrying code."""

import re

import mlx.core as mx
import openai
import pytest

from mlxserve.models.text import TextModel
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Sampling
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.generate.input_processor import InputProcessor
from tests.support import checkpoints
from tests.support.checkpoints import write_json
from tests.support.engine import Rig, reply, tokens
from tests.support.server import Server


@pytest.fixture
def folder(models, tmp_path):
    return checkpoints.copy(models / "llama", tmp_path / "model")


def load(folder, on_cpu=True, **settings):
    intake = InputProcessor(str(folder), Settings(**settings), on_cpu)
    TextModel(intake.checkpoint, intake.float32, intake.settings.trust_remote_code)
    return intake


def shard(folder, count):
    weights = list(mx.load(str(folder / "model.safetensors")).items())
    for number in range(count):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        mx.save_safetensors(str(folder / name), dict(weights[number::count]))
    (folder / "model.safetensors").unlink()


def test_a_stale_index_and_resource_forks_beside_whole_weights(models, folder):
    shard(folder, 2)
    stale = {"lm_head.weight": "model-00005-of-00005.safetensors"}
    write_json(folder / "model.safetensors.index.json", weight_map=stale)
    for name in ("._model-00001-of-00002.safetensors", "._config.json", ".DS_Store"):
        (folder / name).write_bytes(b"\0\5\26\7")
    assert reply(Rig(folder).run(tokens(9))) == reply(Rig(models / "llama").run(tokens(9)))


def test_a_folder_whose_name_looks_like_a_pattern(models, tmp_path):
    folder = checkpoints.copy(models / "llama", tmp_path / "llama [4bit]")
    assert reply(Rig(folder).run(tokens(9))) == reply(Rig(models / "llama").run(tokens(9)))


def test_a_missing_shard_is_named(folder):
    shard(folder, 3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ServeError, match=r"model-00002-of-00003\.safetensors: is missing"):
        load(folder)


@pytest.mark.parametrize("damage", ["remove", "empty", "halve"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"],
)
def test_a_damaged_file_is_named(folder, name, damage):
    file = folder / name
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 * (damage == "halve")])
    if (name, damage) == ("tokenizer_config.json", "remove"):
        assert load(folder).describe().chat_template == checkpoints.TEMPLATE
    else:
        with pytest.raises(ServeError, match=f"^model/{re.escape(name)}: "):
            load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "made_up"}, "made_up"),
        ({"model_type": None}, "model_type"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"hidden_size": 32}, "shape"),
        ({"quantization": "4bit"}, "quantization"),
        ({"text_config": [1]}, "text_config"),
    ],
)
def test_a_config_that_does_not_fit_is_named(folder, change, cause):
    write_json(folder / "config.json", **change)
    with pytest.raises(ServeError, match=rf"config\.json: .*{cause}"):
        load(folder)


def test_sampling_defaults_and_every_end_token(folder):
    write_json(folder / "config.json", eos_token_id=1)
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None, "bos_token_id": 9}
    write_json(folder / "generation_config.json", eos_token_id=[2, 3], **defaults)
    checkpoint = load(folder).checkpoint
    assert checkpoint.sampling == Sampling(temperature=0.6, top_k=20, top_p=0.95)
    assert checkpoint.end_tokens == {1, 2, 3}


@pytest.mark.parametrize(
    ("on_cpu", "settings", "float32"),
    [
        (True, {}, True),
        (True, {"memory_limit": 100_000}, False),
        (True, {"dtype": "checkpoint"}, False),
        (False, {}, False),
        (False, {"dtype": "float32"}, True),
    ],
)
def test_float32_is_for_a_cpu_with_room(models, on_cpu, settings, float32):
    assert load(models / "llama-4bit", on_cpu, **settings).float32 is float32


class TestCodeInACheckpoint:
    @pytest.fixture
    def ran(self, folder):
        marker = folder.parent / "ran"
        (folder / "own.py").write_text(
            f"open({str(marker)!r}, 'w').close()\n"
            "from mlx_lm.models.llama import Model, ModelArgs\n"
        )
        return marker.exists

    def test_runs_only_when_trusted(self, folder, ran):
        write_json(folder / "config.json", model_file="own.py")
        with pytest.raises(ServeError, match="--trust-remote-code"):
            load(folder)
        assert not ran()
        load(folder, trust_remote_code=True)
        assert ran()

    def test_a_tokenizer_that_needs_its_code_is_refused(self, folder, ran):
        (folder / "tokenizer.json").unlink()
        write_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", None]})
        with pytest.raises(ServeError, match="--trust-remote-code"):
            load(folder)
        assert not ran()

    def test_that_is_only_mentioned_is_no_obstacle(self, folder, ran):
        write_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
        write_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", None]})
        assert load(folder).describe().context_length == checkpoints.CONTEXT
        assert not ran()


def test_a_broken_model_leaves_the_others_serving_and_works_once_mended(models, folder):
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-9])
    checkpoints.copy(models / "llama", folder.parent / "layers", num_hidden_layers=3)
    with Server("--models-dir", folder.parent, "--models-dir", models) as server:
        with server.endless("llama") as other:
            with pytest.raises(openai.InternalServerError, match=r"model\.safetensors: is trunc"):
                server.chat("model", stream=True)
            with pytest.raises(openai.InternalServerError, match=r"layers/config\.json"):
                server.chat("layers", stream=True)
            assert next(other).choices
        assert "model.safetensors" in server.models()["model"]["status"]["error"]
        assert server.http.get("/health").status_code == 200
        (folder / "model.safetensors").write_bytes(weights)
        assert server.chat("model").choices


def test_a_family_that_cannot_batch_says_so_and_serves_in_turn(server):
    assert len(server.chat("llama4", n=2).choices) == 2
    assert server.worker("llama4")["batching"] is False
    assert "ChunkedKVCache" in server.worker("llama4")["unbatched_because"]
    server.chat("llama")
    assert server.worker("llama")["batching"] is True
