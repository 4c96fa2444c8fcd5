"""Downloads as a library call, in a process that lives on after them."""

import json
import random
import threading
import time

import hf_xet
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from mlxserve.hub.catalog.catalog import scan
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.checkpoint.drafters import MTP
from mlxserve.hub.download import pull_events as events
from mlxserve.hub.download.download import download
from mlxserve.hub.names import hub_id
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from tests.support.hub import MODEL, WEIGHTS, Hub, changed, commit_of, etag, write

# Larger than the buffer of a file, so that each chunk reaches the disk at once.
CHUNK = 2**20


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as running:
        for name, value in {"HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        # The library has already read its variables.
        for name, value in {
            "ENDPOINT": running.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": running.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": CHUNK,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield running


def index_of(*names):
    weight_map = {f"tensor.{number}": name for number, name in enumerate(names)}
    return {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


def config_of(family, **fields):
    return {"config.json": json.dumps({"model_type": family} | fields).encode()}


def pulled(entry):
    return {str(file.relative_to(entry.path)) for file in entry.path.rglob("*") if file.is_file()}


def is_start(event):
    return isinstance(event, events.PullStarted)


def ignore(event):
    pass


def test_an_observer_cancels_a_download_and_the_next_one_resumes_it(hub, tmp_path, capfd):
    weights = bytes(range(256)) * (CHUNK // 64)
    hub.repositories["org/name"] = MODEL | {"model.safetensors": weights}
    hub.stalls["model.safetensors"] = CHUNK
    blob = etag("model.safetensors", weights)

    def cancel_at_the_stall(event):
        if isinstance(event, events.PullProgress) and event.received_bytes >= CHUNK:
            raise ServeError("cancelled")

    before = set(threading.enumerate())
    with pytest.raises(ServeError, match=r"^cancelled$"):
        download("org/name", Settings(), cancel_at_the_stall)
    hub.released.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join()
    (partial,) = tmp_path.glob(f"*/blobs/{blob}*")
    assert partial.read_bytes() == weights[:CHUNK]
    assert scan([tmp_path]).entries == []

    seen = []
    entry = download("org/name", Settings(), seen.append)
    assert (entry.path / "model.safetensors").read_bytes() == weights
    assert ("model.safetensors", CHUNK) in hub.sent
    assert seen[-2].received_bytes == next(filter(is_start, seen)).total_bytes
    assert seen[-1] == events.PullFinished("org/name", False, False)
    assert capfd.readouterr() == ("", "")


def test_the_verdict_and_the_size_come_before_anything_is_written(hub, tmp_path):
    config = b'{"model_type": "gemma3", "vision_config": {"a": 1}, "image_token_id": 1}'
    files = MODEL | {"config.json": config, "preprocessor_config.json": b'{"size": 1}'}
    hub.repositories["org/name"], seen = files, []

    def cancel_at_the_verdict(event):
        if isinstance(event, events.PullJudged):
            seen.append(event)
            raise ServeError("cancelled")

    with pytest.raises(ServeError, match="cancelled"):
        download("org/name", Settings(memory_limit=1), cancel_at_the_verdict)
    (judged,) = seen
    assert (judged.entry.checkpoint.stored_bytes, judged.problem.kind) == (
        len(WEIGHTS),
        "too_large",
    )
    assert list(judged.entry.unsupported_inputs) == ["audio"]
    assert judged.download_bytes == sum(map(len, files.values()))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("mtp.safetensors", {}),
        ("model-mtp.safetensors", {}),
        ("mtp/weights.safetensors", {}),
        ("optiq/mtp.safetensors", {}),
        (
            "own/head.safetensors",
            {"mlx_lm_extra_tensors": {"mtp_file": "own/head.safetensors"}},
        ),
    ],
)
def test_an_mtp_head_is_fetched_and_counted_beforehand(hub, file, config):
    head = safetensors.numpy.save({"mtp.fc.weight": np.zeros(1000, np.uint8)})
    hub.repositories["org/name"], seen = MODEL | config_of("qwen3_5", **config) | {file: head}, []
    entry = download("org/name", Settings(), seen.append)
    (judged,) = (event for event in seen if isinstance(event, events.PullJudged))
    assert (judged.entry.drafter.name, judged.entry.memory(Settings()).weight_bytes) == (
        MTP,
        len(WEIGHTS + head),
    )
    assert list(find_drafters(entry.path, Settings())[0].tensors()) == [entry.path / file]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.json": None}, "run: tokenizer.json: is missing"),
        ({"config.json": b"{"}, "run: config.json: is not valid JSON"),
        ({"config.json": b'{"model_type": "llada2_moe"}'}, "diffusion"),
        (
            config_of("llama", quantization_config={"quant_method": "hqq"}),
            "quantized with hqq",
        ),
        ({"config.json": b'{"model_type": "sensevoice"}'}, "run: am.mvn: is missing"),
        ({"model-00001-of-00001.safetensors": WEIGHTS}, "two sets of weights"),
        (
            {"model.safetensors": None, "model-00001-of-00002.safetensors": WEIGHTS},
            "run: model-00002-of-00002.safetensors: is missing",
        ),
    ],
)
def test_a_fault_in_the_repository_is_named_with_no_weights_fetched(hub, changes, cause):
    hub.repositories["org/name"] = changed(changes)
    with pytest.raises(ServeError, match=cause):
        download("org/name", Settings(), ignore)
    assert not [name for name, _ in hub.sent if name.endswith(".safetensors")]


def test_a_commit_is_pulled_by_its_hash_and_answers_to_the_plain_name_too(hub, tmp_path):
    hub.repositories["org/name"] = MODEL
    download(f"org/name@{commit_of(MODEL)}", Settings(), ignore)
    (entry,) = scan([tmp_path]).entries
    assert entry.names == ["org/name", f"org/name@{commit_of(MODEL)}"]
    assert not (tmp_path / "models--org--name" / "refs" / "main").exists()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf.co/org/name/tree/main/", "org/name"),
        ("https://huggingface.co/org/name?library=mlx", "org/name"),
        ("https://huggingface.co/org/name/tree/4.0bpw", "org/name@4.0bpw"),
        ("https://huggingface.co/org/name/commit/abc123", "org/name@abc123"),
        ("org/name@main", "org/name"),
        ("org/name@../../x", None),
        ("hf.co/org/name/tree/%2E%2E%2Fx", None),
    ],
)
def test_a_revision_as_it_is_typed(typed, meant):
    assert hub_id(typed) == meant


def test_a_file_too_large_for_http_comes_over_xet_from_where_it_stopped(hub, tmp_path, monkeypatch):
    weights = random.Random(0).randbytes(CHUNK)
    hub.repositories["org/name"] = MODEL | {"model.safetensors": weights}
    # Xet's own client, on a store in a folder. It never sees the bytes that are already here.
    hub.xet_url = f"local://{tmp_path}/.xet"
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_url) as commit:
        upload = commit.start_upload_bytes(bytes(1000) + weights[1000:])
    hub.xet_hashes["model.safetensors"] = upload.result().xet_info.hash
    partial = f"models--org--name/blobs/{etag('model.safetensors', weights)}.mlxserve.incomplete"
    write(tmp_path, {partial: weights[:1000]})
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", CHUNK - 1)

    with monkeypatch.context() as disabled, pytest.raises(ServeError, match="DISABLE_XET"):
        disabled.setattr(constants, "HF_HUB_DISABLE_XET", True)
        download("org/name", Settings(), ignore)
    entry = download("org/name", Settings(), ignore)
    assert (entry.path / "model.safetensors").read_bytes() == weights
    assert "model.safetensors" not in dict(hub.sent)


def test_http_takes_over_if_xet_fails(hub, tmp_path):
    hub.repositories["org/name"] = MODEL
    hub.xet_url, hub.xet_hashes["model.safetensors"] = f"local://{tmp_path}/.xet", "1" * 64
    entry = download("org/name", Settings(), ignore)
    assert (entry.path / "model.safetensors").read_bytes() == WEIGHTS


SHARDS = dict.fromkeys([f"model-0000{n}-of-00002.safetensors" for n in (1, 2)], WEIGHTS)
TOWER = "optiq/optiq_vision.safetensors"


@pytest.mark.parametrize(
    ("changes", "unused"),
    [
        (SHARDS | index_of(*SHARDS), ["model.safetensors"]),
        (SHARDS | index_of("model.safetensors"), SHARDS),
        (index_of("model.safetensors", TOWER) | {TOWER: WEIGHTS}, []),
        (index_of("model.safetensors") | {TOWER: WEIGHTS}, []),
        (
            index_of("weights/a.safetensors") | {"weights/a.safetensors": WEIGHTS},
            ["model.safetensors"],
        ),
        (index_of("../a.safetensors") | {"../a.safetensors": WEIGHTS}, ["../a.safetensors"]),
        (config_of("sensevoice") | {"am.mvn": b"<AddShift>"}, []),
        (
            config_of("voxtral_realtime") | {"consolidated.safetensors": WEIGHTS},
            ["model.safetensors"],
        ),
        ({"consolidated.safetensors": WEIGHTS}, ["consolidated.safetensors"]),
        ({"tokenizer-compat/chat_template.jinja": b"{{ messages }}"}, []),
    ],
)
def test_a_pull_brings_what_the_loader_opens_and_no_other_weights(hub, changes, unused):
    files = hub.repositories["org/name"] = MODEL | changes
    seen = []
    entry = download("org/name", Settings(), seen.append)
    assert pulled(entry) == files.keys() - set(unused)
    (judged,) = (event for event in seen if isinstance(event, events.PullJudged))
    assert (entry.checkpoint.fault, entry.checkpoint.stored_bytes) == (
        None,
        judged.entry.checkpoint.stored_bytes,
    )
    assert len(hub.sent) == len(set(hub.sent))


def test_a_conversion_of_whisper_gets_the_tokenizer_of_its_vocabulary(hub):
    config = b'{"n_audio_state": 1280, "n_vocab": 51866}'
    hub.repositories["org/turbo"] = {"config.json": config, "weights.safetensors": WEIGHTS}
    with pytest.raises(ServeError, match=r"tokenizer\.json: is missing"):
        download("org/turbo", Settings(), ignore)
    assert download("org/turbo", Settings(), ignore, force=True).checkpoint.fault

    hub.repositories["openai/whisper-large-v3"] = MODEL | {"tokenizer.json": b'{"v": 3}'}
    entry = download("org/turbo", Settings(), ignore)
    assert (entry.checkpoint.fault, (entry.path / "tokenizer.json").read_bytes()) == (
        None,
        b'{"v": 3}',
    )
    assert pulled(entry) == {
        *hub.repositories["org/turbo"],
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_429_is_retried_wherever_it_comes(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.repositories["org/name"] = MODEL
    hub.throttled = [("GET", "org/name"), ("HEAD", "tokenizer.json"), ("GET", ".safetensors")]
    assert pulled(download("org/name", Settings(), ignore)) == MODEL.keys()
    assert hub.throttled == []
