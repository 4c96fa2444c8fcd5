"""The Metal branch, against a stand-in that records what is asked of MLX."""

import socket
import sys
import threading
from unittest import mock

import mlx.core as mx
import psutil
import pytest

from mlxserve.engine.engine import Engine
from mlxserve.models.text import TextModel
from mlxserve.protocol import wire
from mlxserve.protocol.events import Done
from mlxserve.protocol.link import Link
from mlxserve.protocol.request import Request, TextPrompt
from mlxserve.settings.declared import Settings
from mlxserve.worker import worker
from mlxserve.worker.device import Device
from tests.support.server import eventually

MB, GB = 2**20, 2**30


def stand_in(metal=True):
    """A mock of `mlx.core`, with only the names that the real module has."""
    fake = mock.Mock(spec=mx)
    fake.default_device.return_value = fake.gpu if metal else fake.cpu
    fake.metal.is_available.return_value = metal
    fake.get_active_memory.return_value = 5 * GB
    fake.get_cache_memory.return_value = 0
    fake.get_peak_memory.return_value = 6 * GB
    fake.device_info.return_value = {
        "device_name": "Apple M4",
        "max_recommended_working_set_size": 20 * GB,
    }
    return fake


@pytest.mark.parametrize(
    ("asked", "wired"), [(None, 5 * GB + 64 * MB), (0, 0), (8 * GB, 8 * GB), (99 * GB, 20 * GB)]
)
def test_the_weights_and_a_margin_are_wired_unless_told_otherwise(asked, wired):
    fake = stand_in()
    Device(fake).settle(16 * GB, asked)
    fake.set_wired_limit.assert_called_once_with(wired)


def test_the_margin_never_takes_the_limit_past_the_working_set():
    """MLX raises on a limit above it."""
    fake = stand_in()
    fake.get_active_memory.return_value = 20 * GB - MB
    Device(fake).settle(24 * GB, None)
    fake.set_wired_limit.assert_called_once_with(20 * GB)


def test_nothing_is_wired_on_a_cpu():
    fake = stand_in(metal=False)
    Device(fake).settle(16 * GB, 8 * GB)
    fake.set_wired_limit.assert_not_called()


@pytest.mark.parametrize(("limit", "pool"), [(8 * GB, GB // 2), (400 * GB, GB)])
def test_the_pool_of_freed_buffers_is_capped(limit, pool):
    fake = stand_in()
    Device(fake).settle(limit, None)
    fake.set_cache_limit.assert_called_once_with(pool)


@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc")
def test_an_idle_worker_keeps_no_pages_of_freed_buffers():
    # Small enough for glibc's heap, where each live one keeps its neighbours from being returned.
    buffers = [mx.full((2**14,), number, mx.float32) for number in range(1000)]
    mx.eval(buffers)
    process = psutil.Process()
    before = process.memory_info().rss
    buffers = buffers[::10]
    Device(mx).rest()
    assert before - process.memory_info().rss > 25 * MB


@pytest.mark.parametrize("growth", [0, MB // 2])
def test_a_pool_that_keeps_growing_is_emptied_and_one_that_is_reused_is_not(growth):
    fake, unusable = stand_in(), []
    fake.get_cache_memory.side_effect = lambda: 200 * MB + sum(unusable)
    fake.clear_cache.side_effect = unusable.clear
    device = Device(fake)
    for _ in range(1000):
        unusable.append(growth)
        device.after_step()
        assert sum(unusable) < 40 * MB
    assert fake.clear_cache.called == bool(growth)


def test_a_workers_life_on_metal(models, monkeypatch):
    """One thread loads, wires once, runs, clears the pool when idle and lets go of its streams."""
    fake, calls = stand_in(), []

    def record(name, real=lambda *arguments: None):
        def recorded(*arguments):
            calls.append((name, threading.current_thread()))
            return real(*arguments)

        return recorded

    for name in ("set_wired_limit", "clear_cache", "clear_streams"):
        getattr(fake, name).side_effect = record(name)
    monkeypatch.setattr(TextModel, "__init__", record("load", TextModel.__init__))
    monkeypatch.setattr(Engine, "step", record("step", Engine.step))
    exited = threading.Event()
    monkeypatch.setattr(worker, "os", mock.Mock(_exit=lambda status: exited.set()))

    def converse():
        def ask(command, until):
            front.sendall(wire.frame((0, command)))
            while True:
                report = wire.decode_report(replies.read(int.from_bytes(replies.read(4))))
                assert not any(isinstance(answer, wire.Failed) for _, answer in report.answers)
                if any(isinstance(answer, until) for _, answer in report.answers):
                    return

        with front, front.makefile("rb") as replies:
            ask(wire.Open(str(models / "llama"), Settings()), wire.Opened)
            ask(wire.Load(), wire.Loaded)
            ask(wire.Prepare(Request(prompts=[TextPrompt("Hi")], max_tokens=3)), wire.Prepared)
            ask(wire.Start(), Done)
            eventually(lambda: calls[-1][0] == "clear_cache")

    front, theirs = socket.socketpair()
    with theirs:
        conversation = threading.Thread(target=converse)
        conversation.start()
        worker.Worker(Link(theirs), Device(fake)).run()
        conversation.join()
        assert exited.wait(60)

    names = [name for name, _ in calls]
    assert names[:4] == ["load", "clear_cache", "set_wired_limit", "step"]
    assert names[-3:] == ["step", "clear_cache", "clear_streams"]
    assert names.count("set_wired_limit") == 1
    assert {thread for _, thread in calls} == {threading.current_thread()}
