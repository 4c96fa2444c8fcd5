"""Times a loaded model's engine: decoding, drafted steps, and short and long prefill."""

import math
import time

import mlx.core as mx

from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.tiles import tiled_attention
from mlxserve.engine.prefill_budget import ALONE_SECONDS, MAX_TOKENS, MIN_TOKENS, PrefillBudget
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.ngram import NgramProposer
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan, Speculator
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.engine.working_memory import MAX_MORE_SCORE_BYTES
from mlxserve.models.kernels import AttentionShape
from mlxserve.models.optimizations.forced_attention import random_inputs
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Sampling
from mlxserve.protocol.tuning import Workload
from mlxserve.worker.jobs.verify.prompts import Prompts
from mlxserve.worker.tasks.generate.task import GenerateTask

# Sizes follow the device, so that a slow one is tuned as soon as a fast one. Each is a power of
# two between these bounds, that takes up to this many seconds.
_STEPS, _STEPS_SECONDS = (2, 32), 0.5
_SHORT, _SHORT_SECONDS = (8, 64), 1.0
_LONG, _LONG_SECONDS = (64, 8192), 2 * ALONE_SECONDS
_DRAFT_WIDTH = 4
# Reading so long a context would take minutes, so attention runs by itself, on random keys.
_LONG_ATTENTION = Workload("long_attention", 32_768, 512)
# The first step has the prompt, and the next is the first that can be launched ahead.
_UNTIMED_STEPS = 2


class _FixedDrafts(Speculator):
    """Drafts the same number of tokens in every step. What they are makes no step cheaper."""

    class _Proposer(NgramProposer):
        def continuation(self, sequence: Sequence, count: int) -> list[int]:
            return (sequence.tokens * count)[:count]

    def __init__(self, width: int) -> None:
        super().__init__((width,))
        self._width, self._proposer = width, self._Proposer()

    def plan(self, rows: list[Sequence], max_size: float = math.inf) -> DraftPlan:
        if not rows or not all(row.num_generated for row in rows):
            return PLAIN
        return DraftPlan.even(rows, self._proposer, self._width)


class Workloads:
    """Runs each workload on a new engine, as a server would run such a request."""

    def __init__(
        self, task: GenerateTask, prompts: Prompts, context: int, shapes: list[AttentionShape]
    ) -> None:
        """`shapes` are those of the attention that is to be timed by itself."""
        self._task, self._shapes = task, shapes
        self._text = prompts.new(min(_LONG[1], context - 1))

    def sized(self) -> list[Workload]:
        """The workloads for this device and model."""
        budget = PrefillBudget()
        speed = 0.0
        for _ in range(2):
            speed = self.tokens_per_second(Workload("decode", _STEPS[0], 1), budget)
        steps = _fitting(speed * _STEPS_SECONDS, _STEPS)
        # A short prefill is mostly fixed cost, so its speed understates a longer one's.
        long = _SHORT[0]
        for _ in range(3):
            speed = self.tokens_per_second(Workload("long_prefill", long, long), budget)
            if speed * _LONG_SECONDS < _LONG[0]:
                break
            long = _fitting(speed * _LONG_SECONDS / 2, (_LONG[0], len(self._text)))
        long = _fitting(speed * _LONG_SECONDS, (_LONG[0], len(self._text)))
        short = _fitting(speed * _SHORT_SECONDS, _SHORT)

        workloads = [Workload("decode", steps, 1)]
        widths = self._task.engine.runner.traits.draft_widths
        if width := max((width for width in widths if width <= _DRAFT_WIDTH), default=0):
            workloads.append(Workload("drafts", max(steps // 2, 2) * width, width))
        workloads.append(Workload("short_prefill", short, short))
        # A threshold above the scheduler's own chunk would be reached only by luck.
        chunk = _fitting(speed * ALONE_SECONDS, (MIN_TOKENS, min(long // 2, MAX_TOKENS)))
        workloads.append(Workload("long_prefill", long, chunk))
        if self._shapes:
            workloads.append(_LONG_ATTENTION)
        return workloads

    def tokens_per_second(self, workload: Workload, budget: PrefillBudget) -> float:
        """Run a workload once. `budget` is what the scheduler has learned of a prefill's cost."""
        if workload.kind == "long_attention":
            return self._attend(workload)
        self._task.start_engine(speculation=False)
        engine = self._task.engine
        budget.max_tokens = engine.scheduler.prefill.max_tokens
        engine.scheduler.prefill = budget
        if workload.kind == "drafts":
            engine.speculator = engine.scheduler.speculator = _FixedDrafts(workload.pass_tokens)
        if workload.kind in ("decode", "drafts"):
            return workload.tokens / self._time_steps(workload)
        return workload.tokens / self._time_prefill(workload.tokens)

    def _time_prefill(self, num_tokens: int) -> float:
        began = time.perf_counter()
        sequence = self._add(num_tokens, max_tokens=1)
        self._next_tokens()
        seconds = time.perf_counter() - began
        self._finish(sequence)
        return seconds

    def _time_steps(self, workload: Workload) -> float:
        room = workload.tokens + (_UNTIMED_STEPS + 1) * workload.pass_tokens
        sequence = self._add(2, max_tokens=room)
        for _ in range(_UNTIMED_STEPS):
            self._next_tokens()
        began = time.perf_counter()
        for _ in range(workload.tokens // workload.pass_tokens):
            self._next_tokens()
        seconds = time.perf_counter() - began
        self._finish(sequence)
        return seconds

    def _add(self, num_tokens: int, max_tokens: int) -> Sequence:
        greedy = Sampling(temperature=0)
        sequence = Sequence(tokens=self._text[:num_tokens], max_tokens=max_tokens, sampling=greedy)
        self._task.engine.add(sequence)
        return sequence

    def _next_tokens(self) -> None:
        """Step until the sequence has gained a token or more."""
        engine = self._task.engine
        while engine.busy:
            output = engine.step()
            for _, error in output.failed:
                raise error
            if output.sampled:
                return
            if not engine.scheduler.running:
                raise ServeError("its prompt does not fit in memory: raise --memory-limit")

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        while self._task.engine.busy:
            self._task.engine.step()
        mx.synchronize()

    def _attend(self, workload: Workload) -> float:
        """One layer's attention for a chunk, as the engine would run it."""
        inputs = random_inputs(self._shapes[0], workload.pass_tokens, workload.tokens)
        mx.eval(inputs)
        queries, keys, values = inputs
        began = time.perf_counter()
        max_bytes = BASE_SCORE_BYTES + MAX_MORE_SCORE_BYTES
        mx.eval(tiled_attention(queries, keys, values, 1 / 16, Mask(), None, max_bytes))
        return workload.pass_tokens / (time.perf_counter() - began)


def _fitting(size: float, bounds: tuple[int, int]) -> int:
    """The largest power of two up to a size, within bounds."""
    bounded = int(min(max(size, bounds[0]), bounds[1]))
    return 1 << (bounded.bit_length() - 1)
