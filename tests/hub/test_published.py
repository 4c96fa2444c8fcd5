"""Which models have a published drafter, and which of its drafters a model is served with."""

import json

import pytest

from mlxserve.hub.catalog.catalog import scan_served
from mlxserve.hub.checkpoint.drafter_memory import estimated_bytes
from mlxserve.hub.checkpoint.footprint import footprint
from mlxserve.hub.published import drafters_for
from mlxserve.settings.sources import Config
from tests.support.hub import WEIGHTS, cached, write
from tests.support.published import BLOCK, BLOCK_FILES, HEAD, HEAD_FILES, TARGET, TARGET_FILES


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("Qwen/Qwen3.6-27B", "Qwen3.6-27B-MTP-4bit"),
        ("mlx-community/Qwen3.6-27B-OptiQ-4bit@v2", "Qwen3.6-27B-MTP-4bit"),
        ("unsloth/Qwen3.6-27B-UD-MLX-4bit", "Qwen3.6-27B-MTP-4bit"),
        ("lmstudio-community/Qwen3.8-27B-MLX-8bit", "Qwen3.8-27B-DFlash2"),
        ("mlx-community/Qwen3-4B-4bit-DWQ", "dspark_qwen3_4b_block7"),
        ("mlx-community/gemma-4-31b-it-mxfp4", "gemma-4-31B-it-assistant-bf16"),
        ("mlx-community/gemma-4-31b-it-qat-4bit", "gemma-4-31B-it-qat-assistant-4bit"),
        ("mlx-community/Meta-Llama-3.1-8B-Instruct-4bit", "LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    ],
)
def test_a_conversion_has_the_drafter_of_its_original(name, drafter):
    assert drafters_for(name)[0].repository.endswith(f"/{drafter}")


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen3-4B-Base",
        "Qwen/Qwen3-Embedding-4B",
        "google/gemma-4-31B",
        "mlx-community/Qwen3-4B-Instruct-2507-4bit",
        "mlx-community/Josiefied-Qwen3-8B-4bit",
        "mlx-community/Qwen3.6-27B-4bit-abliterated",
        "mlx-community/Qwen3.6-27B-MTP-4bit",
        "mlx-community/gemma-4-31B-it-assistant-bf16",
        "somebody/Qwen3.6-27B",
        "google/Qwen3.6-27B",
        "Qwen3.6-27B",
    ],
)
def test_other_weights_of_the_same_shape_have_none(name):
    assert drafters_for(name) == []


def test_a_drafter_is_estimated_as_it_will_be_quantized():
    four_bits = {"quantization": {"bits": 4}}
    assert estimated_bytes(3200, {}, four_bits) == 900
    assert estimated_bytes(3200, four_bits, four_bits) == estimated_bytes(3200, {}, {}) == 3200


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def drafter_of(folder, **given):
    config = Config({"models_dir": (str(folder),), "cache_dir": str(folder / "cache")} | given)
    drafter = scan_served(config).require(TARGET).drafter
    return drafter and drafter.name


def test_a_model_takes_the_best_of_its_drafters_that_fits(cache):
    cached(cache, TARGET, TARGET_FILES)
    assert drafter_of(cache) is None
    # As the Hub may spell it.
    cached(cache, HEAD.upper(), HEAD_FILES)
    assert drafter_of(cache) == "MTP head QWEN3.8-27B-MTP-4BIT"
    cached(cache, BLOCK, BLOCK_FILES)
    assert drafter_of(cache) == "DFlash2 Qwen3.8-27B-DFlash2"
    assert drafter_of(cache, memory_limit=footprint(len(WEIGHTS) + 4)).startswith("MTP head")
    assert drafter_of(cache, draft_model="") is drafter_of(cache, speculation=False) is None


def test_its_own_head_gives_way_only_to_one_that_is_faster_and_of_its_shape(cache):
    cached(cache, TARGET, TARGET_FILES | {"mtp.safetensors": WEIGHTS})
    cached(cache, HEAD, HEAD_FILES)
    wide = json.loads(BLOCK_FILES["config.json"]) | {"hidden_size": 16}
    cached(cache, BLOCK, BLOCK_FILES | {"config.json": json.dumps(wide).encode()})
    assert drafter_of(cache) == "MTP head"
    cached(cache, "z-lab/Qwen3.8-27B-DFlash2", BLOCK_FILES)
    assert drafter_of(cache) == "DFlash2 Qwen3.8-27B-DFlash2"


def test_a_model_in_lm_studios_layout_finds_its_drafter_in_the_cache(cache, tmp_path):
    write(tmp_path / "studio" / TARGET, TARGET_FILES)
    cached(cache, HEAD, HEAD_FILES)
    assert drafter_of(tmp_path / "studio") == "MTP head Qwen3.8-27B-MTP-4bit"
