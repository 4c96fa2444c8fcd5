"""Has the model answer prompts, in the engine's own batch, and keeps its hidden states."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlxserve.engine.engine import Engine
from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.sampling.step import Sampled
from mlxserve.engine.sequence import Sequence, shared_length
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.drafter import Choose, Drafter
from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import (
    ChatPrompt,
    Message,
    Prompt,
    Request,
    Sampling,
    TextPrompt,
    Tool,
    Tools,
)
from mlxserve.worker.jobs.distill.corpus import Tokens
from mlxserve.worker.jobs.distill.prompts import PromptMaker, TrainingPrompt
from mlxserve.worker.tasks.generate.task import GenerateTask

ANSWER_TOKENS = 160
_PROMPT_TOKENS = 40
# Sampled answers are more varied than greedy ones, and the head learns the whole distribution.
_SAMPLING = {"temperature": 0.6, "top_p": 1, "top_k": 0, "min_p": 0}
# Each time that rows join or leave, the batch is rearranged, so prompts are added several at once.
_REFILL_SHARE = 8


class _Recorder(Drafter):
    """Stands in a drafter's place, and so gets the very inputs that a head will."""

    hidden_layers = (-1,)

    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self.runs: dict[int, list[tuple[mx.array, mx.array]]] = defaultdict(list)

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        return []

    def extend(self, batch: Batch, run: Run) -> None:
        assert run.hidden is not None
        hidden = run.hidden.astype(mx.bfloat16)
        mx.async_eval(hidden, run.following)
        for row, (id, count) in enumerate(zip(batch.ids, run.counts, strict=True)):
            self.runs[id].append((hidden[row, :count], run.following[row, :count]))

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        return []

    def take(self, sequence: Sequence, number: int) -> Tokens:
        """A finished sequence's tokens, but for those that came from the prefix cache."""
        runs = self.runs.pop(sequence.id)
        hidden, following = (mx.concatenate(list(column)) for column in zip(*runs, strict=True))
        tokens = Tokens(hidden, following, mx.full(len(following), number, mx.uint32))
        mx.eval(tokens)
        return tokens


class PromptWriter:
    """Has the model write prompts, by going on from the start of a user's turn, as in Magpie."""

    def __init__(self, task: GenerateTask) -> None:
        self._decode = task.inputs.tokenizer.decode
        # Two prompts of one token each show what the chat template puts before and after it.
        one, other = (prepare(task, TrainingPrompt(text, {}), 1) for text in "AB")
        at = shared_length(one.tokens, other.tokens)
        if at == min(len(one.tokens), len(other.tokens)):
            at = 0
        # With no template there may be nothing before it, and a sequence needs a token to start.
        self._opening = one.tokens[: max(at, 1)]
        self._end_tokens = one.end_tokens | set(one.tokens[at + 1 : at + 2])
        self._writing: set[Sequence] = set()
        self.written: deque[TrainingPrompt] = deque()

    def begin(self, seed: int) -> Sequence:
        """A sequence that will write a prompt."""
        sequence = Sequence(
            tokens=list(self._opening),
            max_tokens=_PROMPT_TOKENS,
            sampling=Sampling(temperature=1),
            seed=seed,
            end_tokens=self._end_tokens,
        )
        self._writing.add(sequence)
        return sequence

    def collect(self, sequence: Sequence) -> None:
        """Keep the prompt that a finished sequence has written, if it was one of those."""
        if sequence in self._writing:
            self._writing.remove(sequence)
            generated = sequence.tokens[sequence.prompt_length :]
            tokens = [token for token in generated if token not in self._end_tokens]
            if tokens:
                self.written.append(TrainingPrompt(self._decode(tokens), {}))


class Answers:
    """Runs numbered prompts, from `first` on, with the batch kept full."""

    def __init__(self, task: GenerateTask, prompts: PromptMaker, first: int) -> None:
        self._task = task
        self._prompts = prompts
        self._numbers = itertools.count(first)
        self._recorder = _Recorder(task.engine.runner.traits.vocabulary)
        task.engine.runner.attach(self._recorder)
        task.start_engine(speculation=False)
        self._writer = PromptWriter(task)
        self._running: dict[Sequence, int] = {}

    def step(self) -> list[Tokens]:
        """Take a step of the engine, and return the answers that it has finished."""
        limit = self._task.engine.scheduler.limits.max_batch
        if len(self._running) <= limit - max(limit // _REFILL_SHARE, 1):
            for number in itertools.islice(self._numbers, limit - len(self._running)):
                self._add(number)
        step(self._task.engine)
        return list(self._finished())

    def close(self) -> list[Tokens]:
        """Stop, and return what there is of the unfinished answers."""
        for sequence in self._running:
            sequence.finished = True
        while self._task.engine.busy:
            step(self._task.engine)
        answers = list(self._finished())
        self._task.engine.prefixes.clear()
        self._task.engine.runner.attach(None)
        return answers

    def _add(self, number: int) -> None:
        try:
            sequence = self._sequence(number)
        except ServeError:
            # Its template may take no tools. The user's own prompts were tried at the start.
            return
        self._running[sequence] = number
        self._task.engine.add(sequence)

    def _sequence(self, number: int) -> Sequence:
        prompt, written = self._prompts.make(number), self._writer.written
        if prompt is None and not written:
            return self._writer.begin(seed=number)
        prompt = prompt or written.popleft()
        return prepare(self._task, prompt, ANSWER_TOKENS, sampling=_SAMPLING, seed=number)

    def _finished(self) -> Iterator[Tokens]:
        engine = self._task.engine
        for sequence in list(self._running):
            if sequence.finished and sequence not in engine.scheduler.running:
                number = self._running.pop(sequence)
                self._writer.collect(sequence)
                if sequence.id in self._recorder.runs:
                    yield self._recorder.take(sequence, number)


def prepare(task: GenerateTask, prompt: TrainingPrompt, max_tokens: int, **more: Any) -> Sequence:
    """A sequence for a prompt, in the chat template if the model has one."""
    tools = [
        Tool("tools", name, name.replace("_", " ").capitalize(), _one_string(argument))
        for name, argument in prompt.tools.items()
    ]
    request_prompt: Prompt = TextPrompt(prompt.text)
    if task.describe().chat_template:
        request_prompt = ChatPrompt([Message("user", [prompt.text])], tools=Tools(tools))
    request = Request(prompts=[request_prompt], max_tokens=max_tokens, **more)
    return task.prepare(wire.Prepare(request), {})[0].sequences[0]


def step(engine: Engine) -> list[Sampled]:
    """Take a step, and end the sequences that have reached an end token or their limit."""
    output, scheduler = engine.step(), engine.scheduler
    for _, error in output.failed:
        raise error
    if not scheduler.running and scheduler.need().min_bytes > scheduler.cache_budget:
        raise ServeError("a prompt does not fit in memory: raise --memory-limit")
    for sampled in output.sampled:
        sequence = sampled.sequence
        ended = (
            sampled.token in sequence.end_tokens or sequence.num_generated >= sequence.max_tokens
        )
        if ended:
            sequence.finished = True
    return output.sampled


def _one_string(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
