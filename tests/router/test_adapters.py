"""LoRA adapters, each served as a model of its own."""

import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model

from mlxserve.hub.catalog.entry import Entry, with_adapters
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import load_config
from tests.support import checkpoints, reference
from tests.support.server import HELLO, Server, mlxserve

PROMPT = list(b"A prompt that is long enough to be kept on disk. " * 8)
LORA = {"rank": 4, "scale": 2.0, "dropout": 0.5}


def train(base, folder, seed=0):
    """Write a random adapter, and return the base's log-probabilities after PROMPT with it."""
    model, _ = load_model(base)
    model = dequantize_model(model)
    model.freeze()
    linear_to_lora_layers(model, 1, LORA)
    mx.random.seed(seed)
    trained = tree_flatten(model.trainable_parameters())
    weights = {name: mx.random.normal(weight.shape) * 0.1 for name, weight in trained}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    checkpoints.write_json(folder / "adapter_config.json", num_layers=1, lora_parameters=LORA)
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
    settings.write_text('[models.base]\nadapter = ["tuned", "peft", "cut", "foreign", "gone"]\n')
    flags = "--models-dir", base.parent, "--config", settings, "--cache-dir", tmp_path / "cache"

    def near(value):
        return pytest.approx(value, abs=reference.TOLERANCE)

    with Server(*flags, "--disk-cache-size", "1GB") as server:
        assert ask(server, "base") == (near(plain), 0)
        server.http.post("/models/unload", json={"model": "base"})
        assert ask(server, "base:tuned") == (near(tuned), 0)
        value, cached = ask(server, "base")
        assert (value, cached > 0) == (near(plain), True)
        assert server.worker("base")["pid"] != server.worker("base:tuned")["pid"]
        for name, words in {
            "peft": "adapter_model.safetensors: is missing",
            "cut": "adapters.safetensors: is missing",
            "foreign": "does not fit this model",
        }.items():
            body = {"model": f"base:{name}", "messages": HELLO}
            assert words in server.http.post("/v1/chat/completions", json=body).text
        assert server.states()["base:gone"] == "unloaded"
        assert server.models()["base"]["status"] == {"value": "loaded"}


def test_with_one_model_the_adapter_answers(models, tmp_path):
    train(models / "llama", tmp_path / "tuned")
    flags = "-m", models / "llama", "--adapter", tmp_path / "tuned", "-p", "Hi", "-n", 1, "--json"
    assert json.loads(mlxserve("run", *flags).stdout)["model"] == "llama:tuned"
    assert "add -m" in mlxserve("serve", "--adapter", tmp_path / "tuned").stderr


def test_it_has_its_bases_settings_but_is_not_pinned_with_it(models, tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(
        '[models.a]\nadapter = "x"\npin = true\ntop_k = 3\ntop_p = 0.5\n[models."a:x"]\ntop_k = 4'
    )
    config = load_config({"config": str(file)}, {})
    entries = with_adapters([Entry.at("a", models / "qwen3-vl")], config)
    base, tuned = (entry.settings(config) for entry in entries)
    assert (base.adapter, base.pin, base.top_k) == ((), True, 3)
    assert (tuned.pin, tuned.top_k, tuned.top_p) == (False, 4, 0.5)
    assert ["image" in entry.unsupported_inputs for entry in entries] == [False, True]
    with pytest.raises(ServeError, match="two folders are named 'adapters'"):
        load_config({"config": str(file), "adapter": ["a/adapters", "b/adapters/"]}, {})
