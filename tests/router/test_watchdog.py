"""The watchdog, on real processes with ticks that the test counts out, and memory pressure."""

import contextlib
import ctypes
import itertools
import struct
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from mlxserve.router.process.watchdog import TICK_SECONDS, Watchdog
from mlxserve.router.residency import pressure

TIMEOUT = 4 * TICK_SECONDS


def ticks_until_stalled(code, is_load):
    with subprocess.Popen([sys.executable, "-c", f"print(flush=True)\n{code}"], stdout=-1) as child:
        child.stdout.readline()
        with contextlib.ExitStack() as stack:
            stack.callback(child.kill)
            watchdog = Watchdog(child.pid)
            assert not any(watchdog.tick(TIMEOUT) for _ in range(9)), "it owes nothing"
            watchdog.expect("answer", is_load)
            for tick in range(1, 30):
                time.sleep(0.06)
                if watchdog.tick(TIMEOUT):
                    return tick
    return None


def test_an_inactive_worker_is_stalled_even_in_a_load():
    assert ticks_until_stalled("import time; time.sleep(99)", is_load=True) in (5, 6)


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


def test_a_step_that_computes_gets_longer_and_a_load_as_long_as_it_takes():
    assert ticks_until_stalled("while True: pass", is_load=False) == 21
    assert ticks_until_stalled("while True: pass", is_load=True) is None


@pytest.mark.parametrize(
    ("growth", "status", "is_load", "stalls_at"),
    [
        (2**20, 0, True, [None]),
        (2**20, 0, False, [21]),
        (0, 0, True, [5, 6]),
        (2**20, -1, True, [5, 6]),
    ],
    ids=["a load", "an endless step", "no growth", "the call fails"],
)
def test_on_a_mac_growth_in_gpu_memory_is_progress(monkeypatch, growth, status, is_load, stalls_at):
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
    assert ticks_until_stalled("import time; time.sleep(99)", is_load) in stalls_at


@pytest.mark.parametrize("level", [1, 2, 4])
def test_a_macs_own_level_of_pressure_is_read(monkeypatch, level):
    class Library:
        def sysctlbyname(self, name, value, size, new, new_size):
            assert name == b"kern.memorystatus_vm_pressure_level"
            ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = level

    monkeypatch.setattr(pressure.sys, "platform", "darwin")
    monkeypatch.setattr(pressure.ctypes, "CDLL", lambda name: Library())
    assert pressure.system_pressure() == level
