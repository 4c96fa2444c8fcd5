"""LoRA adapters, each listed as a model and served by its base's worker."""

import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model

from mlxserve.hub.catalog.catalog import Catalog, scan
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config, load_config
from tests.support import adapters, checkpoints, reference
from tests.support.server import HELLO, Server, eventually, mlxserve

PROMPT = list(b"A prompt that is long enough to be kept on disk. " * 8)
LORA = {"rank": 4, "scale": 2.0, "dropout": 0.5}


def train(base, folder, seed=0, **config):
    """Write a random adapter, and return the base's log-probabilities after PROMPT with it."""
    model, _ = load_model(base)
    model = dequantize_model(model)
    model.freeze()
    linear_to_lora_layers(model, 1, LORA)
    mx.random.seed(seed)
    trained = tree_flatten(model.trainable_parameters())
    weights = {name: mx.random.normal(weight.shape) * 0.1 for name, weight in trained}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    checkpoints.write_json(
        folder / "adapter_config.json", num_layers=1, lora_parameters=LORA, **config
    )
    model.load_weights(list(weights.items()), strict=False)
    logits = model.eval()(mx.array([PROMPT]))[0, -1]
    return logits - mx.logsumexp(logits)


def ask(server, model):
    """Return the first token's log-probability, and the count of cached prompt tokens."""
    reply = server.complete(model, PROMPT, max_tokens=1, temperature=0, logprobs=0)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return reply.choices[0].logprobs.token_logprobs[0], cached


def test_an_adapter_has_its_own_name_answers_and_caches(models, tmp_path):
    base = checkpoints.copy(models / "llama-4bit", tmp_path / "models" / "base")
    tuned = train(base, tmp_path / "tuned").max().item()
    plain = reference.logprobs(base, PROMPT, [0])[0].max()
    assert abs(tuned - plain) > 20 * reference.TOLERANCE
    for name, content in {"peft": {"peft_type": "LORA"}, "cut": {"fine_tune_type": "full"}}.items():
        (tmp_path / name).mkdir()
        checkpoints.write_json(tmp_path / name / "adapter_config.json", **content)
    train(models / "gemma3", tmp_path / "foreign")
    mx.save_safetensors(str(tmp_path / "foreign" / "adapters.safetensors"), {"a": mx.zeros(1)})
    settings = tmp_path / "config.toml"
    found = train(base, base.parent / "found", seed=1, model="base").max().item()
    settings.write_text(
        '[models.base]\nadapter = ["tuned", "peft", "cut", "foreign", "gone"]\n'
        '[presets.by-name]\nmodel = "base:found"\n'
        '[presets.by-folder]\nmodel = "base"\nadapter = "tuned"\n'
    )
    flags = "--models-dir", base.parent, "--config", settings, "--cache-dir", tmp_path / "cache"

    def near(value):
        return pytest.approx(value, abs=reference.TOLERANCE)

    with Server(*flags, "--disk-cache-size", "1GB") as server:
        assert ask(server, "base") == (near(plain), 0)
        server.http.post("/models/unload", json={"model": "base"})
        assert ask(server, "base:tuned") == (near(tuned), 0)
        value, cached = ask(server, "base")
        assert (value, cached > 0) == (near(plain), True)
        pid = server.worker("base")["pid"]
        assert ask(server, "base:found") == (near(found), 0)
        assert ask(server, "by-name") == (near(found), len(PROMPT) - 1)
        assert ask(server, "by-folder") == (near(tuned), len(PROMPT) - 1)
        eventually(lambda: sorted(server.worker("base")["adapters"]) == ["found", "tuned"])

        retrained = train(base, tmp_path / "tuned", seed=2).max().item()
        assert ask(server, "base:tuned") == (near(retrained), 0)
        # As while a training run saves it.
        (tmp_path / "tuned" / "adapters.safetensors").write_bytes(b"")
        assert ask(server, "base:tuned")[0] == near(retrained)
        for name, words in {
            "peft": "adapter_model.safetensors: is missing",
            "cut": "adapters.safetensors: is missing",
            "foreign": "does not fit this model",
        }.items():
            body = {"model": f"base:{name}", "messages": HELLO}
            assert words in server.http.post("/v1/chat/completions", json=body).text
        assert server.models()["base:gone"]["problem"]["kind"] == "broken"
        assert server.models()["base"]["status"] == {"value": "loaded"}
        assert server.worker("base:tuned")["pid"] == pid


def test_with_one_model_the_adapter_answers(models, tmp_path):
    train(models / "llama", tmp_path / "tuned")
    flags = "-m", models / "llama", "--adapter", tmp_path / "tuned", "-p", "Hi", "-n", 1, "--json"
    assert json.loads(mlxserve("run", *flags).stdout)["model"] == "llama:tuned"
    assert "add -m" in mlxserve("serve", "--adapter", tmp_path / "tuned").stderr


def test_a_fine_tune_or_other_settings_need_a_worker_of_their_own(models, tmp_path):
    for name in ("shared", "apart"):
        train(models / "llama", tmp_path / name)
    adapters.write(tmp_path / "full", {"model.norm.weight": mx.ones(1)}, fine_tune_type="full")
    file = tmp_path / "config.toml"
    file.write_text(
        '[models.a]\nadapter = ["shared", "apart", "full"]\n[models."a:apart"]\nkv_bits = 8\n'
        '[models."a:shared"]\npin = true\n[presets.p]\nmodel = "a"\nadapter = "full"'
    )
    config = load_config({"config": str(file)}, {})
    entries = with_variants(Catalog([Entry.at("a", models / "llama")]), config).entries
    assert [entry.served_by.id for entry in entries] == ["a", "a", "a:apart", "a:full", "a:full"]
    assert [bool(entry.row_adapter) for entry in entries] == [False, True, False, False, False]
    assert entries[0].settings(config).pin


def test_one_in_a_models_folder_goes_to_the_base_that_it_names(models, tmp_path):
    base = checkpoints.copy(models / "llama", tmp_path / "base")
    for name, config in {
        "by-path": {"model": str(base)},
        "org/peft": {"base_model_name_or_path": "BASE"},
        "other/peft": {"model": "base"},
        "stray": {"model": "absent"},
    }.items():
        adapters.write(tmp_path / name, {"a": mx.zeros(1)}, **config)
    catalog = with_variants(scan([tmp_path]), Config())
    assert [entry.id for entry in catalog.entries] == ["base", "base:by-path", "base:peft"]
    clash, stray = catalog.warnings
    assert ("rename its folder" in clash, "names no model" in stray) == (True, True)


def test_it_has_its_bases_settings_but_is_not_pinned_with_it(models, tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(
        '[models.a]\nadapter = "x"\npin = true\ntop_k = 3\ntop_p = 0.5\n[models."a:x"]\ntop_k = 4'
    )
    config = load_config({"config": str(file)}, {})
    entries = with_variants(Catalog([Entry.at("a", models / "qwen3-vl")]), config).entries
    base, tuned = (entry.settings(config) for entry in entries)
    assert (base.adapter, base.pin, base.top_k) == ((), True, 3)
    assert (tuned.pin, tuned.top_k, tuned.top_p) == (False, 4, 0.5)
    assert ["image" in entry.unsupported_inputs for entry in entries] == [False, False]
    with pytest.raises(ServeError, match="two folders are named 'adapters'"):
        load_config({"config": str(file), "adapter": ["a/adapters", "b/adapters/"]}, {})
