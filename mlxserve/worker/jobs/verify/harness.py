"""Drives a loaded engine step by step, and keeps the log-probabilities that it gives."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from mlxserve.engine.engine import Engine
from mlxserve.engine.sequence import Score, Sequence
from mlxserve.engine.spec_decode.policy import Speculator
from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Prompt, Request, TokenPrompt
from mlxserve.worker.tasks.generate.task import GenerateTask

# How many of the likeliest tokens are compared at each position.
ALTERNATIVES = 8
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclass(eq=False)
class Completion:
    """A sequence, and the first tokens of its reply with their scores and times."""

    sequence: Sequence
    reply: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)

    @property
    def prompt(self) -> list[int]:
        return self.sequence.tokens[: self.sequence.prompt_length]


class Harness:
    """Stands where the worker's loop does, so that a check decides who joins a batch, and when."""

    def __init__(self, task: GenerateTask, reply_tokens: int) -> None:
        self._task = task
        self._reply_tokens = reply_tokens
        self._running: dict[Sequence, Completion] = {}
        # Of each step since the last `reset`: how many tokens each row gained, and the sizes of
        # the groups in each forward pass.
        self.gains: list[list[int]] = []
        self.passes: list[list[int]] = []

    @property
    def engine(self) -> Engine:
        return self._task.engine

    def reset(self) -> None:
        """End what a failed check left running, and turn drafts off: the clock would pick them."""
        for sequence in self._running:
            sequence.finished = True
        self._running = {}
        self.gains = []
        self.passes = []
        self.speculate(Speculator())

    def speculate(self, speculator: Speculator) -> None:
        self.engine.speculator = self.engine.scheduler.speculator = speculator

    def restart(self) -> None:
        """Stop the engine as a server does, and start one that has only the disk cache."""
        self._task.close()
        self.engine.prefixes.clear()
        self._task.start_engine()
        self.reset()

    def add(
        self,
        prompt: list[int] | Prompt,
        reads_cache: bool = False,
        spare_tokens: int = 0,
        attachments: Mapping[bytes, bytes] | None = None,
    ) -> Completion:
        """Queue a greedy request. With `spare_tokens` it ends early, as at a stop string."""
        request = Request(
            prompts=[TokenPrompt(prompt) if isinstance(prompt, list) else prompt],
            sampling=dict(_GREEDY),
            max_tokens=self._reply_tokens + spare_tokens,
            ignore_eos=True,
            logprobs=ALTERNATIVES,
            reads_cache=reads_cache,
        )
        (sequence,) = self._task.prepare(wire.Prepare(request), attachments or {})[0].sequences
        self._running[sequence] = completion = Completion(sequence)
        self.engine.add(sequence)
        return completion

    def complete(self, prompt: list[int], reads_cache: bool = False) -> Completion:
        """Run one request by itself."""
        completion = self.add(prompt, reads_cache)
        self.run()
        return completion

    def run(self, until: Callable[[], object] = lambda: False) -> None:
        """Step until the condition holds, or no work is left."""
        while self.engine.busy and not until():
            self._step()

    def _step(self) -> None:
        engine = self.engine
        output, now = engine.step(), time.perf_counter()
        for _, error in output.failed:
            raise error
        scheduler = engine.scheduler
        if not scheduler.running and scheduler.need().min_bytes > scheduler.cache_budget:
            raise ServeError("its prompt does not fit in memory: raise --memory-limit")
        self.passes += [
            list(map(len, batch.groups)) for batch in set(engine.runner.caches.batches.values())
        ]
        rows = [sampled.sequence for sampled in output.sampled]
        self.gains.append([rows.count(sequence) for sequence in set(rows)])
        for sampled in output.sampled:
            completion = self._running.get(sampled.sequence)
            if completion is None:
                continue
            assert sampled.score
            completion.reply.append(sampled.token)
            completion.scores.append(sampled.score)
            completion.times.append(now)
            if len(completion.reply) == self._reply_tokens:
                sampled.sequence.finished = True
                del self._running[sampled.sequence]
