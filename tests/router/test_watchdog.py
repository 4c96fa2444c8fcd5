"""The watchdog, with ticks and usage that the test counts out, and memory pressure."""

import ctypes
import itertools
import struct
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from mlxserve.router.process import watchdog as watchdog_module
from mlxserve.router.process.watchdog import TICK_SECONDS, Usage, Watchdog, read_usage
from mlxserve.router.residency import pressure
from tests.support.server import eventually

TIMEOUT = 4 * TICK_SECONDS
# For each line of input, it computes for a tenth of a CPU second and keeps 20 MB more.
WORKER = """
import sys, time
kept = []
print(flush=True)
for line in sys.stdin:
    end = time.process_time() + 0.1
    while time.process_time() < end:
        pass
    kept.append(b"x" * 20_000_000)
    print(flush=True)
"""


@pytest.fixture
def child():
    """A real process that is waiting for input, and so uses nothing."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as process:
        process.stdout.readline()
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        yield process


def ticks_until_stalled(pid, is_load):
    watchdog = Watchdog(pid)
    assert not any(watchdog.tick(TIMEOUT) for _ in range(9)), "it owes nothing"
    watchdog.expect("answer", is_load)
    for tick in range(1, 30):
        if watchdog.tick(TIMEOUT):
            return tick
    return None


def test_a_real_process_shows_its_work_and_its_growth_until_it_ends(child):
    before = read_usage(child.pid)
    child.stdin.write(b"\n")
    child.stdout.readline()
    after = read_usage(child.pid)
    assert after.cpu_seconds - before.cpu_seconds > 0.05
    assert after.memory_bytes - before.memory_bytes > 10_000_000
    child.kill()
    child.wait()
    assert read_usage(child.pid) is None


def test_an_inactive_worker_is_stalled_even_in_a_load(child):
    # Its memory counts as growth at the first look.
    assert ticks_until_stalled(child.pid, is_load=True) == 6


def test_an_answer_restarts_only_the_waits_that_were_queued_behind_it(monkeypatch):
    monkeypatch.setattr(Watchdog, "_made_progress", lambda self: True)

    def stalls(answered):
        watchdog = Watchdog(0)
        watchdog.expect("first")
        watchdog.expect("second")
        assert not any(watchdog.tick(TIMEOUT) for _ in range(15))
        watchdog.receive(answered)
        return any(watchdog.tick(TIMEOUT) for _ in range(15))

    assert stalls("second") and not stalls("first")


def test_a_step_that_computes_gets_longer_and_a_load_as_long_as_it_takes(monkeypatch):
    cpu_seconds = itertools.count(0, TICK_SECONDS / 10)
    monkeypatch.setattr(watchdog_module, "read_usage", lambda pid: Usage(next(cpu_seconds), 0))
    assert ticks_until_stalled(0, is_load=False) == 21
    assert ticks_until_stalled(0, is_load=True) is None


@pytest.mark.parametrize(
    ("growth", "status", "is_load", "stalls_at"),
    [
        (2**20, 0, True, None),
        (2**20, 0, False, 21),
        (0, 0, True, 6),
        (2**20, -1, True, 6),
    ],
    ids=["a load", "an endless step", "no growth", "the call fails"],
)
def test_on_a_mac_growth_in_gpu_memory_is_progress(
    child, monkeypatch, growth, status, is_load, stalls_at
):
    """The process uses no CPU, and its resident size is constant."""
    footprints = itertools.count(2**30, growth)

    def proc_pid_rusage(pid, flavor, result):
        assert flavor == 0
        usage = struct.pack("16x10Q", *[0] * 7, next(footprints), 0, 0)
        assert ctypes.sizeof(result._obj) == len(usage)
        ctypes.memmove(result, usage, len(usage))
        return status

    library = SimpleNamespace(proc_pid_rusage=proc_pid_rusage)
    monkeypatch.setattr("mlxserve.router.process.watchdog.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert ticks_until_stalled(child.pid, is_load) == stalls_at


@pytest.mark.parametrize("level", [1, 2, 4])
def test_a_macs_own_level_of_pressure_is_read(monkeypatch, level):
    class Library:
        def sysctlbyname(self, name, value, size, new, new_size):
            assert name == b"kern.memorystatus_vm_pressure_level"
            ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = level

    monkeypatch.setattr(pressure.sys, "platform", "darwin")
    monkeypatch.setattr(pressure.ctypes, "CDLL", lambda name: Library())
    assert pressure.system_pressure() == level
