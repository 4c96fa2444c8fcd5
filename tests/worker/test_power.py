"""Idle sleep is held off only during work. C callbacks stand in for macOS's frameworks."""

import ctypes
import itertools
import queue
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint32, c_void_p
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlxserve.worker import power
from mlxserve.worker.device import Device
from mlxserve.worker.lifecycle import next_message
from tests.support.server import eventually


class FakeMac:
    """Keeps the assertions that are held. Its functions have the real ones' C signatures."""

    def __init__(self):
        self.held, self.status, self.requests = {}, 0, 0
        self._strings, self._ids = {}, itertools.count(1)
        self.CFStringCreateWithCString = CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_uint32)(
            self._create_string
        )
        self.IOPMAssertionCreateWithName = CFUNCTYPE(
            c_int, c_void_p, c_uint32, c_void_p, POINTER(c_uint32)
        )(self._create_assertion)
        self.IOPMAssertionRelease = CFUNCTYPE(c_int, c_uint32)(self._release)

    def _create_string(self, allocator, text, encoding):
        address = 2**40 + len(self._strings)
        self._strings[address] = text.decode()
        return address

    def _create_assertion(self, kind, level, reason, result):
        self.requests += 1
        if not self.status:
            result[0] = next(self._ids)
            self.held[result[0]] = self._strings[kind], level
        return self.status

    def _release(self, assertion):
        del self.held[assertion]
        return 0


@pytest.fixture
def mac(monkeypatch):
    fake = FakeMac()
    monkeypatch.setattr(power, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(power, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: fake}))
    return fake


def test_sleep_is_held_off_from_a_command_until_the_engine_is_idle(mac):
    device, inbox = Device(mx), queue.SimpleQueue()
    assert not mac.held
    for command in ("start", "another"):
        inbox.put(command)
        assert next_message(inbox, device) == command
        assert mac.held == {1: ("PreventUserIdleSystemSleep", 255)}

    def wake_once_idle():
        try:
            eventually(lambda: not mac.held)
        finally:
            inbox.put("later")

    threading.Thread(target=wake_once_idle).start()
    assert next_message(inbox, device) == "later"
    assert list(mac.held) == [2]


def test_a_refusal_is_logged_once_and_stops_no_work(mac, caplog):
    mac.status = -536870212
    inhibitor = power.SleepInhibitor()
    for _ in range(2):
        inhibitor.hold()
        inhibitor.release()
    assert mac.requests == 1
    assert caplog.text.count("0xe00002bc") == 1
