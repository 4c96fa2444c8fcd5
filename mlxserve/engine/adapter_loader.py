"""When LoRA adapters are loaded and dropped, by what the scheduler's sequences need.

An adapter is loaded once its first sequence is next to start, in slices between steps, so that
running streams go on. An idle one stays while there is memory to spare.
"""

from collections.abc import Callable

from mlxserve.engine.adapters import AdapterCache
from mlxserve.engine.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.step_output import StepOutput, Transition
from mlxserve.models.lora.handle import Lora
from mlxserve.protocol.stages import Stage
from mlxserve.system.fault_log import reported

# How long a step may spend on loading an adapter, while streams wait.
_SLICE_SECONDS = 0.05
# Idle adapters may take half of the free memory. Cached prefixes get what they leave.
_IDLE_DIVISOR = 2


class AdapterLoader:
    """Keeps an `AdapterCache` in step with a scheduler."""

    def __init__(
        self,
        cache: AdapterCache,
        scheduler: Scheduler,
        prefetcher: DiskPrefetcher,
        clock: Callable[[], float],
    ) -> None:
        self._cache = cache
        self._scheduler = scheduler
        self._prefetcher = prefetcher
        self._clock = clock
        # Until a sequence has had an adapter, no step looks through the queue for one.
        self._has_seen_adapter = False

    def note(self, sequence: Sequence) -> None:
        """Call for each sequence that the engine is given."""
        if sequence.adapter:
            self._has_seen_adapter = True

    def choose(self, output: StepOutput) -> bool:
        """Decide which adapter this step works on. Returns whether there is one."""
        if not self._has_seen_adapter:
            return False
        missing = self._next_to_start()
        if missing and missing.is_loaded:
            missing = None
        if self._cache.loading not in (None, missing):
            self._report(self._cache.loading, Stage.WAITING, output)
        self._cache.begin(missing)
        self.drop_idle()
        return missing is not None

    def advance(self, output: StepOutput) -> None:
        """Load a slice of the chosen adapter. If it cannot be used, its sequences fail."""
        adapter = self._cache.loading
        assert adapter
        self._report(adapter, Stage.LOADING, output)
        try:
            self._cache.advance(_SLICE_SECONDS)
        except Exception as error:
            reported(error, "an adapter")
            for sequence in self._waiting_for(adapter):
                output.fail(sequence, error)
        if adapter.is_loaded:
            self._report(adapter, Stage.WAITING, output)

    def drop_idle(self) -> None:
        """Drop the idle adapters that there is no room for, and those that were retrained."""
        if not self._cache.loaded:
            return
        scheduler = self._scheduler
        in_use = {sequence.adapter for sequence in scheduler.running}
        in_use.add(self._next_to_start())
        awaited = {sequence.adapter for sequence in [*scheduler.waiting, *self._prefetcher.waiting]}
        self._cache.trim(in_use, awaited, scheduler.free_bytes // _IDLE_DIVISOR)

    def _next_to_start(self) -> Lora | None:
        first = self._scheduler.next_in_line()
        return first.adapter if first else None

    def _waiting_for(self, adapter: Lora | None) -> list[Sequence]:
        return [sequence for sequence in self._scheduler.waiting if sequence.adapter is adapter]

    def _report(self, adapter: Lora | None, stage: Stage, output: StepOutput) -> None:
        for sequence in self._waiting_for(adapter):
            output.transitions.append(Transition(sequence, stage, self._clock()))
