"""Searching a stand-in for the Hub, and matching Ollama's and GGUF's names to MLX conversions."""

import json

import pytest
from huggingface_hub import HfApi, constants

from mlxserve.bench.process import free_port
from mlxserve.hub.download import asking
from mlxserve.hub.download.download import judge
from mlxserve.hub.search import api, verdicts
from mlxserve.hub.search.matching import Wanted
from mlxserve.hub.search.search import search
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from tests.support.hub import MODEL, WEIGHTS, Hub, changed

LIMITED = (429, {"RateLimit": '"api";r=0;t=240'})
NAMES = """
    Qwen3-8B-8bit Qwen3-8B-4bit Qwen3-8B-bf16 Qwen3-0.6B-4bit Qwen3-4B-4bit Qwen3-14B-4bit
    Qwen3.5-4B-4bit Qwen3-VL-8B-Instruct-4bit Qwen3-30B-A3B-4bit Qwen3-Coder-30B-A3B-Instruct-4bit
    DeepSeek-R1-0528-Qwen3-8B-4bit Qwen2.5-VL-7B-Instruct-4bit Qwen2.5-7B-Instruct-4bit
    Llama-3.2-3B-4bit Llama-3.2-3B-Instruct-4bit Llama-3.2-11B-Vision-Instruct-4bit
    Meta-Llama-3.1-8B-Instruct-4bit Meta-Llama-3-8B-Instruct-4bit gemma-3-4b-pt-4bit
    gemma-3-4b-it-4bit gemma-3-4b-it-8bit gemma-3n-E4B-it-4bit gemma-3-270m-it-4bit phi-4-4bit
    Phi-4-mini-instruct-4bit Mistral-7B-Instruct-v0.3-4bit Mixtral-8x7B-Instruct-v0.1-4bit
    Mistral-Small-3.2-24B-Instruct-2506-4bit gpt-oss-20b-MXFP4-Q8 nomic-embed-text-v1.5
"""
CONVERSIONS = [f"mlx-community/{name}" for name in NAMES.split()]


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(asking, "_RETRY_SECONDS", (0, 0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        verdicts._remembered.cache_clear()
        yield hub


def find(query, limit=10):
    return search(query, limit, Settings(), 8 * 2**30)


def ids(query, limit=10):
    return [found.id.partition("/")[2] for found in find(query, limit).models]


def configured(**config):
    return changed({"config.json": json.dumps(config).encode()})


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("qwen3:8b", "Qwen3-8B-4bit"),
        ("qwen3:8b-q8_0", "Qwen3-8B-8bit"),
        ("qwen3:8b-fp16", "Qwen3-8B-bf16"),
        ("qwen3:4b", "Qwen3-4B-4bit"),
        ("qwen3:0.6b", "Qwen3-0.6B-4bit"),
        ("qwen3:30b", "Qwen3-30B-A3B-4bit"),
        ("qwen3-coder:30b-a3b-q4_K_M", "Qwen3-Coder-30B-A3B-Instruct-4bit"),
        ("qwen2.5vl:7b", "Qwen2.5-VL-7B-Instruct-4bit"),
        ("deepseek-r1:8b", "DeepSeek-R1-0528-Qwen3-8B-4bit"),
        ("llama3.2:latest", "Llama-3.2-3B-Instruct-4bit"),
        ("llama3.2:3b-text-q4_0", "Llama-3.2-3B-4bit"),
        ("llama3.2-vision:11b", "Llama-3.2-11B-Vision-Instruct-4bit"),
        ("https://ollama.com/library/llama3:8b", "Meta-Llama-3-8B-Instruct-4bit"),
        ("https://ollama.com/library/phi4", "phi-4-4bit"),
        ("gemma3:4b-it-q4_K_M", "gemma-3-4b-it-4bit"),
        ("gemma3:270m", "gemma-3-270m-it-4bit"),
        ("gemma3n:e4b", "gemma-3n-E4B-it-4bit"),
        ("phi4:latest", "phi-4-4bit"),
        ("phi4:14b", "phi-4-4bit"),
        ("mistral:7b", "Mistral-7B-Instruct-v0.3-4bit"),
        ("mixtral:8x7b", "Mixtral-8x7B-Instruct-v0.1-4bit"),
        ("mistral-small3.2:24b", "Mistral-Small-3.2-24B-Instruct-2506-4bit"),
        ("gpt-oss:20b", "gpt-oss-20b-MXFP4-Q8"),
        ("nomic-embed-text:v1.5", "nomic-embed-text-v1.5"),
        ("hf.co/unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", "Qwen3-8B-4bit"),
        ("bartowski/Qwen_Qwen3-8B-GGUF:Q8_0", "Qwen3-8B-8bit"),
        ("org/Meta-Llama-3.1-8B-Instruct-i1-GGUF", "Meta-Llama-3.1-8B-Instruct-4bit"),
        ("google/gemma-3-4b-it-qat-q4_0-gguf", "gemma-3-4b-it-4bit"),
        ("https://huggingface.co/o/gemma-3-4b-it-GGUF/blob/main/g.Q8_0.gguf", "gemma-3-4b-it-8bit"),
        ("qwen3:32b", None),
        ("llama3.3:70b", None),
    ],
)
def test_a_name_leads_to_its_conversion(hub, name, best):
    for conversion in CONVERSIONS:
        hub.publish(conversion)
    assert next(iter(ids(name, 1)), None) == best


def test_a_relative_is_no_conversion_and_a_known_publisher_comes_first():
    wanted = Wanted.parse("qwen3:8b")
    ranked = wanted.ranked(["some/Qwen3-8B-abliterated-4bit", "some/Qwen3-8B-4bit", *CONVERSIONS])
    assert ranked[:2] == ["mlx-community/Qwen3-8B-4bit", "some/Qwen3-8B-4bit"]
    assert len(ranked) == 4 and all(map(wanted.is_exactly, ranked))
    assert not Wanted.parse("qwen3:8b-q8_0").is_exactly(ranked[0])


def test_words_match_in_any_order_and_spelling(hub):
    for downloads, conversion in enumerate(CONVERSIONS):
        hub.publish(conversion, downloads)
    hub.repositories["Qwen/Qwen3-4B"] = MODEL
    assert ids("4b QWEN3") == ["Qwen3.5-4B-4bit", "Qwen3-4B-4bit"]
    assert ids("instruct llama3.2 3b") == ["Llama-3.2-3B-Instruct-4bit"]
    assert ids("https://huggingface.co/mlx-community/phi-4-4bit") == ["phi-4-4bit"]
    assert ids("a&b=%s [") == []


def test_the_verdicts_are_a_pulls(hub, tmp_path):
    index = json.dumps({"weight_map": {"w": "part.safetensors"}}).encode()
    crossing = {"config_sentence_transformers.json": b'{"model_type": "CrossEncoder"}'}
    kokoro = configured(istftnet={}, plbert={}, vocab={}) | {"voices/af_a.safetensors": WEIGHTS}
    repositories = {
        "chat": configured(model_type="qwen3", quantization={"bits": 4, "group_size": 64}),
        "embedding": configured(model_type="qwen3"),
        "crossing": configured(model_type="bert") | crossing,
        "whisper": {"config.json": b'{"n_audio_state": 1}', "weights.npz": b"12"},
        "kokoro": kokoro,
        "indexed": changed({"model.safetensors": None, "part.safetensors": WEIGHTS})
        | {"model.safetensors.index.json": index},
        "odd": configured(model_type="odd"),
        "7bit": configured(model_type="llama", quantization={"bits": 7}),
        "coded": configured(model_type="odd", model_file="odd.py"),
        "mute": changed({"tokenizer.json": None}),
    }
    hub.repositories["openai/whisper-tiny"] = MODEL
    for name, files in repositories.items():
        hub.publish(f"org/x-{name}", files=files)
    results = find("x").models
    assert [found.fits for found in results] == [True] * 6 + [False] * 4
    for found in results:
        verdict = judge(found.id, Settings(), tmp_path, lambda _: None)
        checkpoint = verdict.entry.checkpoint
        assert found.task == (None if checkpoint.unsupported else checkpoint.task)
        assert found.size_bytes == checkpoint.stored_bytes
        assert found.memory_bytes == verdict.memory_bytes
        assert getattr(found.problem, "kind", None) == getattr(verdict.problem, "kind", None)


def test_one_bad_repository_spoils_no_other(hub):
    hub.publish("org/x-gated", 9)
    hub.gated.add("org/x-gated")
    hub.publish("org/x-torn", 8, files=changed({"config.json": b"{"}))
    hub.publish("org/x-deep", 7, files=changed({"config.json": b"[" * 10**6}))
    hub.publish("org/x-quants", 6, files={"q4.gguf": b""})
    hub.publish("org/x-long", 5, files=MODEL | {"n" * 300 + ".json": b"", "\0.json": b""})
    hub.publish("org/x-\x1b[2J", 4)
    hub.publish("org/x-fine", 3, files=MODEL | {"../escape.json": b"{}"})
    gated, torn, deep, quants, long, fine = find("x").models
    assert gated.fits is None and "ask for access" in gated.unchecked
    assert [found.verdict for found in (torn, deep, quants)] == ["cannot run"] * 3
    assert "cannot be written" in long.unchecked
    assert fine.fits


def test_a_refusal_of_one_repository_stops_no_other_check(hub):
    for number in range(20):
        hub.publish(f"org/x-{number}", 100 - number)
    hub.intercept = lambda request: "x-0/resolve" in request and (403, {})
    refused, *others = find("x", 20).models
    assert "refused (403)" in refused.unchecked and all(found.fits for found in others)


def test_it_reads_only_the_pages_that_it_needs_and_asks_twice_for_each_model(hub):
    for number in range(30):
        hub.publish(f"org/x-{number}-{'odd' if number % 2 else 'even'}", 100 - number)
    hub.page_size = 4
    results = find("org/x odd", 3)
    assert [found.downloads for found in results.models] == [99, 97, 95] and results.has_more
    assert len(hub.asked) == 2 + 2 * 3
    find("org/x odd", 3)
    assert len(hub.asked) == 2 + 2 * 3 + 2, "a commit's verdict is remembered"
    cut = find("org/x odd", 50)
    assert len(cut.models) == api.MAX_PAGES * 2 and "only the most used" in cut.warning


def test_its_requests_are_those_of_huggingface_hub(hub):
    for number in range(3):
        hub.publish(f"org/x-{number}", number)
    hub.page_size = 2
    library = HfApi(hub.url)
    options = {"filter": "mlx", "sort": "downloads", "expand": ["downloads", "sha"]}
    first, *_ = library.list_models(search="x", limit=api.PAGE_SIZE, **options)
    library.model_info(first.id, revision=first.sha, files_metadata=True)
    first, *_ = api.list_mlx_models("x")
    api.file_sizes(first)
    requests = [sorted(request.replace("?", "&").split("&")) for request in hub.asked]
    assert len(requests) == 6 and requests[:3] == requests[3:]


def test_a_passing_429_is_retried_and_a_lasting_one_says_how_long(hub):
    for number in range(30):
        hub.publish(f"org/x-{number}", 100 - number)
    hub.throttled += [("GET", "/api/models"), ("GET", "config.json")]
    assert find("x", 1).models[0].fits and not hub.throttled

    hub.intercept, hub.asked = lambda request: LIMITED, []
    with pytest.raises(ServeError, match=r"too many requests \(429\): try again in 240 s"):
        find("x")
    assert len(hub.asked) == 1

    hub.intercept, hub.asked = lambda request: "blobs" in request and LIMITED, []
    _, *others = find("x", 30).models
    assert len(others) == 29 and all("240 s" in found.unchecked for found in others)
    assert len(hub.asked) < 20, "it stops asking"

    hub.intercept, hub.page_size = lambda request: "cursor" in request and LIMITED, 2
    results = find("x")
    assert len(results.models) == 2 and "cut short" in results.warning


def test_without_a_hub_it_names_the_cause(hub, monkeypatch):
    hub.intercept = lambda request: (200, {}, b"<html>Log in to the Wi-Fi</html>")
    with pytest.raises(ServeError, match="not the Hub's"):
        find("x")
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(ServeError, match=r"no answer from .* check the network"):
        find("x")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ServeError, match="HF_HUB_OFFLINE is set"):
        find("x")
