"""Listings say which drafter a model has, count its memory, and give its acceptance."""

import json

import pytest

from mlxserve.hub.catalog.catalog import scan_served
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.drafters import TRAINED_KEY, trained_folder
from mlxserve.hub.checkpoint.footprint import PROCESS_BYTES, footprint
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.worker.tasks.generate.input_processor import InputProcessor
from tests.support import drafters
from tests.support.hub import WEIGHTS, User, changed, write
from tests.support.server import Server

# A drafter adds its tensors, which in these weights are four bytes.
ALONE, PAIRED = footprint(len(WEIGHTS)), footprint(len(WEIGHTS) + 4)


def files(**config):
    return changed({"config.json": json.dumps({"hidden_size": 8} | config).encode()})


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A function that gives a model's entry and problem under some settings."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = tmp_path / "models"
    write(folder / "plain", files(model_type="llama"))
    write(folder / "headed", files(model_type="qwen3_5") | {"mtp.safetensors": WEIGHTS})
    write(folder / "org" / "helper", files(model_type="gemma4_assistant"))
    write(folder / "odd", files(model_type="qwen3", dflash_config={"target_layer_ids": 3}))
    write(folder / "wide", files(model_type="gemma4_assistant", backbone_hidden_size=16))

    def describe(name, **given):
        config = Config({"models_dir": (str(folder),), "cache_dir": str(tmp_path)} | given)
        entry, settings = scan_served(config).require(name), config.settings()
        return entry, entry.problem(settings, settings.memory_bytes)

    return describe


@pytest.mark.parametrize(
    ("name", "settings", "drafter", "problem"),
    [
        ("plain", {}, None, None),
        ("headed", {}, "MTP head", None),
        ("headed", {"chat_template_kwargs": {"a": []}}, "MTP head", None),
        ("headed", {"speculation": False}, None, None),
        # A drafter that nobody named gives way, and one that was named does not.
        ("headed", {"memory_limit": ALONE}, None, None),
        (
            "plain",
            {"draft_model": "headed", "memory_limit": ALONE},
            "draft model headed",
            "too_large",
        ),
        ("plain", {"draft_model": "helper"}, "Gemma assistant helper", None),
        ("plain", {"draft_model": "wide"}, "Gemma assistant wide", "wrong_drafter"),
        ("plain", {"draft_model": "odd"}, None, None),
        ("plain", {"draft_model": "org/absent"}, None, None),
        ("wide", {"draft_model": "helper"}, None, None),
    ],
)
def test_the_drafter_is_part_of_the_verdict(listed, name, settings, drafter, problem):
    entry, found = listed(name, **settings)
    assert (entry.drafter and entry.drafter.name, found and found.kind) == (drafter, problem)
    assert entry.memory(Settings()).load_bytes == (PAIRED if drafter else ALONE)


def test_a_wrong_drafter_is_named_without_its_path(listed):
    _, problem = listed("plain", draft_model="wide")
    assert problem.message.startswith("--draft-model wide is for a model with a hidden size of 16")


def test_a_drafters_cache_shortens_the_usable_context(listed, tmp_path):
    layers = {"num_hidden_layers": 2, "num_attention_heads": 1, "max_position_embeddings": 10**9}
    write(tmp_path / "models" / "deep", files(model_type="llama", **layers))
    write(tmp_path / "models" / "block", files(model_type="qwen3", dflash_config={}, **layers))
    alone, paired = (
        listed("deep", draft_model=name)[0].usable_context(Settings(), 2**30)
        for name in ("", "block")
    )
    assert paired == pytest.approx(alone / 2, rel=0.01)


@pytest.mark.parametrize("name", ["llama", "llama-4bit"])
@pytest.mark.parametrize("given", [{}, {"dtype": "float32"}, {"kv_bits": 4}])
def test_a_listing_and_a_worker_agree(models, name, given):
    limit = PROCESS_BYTES + 2**24
    config = Config(given | {"draft_model": str(models / "llama-4bit"), "memory_limit": limit})
    entry, settings = Entry.at(name, models / name).configured(config), config.settings()
    worker = InputProcessor(str(entry.path), settings, on_cpu=False)
    assert entry.drafter is not None and entry.drafter == worker.drafter
    assert entry.memory(settings) == worker.memory
    assert entry.usable_context(settings, limit) == worker.describe().context_length


def test_a_head_is_listed_as_soon_as_it_is_trained(listed, tmp_path):
    entry, _ = listed("plain")
    assert entry.drafter is None
    folder = trained_folder(entry.path, Config({"cache_dir": str(tmp_path)}).settings())
    write(folder, files(model_type="llama", **{TRAINED_KEY: {}}))
    entry, _ = listed("plain")
    assert (entry.drafter.name, entry.memory(Settings()).load_bytes) == ("trained head", PAIRED)


def test_the_server_ps_and_show_give_its_acceptance(models, tmp_path):
    variables = {"MLXSERVE_MODELS_DIR": models, "MLXSERVE_DRAFT_MODEL": "llama-4bit"}
    with Server(**variables) as server:
        user = User(tmp_path, MLXSERVE_PORT=server.http.base_url.port, **variables)
        before = server.models()["llama"]["drafter"]
        assert before == {
            "name": "draft model llama-4bit",
            "acceptance": None,
            "looks_broken": False,
        }
        # A draft model as slow as its target is tried only now and then.
        options = {"max_tokens": 60, "temperature": 0}
        for turn in range(300):
            if server.complete("llama", f"Hello {turn}", **options).timings["draft_n_accepted"]:
                break
        model = server.models()["llama"]
        drafted, accepted = model["worker"]["drafted_tokens"], model["worker"]["accepted_tokens"]
        assert 0 < accepted <= drafted
        assert model["drafter"] == before | {"acceptance": accepted / drafted}
        words = f"draft model llama-4bit ({accepted / drafted:.0%} accepted)"
        assert words in user("ps").stdout
        assert words in user("show", "llama").stdout
        assert "looks broken" not in server.log


def test_a_drafter_that_is_hardly_ever_right_is_called_broken(tmp_path):
    target, untrained = drafters.build(tmp_path / "models", "dflash")
    variables = {"MLXSERVE_MODELS_DIR": target.parent, "MLXSERVE_DRAFT_MODEL": untrained.folder}
    with Server(**variables) as server:
        for turn in range(300):
            server.complete("llama", f"Hello {turn}", max_tokens=60, temperature=0)
            if server.models()["llama"]["drafter"]["looks_broken"]:
                break
        user = User(tmp_path, MLXSERVE_PORT=server.http.base_url.port, **variables)
        assert "% accepted, looks broken)" in user("ps").stdout
        assert server.log.count("The drafter of llama looks broken") == 1
