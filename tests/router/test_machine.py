"""The residency as a state machine, over workers that answer and die when the test says."""

import asyncio
import contextlib
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.footprint import PROCESS_BYTES
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import Sampling
from mlxserve.router.background import BackgroundLoops
from mlxserve.router.residency import residency
from mlxserve.router.residency.opened_files import OpenedFiles
from mlxserve.router.residency.pressure import Pressure
from mlxserve.router.residency.resident import State
from mlxserve.settings.sources import Config

MB = 2**20
LIMIT = 2000 * MB
WEIGHTS = {"a": 100 * MB, "b": 400 * MB, "c": 900 * MB, "pinned": 10 * MB, "huge": 3000 * MB}
ENTRIES = {name: Entry(name, Checkpoint(Path(name))) for name in WEIGHTS}
# These take no slot.
for name, size in (("whisper", 500 * MB), ("large-whisper", 1300 * MB), ("small-whisper", 10 * MB)):
    WEIGHTS[name] = size
    ENTRIES[name] = Entry(name, Checkpoint(Path(name), task="transcription"))
NAMES = st.sampled_from(sorted(WEIGHTS))


class FakeWorker:
    """Stands in for `WorkerHandle`, with no process."""

    def __init__(self, log_level):
        self.exited = asyncio.get_running_loop().create_future()
        self.stats, self.crash = wire.Stats(), None
        self.has_weights = self.stopped = False
        self.allowance = 0

    async def ask(self, command, expected):
        await asyncio.sleep(0)
        if self.stopped:
            raise ServeError("gone", Fault.UNAVAILABLE)
        if isinstance(command, wire.Open):
            return wire.Opened(WEIGHTS[command.path], None, None, Sampling())
        self.has_weights = True
        return wire.Loaded("cpu", "float32", None)

    def send(self, channel, command):
        self.allowance = command.size

    def stop(self, reason, kill=False):
        self.stopped = True

    def watch(self, timeout):
        pass

    def exit(self, crashed=False):
        self.crash, self.stopped = crashed, True
        self.exited.set_result("it ended")


class Harness:
    """A `Residency` over fake workers, on an event loop that the test advances."""

    def __init__(self, **given):
        self.loop, self.workers, self.requests = asyncio.new_event_loop(), [], []
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(residency, "WorkerHandle", self._spawn))
        # These models have no files to look at.
        self._patches.enter_context(
            mock.patch.object(OpenedFiles, "reading", contextlib.nullcontext)
        )
        self.admitted, self.loops = set(), BackgroundLoops()
        config = Config({"memory_limit": LIMIT} | given, sections={"pinned": {"pin": True}})
        self.residency = residency.Residency(config, self.loops, id, id, lambda: 0)

    def _spawn(self, log_level):
        self.workers.append(FakeWorker(log_level))
        return self.workers[-1]

    def settle(self):
        for _ in range(12):
            self.loop.run_until_complete(asyncio.sleep(0))

    def begin(self, name):
        async def request():
            await self.residency.wait_for_turn(ENTRIES[name])
            self.admitted.add(asyncio.current_task())
            with contextlib.suppress(ServeError), self.residency.lease(ENTRIES[name]) as resident:
                await asyncio.shield(resident.opened)
                await self.residency.wait_for_room(resident)
                await asyncio.shield(resident.loaded)
                await asyncio.shield(resident.worker.exited)

        self.requests.append(self.loop.create_task(request()))
        self.settle()
        return self.requests[-1]

    def need(self, resident, least, wanted, running=0):
        need = least * MB, wanted * MB, len(resident.entry.id)
        resident.worker.stats = wire.Stats(running=running, need=need)
        self.residency.share_memory()

    def cache(self, resident, size):
        resident.worker.stats = wire.Stats(prefix_cache_bytes=size * MB)
        resident.worker.on_memory_change()
        self.settle()

    def alive(self):
        return [worker for worker in self.workers if not worker.exited.done()]

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.settle()
        self._patches.close()
        self.loop.close()


class ResidencyMachine(RuleBasedStateMachine):
    """Random requests, crashes, unloads and memory pressure, under the invariants below."""

    def __init__(self):
        super().__init__()
        self.harness = Harness(models_max=3)

    def open_requests(self):
        return [request for request in self.harness.requests if not request.done()]

    @rule(name=NAMES)
    def request(self, name):
        self.harness.begin(name)

    @precondition(lambda self: self.open_requests())
    @rule(data=st.data())
    def leave(self, data):
        requests = self.open_requests()
        requests[data.draw(st.integers(0, len(requests) - 1))].cancel()
        self.harness.settle()

    @precondition(lambda self: self.harness.alive())
    @rule(data=st.data())
    def exit_or_crash(self, data):
        workers = self.harness.alive()
        worker = workers[data.draw(st.integers(0, len(workers) - 1))]
        worker.exit(crashed=not worker.stopped)
        self.harness.settle()

    @rule(name=NAMES)
    def unload(self, name):
        self.harness.loop.create_task(self.harness.residency.unload(ENTRIES[name]))
        self.harness.settle()

    @rule(name=NAMES, least=st.integers(1, 300), more=st.integers(0, 2000))
    def grow(self, name, least, more):
        for resident in self.harness.residency.of(ENTRIES[name]):
            if resident.state is State.LOADED and resident.leases:
                self.harness.need(resident, least, least + more)
        self.harness.settle()

    @rule(pressure=st.sampled_from(Pressure), count=st.integers(1, 9))
    def tick(self, pressure, count):
        for _ in range(count):
            self.harness.residency.tick(pressure)
        self.harness.settle()

    @invariant()
    def weights_fit_and_no_model_is_in_memory_twice(self):
        names = [worker.name for worker in self.harness.alive() if worker.has_weights]
        assert len(names) == len(set(names))
        assert sum(ENTRIES[name].task == "chat" for name in names) <= 3
        assert sum(WEIGHTS[name] + PROCESS_BYTES for name in names) <= LIMIT

    @invariant()
    def allowances_fit_but_for_the_oldest_sequence(self):
        held = [
            resident
            for resident in self.harness.residency.residents
            if resident.state is not State.UNLOADED
        ]
        pool = LIMIT - sum(WEIGHTS[resident.entry.id] + PROCESS_BYTES for resident in held)
        least = max((resident.worker.stats.need[0] for resident in held), default=0)
        assert (
            sum(resident.worker.allowance for resident in held) <= max(pool, least) + len(held) * MB
        )

    @invariant()
    def only_a_crash_stops_a_worker_that_is_in_use(self):
        leases = sum(resident.leases for resident in self.harness.residency.residents)
        assert not any(resident.worker.stopped for resident in self.harness.residency.residents)
        stranded = len(self.harness.admitted.intersection(self.open_requests())) - leases
        assert not stranded or any(worker.crash for worker in self.harness.workers)

    def teardown(self):
        for request in self.open_requests():
            request.cancel()
        self.harness.settle()
        held = [resident.leases for resident in self.harness.residency.residents]
        waiting = list(self.harness.residency.queue)
        self.harness.close()
        assert not any(held) and not waiting


TestResidency = ResidencyMachine.TestCase
TestResidency.settings = settings(max_examples=60, stateful_step_count=30)


def test_under_pressure_prefixes_go_then_idle_models_then_the_newest_sequences():
    with contextlib.closing(Harness()) as harness:
        for name in ("a", "pinned"):
            harness.begin(name).cancel()
        harness.begin("b")
        idle, pinned, busy = harness.residency.residents
        harness.need(busy, 10, 50)
        assert idle.worker.allowance and busy.worker.allowance > 50 * MB

        def stage():
            return busy.worker.allowance // MB, idle.worker.allowance, idle.worker.stopped

        stages = []
        for _ in range(12):
            harness.residency.tick(Pressure.CRITICAL)
            stages.append(stage())
        assert list(dict.fromkeys(stages)) == [(50, 0, False), (50, 0, True), (10, 0, True)]
        harness.residency.tick(Pressure.NONE)
        assert busy.worker.allowance > 50 * MB and not pinned.worker.stopped


def test_our_own_shortage_evicts_an_idle_model_only_once_prefixes_are_not_enough():
    with contextlib.closing(Harness()) as harness:
        harness.begin("a").cancel()
        harness.begin("b")
        idle, busy = harness.residency.residents
        harness.need(busy, 10, 988)
        assert (idle.worker.allowance, idle.worker.stopped) == (0, False)
        harness.need(busy, 10, 1000)
        assert idle.worker.stopped and busy.worker.allowance >= 1000 * MB


def test_a_warning_halves_the_prefix_cache_once_and_then_allows_half_of_what_is_spare():
    with contextlib.closing(Harness()) as harness:
        harness.begin("a")
        (resident,) = harness.residency.residents
        spare = resident.worker.allowance // MB
        harness.cache(resident, 600)
        allowances = []
        for pressure in [Pressure.WARNING] * 3 + [Pressure.CRITICAL, Pressure.NONE]:
            harness.residency.tick(pressure)
            allowances.append(resident.worker.allowance // MB)
        assert allowances == [300, spare // 2, spare // 2, 0, spare]


def test_a_warning_takes_nothing_from_running_sequences():
    with contextlib.closing(Harness()) as harness:
        harness.begin("a")
        (resident,) = harness.residency.residents
        harness.need(resident, 10, 1500)
        harness.residency.tick(Pressure.WARNING)
        assert resident.worker.allowance == 1500 * MB


@pytest.mark.parametrize("way", ["shrinks", "crashes"])
def test_weights_load_only_once_the_other_models_prefix_cache_has_made_room(way):
    with contextlib.closing(Harness()) as harness:
        harness.begin("a")
        (first,) = harness.residency.residents
        harness.cache(first, first.worker.allowance // MB)
        harness.begin("c")
        _, second = harness.residency.residents
        left = LIMIT - WEIGHTS["a"] - WEIGHTS["c"] - 2 * PROCESS_BYTES
        assert (first.worker.allowance, second.state) == (left, State.LOADING)
        harness.cache(first, left // MB + 1)
        assert not second.worker.has_weights
        if way == "shrinks":
            harness.cache(first, left // MB)
        else:
            first.worker.exit(crashed=True)
            harness.settle()
        assert second.state is State.LOADED
