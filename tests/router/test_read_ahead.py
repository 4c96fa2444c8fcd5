"""Weights are read into the page cache while a worker starts, if they are going to be needed."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.router.process.read_ahead import ReadAhead
from mlxserve.router.residency import resident
from mlxserve.router.residency.pressure import Pressure
from tests.router.test_machine import ENTRIES, LIMIT, MB, Harness
from tests.support import checkpoints
from tests.support.server import HELLO, Server, eventually

counts_reads = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts bytes read")


def bytes_read(pid=None):
    return psutil.Process(pid).io_counters().read_chars


@counts_reads
@pytest.mark.parametrize(("available", "expected"), [(1000, 20), (26, 13), (0, 0)])
def test_it_reads_only_weights_and_at_most_half_of_the_available_memory(
    tmp_path, monkeypatch, available, expected
):
    for name in ("model-1-of-2.safetensors", "model-2-of-2.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_bytes(bytes(10 * MB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available * MB))
    before = bytes_read()
    ReadAhead(tmp_path).thread.join()
    assert (bytes_read() - before) // MB == expected


def test_it_stops_in_the_middle_of_a_file(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    reader = ReadAhead(tmp_path)
    with (tmp_path / "model.safetensors").open("wb", buffering=0) as pipe:
        pipe.write(bytes(MB))
        reader.stop()
        with pytest.raises(BrokenPipeError):
            for _ in range(8):
                pipe.write(bytes(MB))


@pytest.fixture
def harness(monkeypatch):
    """A residency whose `reading` lists the folders that are being read ahead."""

    def start(folder):
        harness.reading.append(folder)
        return SimpleNamespace(stop=lambda: harness.reading.remove(folder))

    monkeypatch.setattr(resident, "ReadAhead", start)
    with contextlib.closing(Harness()) as harness:
        harness.reading = []
        yield harness


def start_worker(harness, entry):
    async def lease():
        with harness.residency.lease(entry):
            pass

    harness.loop.run_until_complete(lease())
    harness.settle()


@pytest.mark.parametrize("ending", ["loaded", "abandoned", "crashed", "pressure"])
def test_reading_ends(harness, ending):
    with contextlib.ExitStack() as request:
        request.enter_context(harness.residency.expect_load(ENTRIES["a"]))
        start_worker(harness, ENTRIES["a"])
        assert harness.reading == [Path("a")]
        {
            "loaded": lambda: harness.begin("a"),
            "abandoned": request.close,
            "crashed": lambda: harness.workers[0].exit(crashed=True),
            "pressure": lambda: harness.residency.tick(Pressure.WARNING),
        }[ending]()
        harness.settle()
        assert harness.reading == []


def test_a_model_that_cannot_fit_is_not_read(harness):
    entry = Entry("huge", Checkpoint(ENTRIES["huge"].path, stored_bytes=LIMIT))
    with harness.residency.expect_load(entry):
        start_worker(harness, entry)
        assert harness.reading == []


@counts_reads
def test_a_chat_reads_ahead_before_the_worker_answers_and_tokenizing_does_not(models, tmp_path):
    checkpoints.copy(models / "llama", tmp_path / "padded")
    padding = tmp_path / "padded" / "model-padding.safetensors"
    mx.save_safetensors(str(padding), {"unused": mx.zeros(16 * MB)})
    size = padding.stat().st_size
    with Server("--models-dir", tmp_path) as server, ThreadPoolExecutor(1) as pool:
        front = psutil.Process(server.process.pid)
        (worker,) = eventually(front.children)
        before = bytes_read(front.pid)
        body = {"model": "padded", "messages": HELLO}
        server.http.post("/v1/messages/count_tokens", json=body).raise_for_status()
        assert bytes_read(front.pid) - before < size
        worker.send_signal(signal.SIGSTOP)
        try:
            pool.submit(server.http.post, "/v1/chat/completions", json=body | {"max_tokens": 1})
            eventually(lambda: bytes_read(front.pid) - before > size)
            assert server.states()["padded"] == "unloaded"
        finally:
            worker.send_signal(signal.SIGCONT)
