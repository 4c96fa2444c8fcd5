"""The order in which a worker's input thread takes its commands."""

import queue
import threading

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError
from mlxserve.system.input_queue import InputQueue, yield_point, yielding

LARGE = 2**21


class Rig:
    """A queue whose large commands stop half way, until the test lets them go on."""

    def __init__(self):
        self.events, self.go_on = queue.SimpleQueue(), threading.Semaphore(0)
        self.inputs = InputQueue(self._handle)
        threading.Thread(target=self.inputs.run, daemon=True).start()

    def _handle(self, job):
        try:
            job.check()
            if job.size == LARGE:
                self.events.put(f"begin {job.channel}")
                self.work()
            self.events.put(f"end {job.channel}")
        except ServeError:
            self.events.put(f"drop {job.channel}")

    def work(self):
        self.go_on.acquire()
        yield_point()

    def put(self, channel, size):
        self.inputs.put(channel, wire.Tokenize("", False), size, {})

    def next(self, count):
        return [self.events.get(timeout=60) for _ in range(count)]


def test_a_small_command_passes_large_ones_even_one_that_has_begun():
    rig = Rig()
    rig.put(1, LARGE)
    assert rig.next(1) == ["begin 1"]
    for channel, size in ((2, LARGE), (3, LARGE // 8), (4, 10)):
        rig.put(channel, size)
    rig.go_on.release(2)
    assert rig.next(5) == ["end 4", "end 1", "end 3", "begin 2", "end 2"]


def test_a_cancelled_command_is_not_begun_or_goes_no_further_but_is_answered():
    rig = Rig()
    rig.put(1, LARGE)
    assert rig.next(1) == ["begin 1"]
    for channel in (2, 3):
        rig.put(channel, LARGE)
    for channel in (1, 3):
        rig.inputs.cancel(channel)
    rig.go_on.release(2)
    assert rig.next(4) == ["drop 1", "drop 3", "begin 2", "end 2"]


def test_one_long_call_is_passed_and_left_before_it_returns():
    rig = Rig()
    rig.work = lambda: yielding(rig.go_on.acquire)
    rig.put(1, LARGE)
    assert rig.next(1) == ["begin 1"]
    try:
        rig.put(2, 10)
        assert rig.next(1) == ["end 2"]
        rig.inputs.cancel(1)
        assert rig.next(1) == ["drop 1"]
    finally:
        rig.go_on.release()
