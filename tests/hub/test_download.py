"""Downloads as a library call, in a process that lives on after them."""

import threading

import pytest
from huggingface_hub import constants

from mlxserve.core.errors import ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub import pull_events as events
from mlxserve.hub.catalog import scan
from mlxserve.hub.download import download
from tests.support.hub import MODEL, Hub, etag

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
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": CHUNK,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield running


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
    assert seen[-2].received_bytes == seen[0].total_bytes
    assert seen[-1] == events.PullFinished("org/name", False, False)
    assert capfd.readouterr() == ("", "")
