"""A training from start to end: the model answers, the head learns, and the gain is measured."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.spec_decode.loading import load_drafter
from mlxserve.hub.checkpoint import drafters
from mlxserve.hub.checkpoint.fingerprint import trained_head_key
from mlxserve.hub.checkpoint.footprint import footprint
from mlxserve.models.embeddings import Embeddings
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.training import Progress, Train, TrainingReport
from mlxserve.settings.units import format_size
from mlxserve.worker.device import Device
from mlxserve.worker.job import Job
from mlxserve.worker.jobs.distill import head
from mlxserve.worker.jobs.distill.answers import ANSWER_TOKENS, Answers, prepare
from mlxserve.worker.jobs.distill.corpus import Tokens
from mlxserve.worker.jobs.distill.measure import measure
from mlxserve.worker.jobs.distill.prompts import PromptMaker, TrainingPrompt
from mlxserve.worker.jobs.distill.workspace import Workspace
from mlxserve.worker.tasks.generate.task import GenerateTask

# A head is short of data sooner than of steps.
_ANSWERING_SHARE = 0.7
# Reading the weights costs the same for any number of rows. The memory limit may allow fewer.
_BATCH = 128
# Enough for the start that all prompts share.
_PREFIX_CACHE_BYTES = 2**26
# An interruption loses at most this many seconds, or this share of the whole time.
_SAVE_SECONDS, _SAVE_SHARE = 120, 0.05
_SHARD_BYTES = 2**26
_REPORT_SECONDS = 0.5


JOB: Job[Train] = Job(
    Train, lambda command, device, report: _Training(command, device, report).run()
)


class _Training:
    """Trains a head, or goes on with one, and writes it to the command's output folder."""

    def __init__(self, command: Train, device: Device, report: Callable[[Progress], None]) -> None:
        self._command = command
        self._send = report
        self._reported = 0.0
        self._save_seconds = min(_SAVE_SECONDS, command.seconds * _SAVE_SHARE)
        limit = command.settings.memory_for(device.working_set)
        settings = dataclasses.replace(
            command.settings,
            memory_limit=limit,
            draft_model="",
            max_batch=_BATCH,
            prefix_cache_size=_PREFIX_CACHE_BYTES,
            disk_cache_size=0,
        )
        self._task = task = GenerateTask(wire.Open(command.path, settings), device)
        for line, text in command.prompts.items():
            try:
                prepare(task, TrainingPrompt(text, {}), ANSWER_TOKENS)
            except ServeError as error:
                raise ServeError(f"--prompts, line {line}: {error.message}") from None
        _require_memory(task.inputs.memory.load_bytes, limit)
        task.load()
        device.settle(limit, settings.wired_limit)
        self._runner = runner = task.engine.runner
        reason = runner.traits.fast_paths(None)["speculative_decoding"]
        if reason:
            raise ServeError(f"this model cannot use a drafter: {reason}", Fault.UNSUPPORTED)
        self._target = Embeddings(runner.model.language_model, runner.traits.vocabulary)
        self._mlp_width = self._fitting_mlp_width(limit)
        self._work = Workspace(Path(command.output), trained_head_key(Path(command.path)))
        self._state = self._work.state

    def run(self) -> TrainingReport:
        if self._state.config is None:
            self._answer()
            self._state.config = self._config()
            self._work.save()
        parameters = self._learn(self._state.config)
        self._send(self._progress("measuring"))
        files = drafters.DrafterFiles(drafters.TRAINED, Path(self._command.output))
        plain, inputs = self._runner, self._task.inputs
        drafting = ModelRunner(plain.model, inputs.settings.kv_bits)
        drafter = load_drafter(files, plain.model, plain.traits, inputs.float32)
        drafting.attach(drafter)
        with_head, without = measure(self._task, [drafting, plain])
        tokens = self._work.corpus.tokens
        self._work.remove()
        return TrainingReport(
            parameters=parameters,
            tokens=tokens,
            epochs=self._state.steps * head.ROWS * head.LENGTH / tokens,
            drafted=drafter.drafted,
            accepted=drafter.accepted,
            tokens_per_pass=with_head.tokens / max(with_head.passes, 1),
            speed=with_head.tokens / with_head.seconds,
            plain_speed=without.tokens / without.seconds,
        )

    def _fitting_mlp_width(self, limit: int) -> int:
        """The usual width, or a smaller one whose training fits beside the model."""
        weights, width = self._task.inputs.memory.weight_bytes, self._target.width

        def needed() -> int:
            return footprint(weights) + _SHARD_BYTES + head.training_bytes(self._target, width)

        while needed() > limit and width % 128 == 0:
            width //= 2
        _require_memory(needed(), limit)
        return width

    def _answer(self) -> None:
        """Fill the corpus, for its share of the time."""
        work, tokenizer = self._work, self._task.inputs.tokenizer
        prompts = PromptMaker(tokenizer.piece, tokenizer.size, list(self._command.prompts.values()))
        answers = Answers(self._task, prompts, work.corpus.next_number)
        began = time.monotonic() - self._state.answering_seconds
        unsaved: list[Tokens] = []
        saved_at = self._state.answering_seconds
        while True:
            unsaved += answers.step()
            self._state.answering_seconds = spent = time.monotonic() - began
            is_over = spent >= self._command.seconds * _ANSWERING_SHARE or not work.has_room
            if is_over:
                unsaved += answers.close()
            is_full = sum(answer.hidden.nbytes for answer in unsaved) >= _SHARD_BYTES
            if unsaved and (is_over or is_full or spent - saved_at >= self._save_seconds):
                work.corpus.add(unsaved)
                work.save()
                unsaved = []
                saved_at = spent
            self._report(self._progress("answering"))
            if is_over:
                return

    def _config(self) -> dict[str, Any]:
        if self._work.corpus.tokens < head.LENGTH:
            cause = "give it more --time" if self._work.has_room else "the disk is nearly full"
            raise ServeError(f"the model has answered too little to train on: {cause}")
        counts = self._work.corpus.token_counts(self._target.vocabulary)
        # In a tie the lower id wins, since tokenizers number their more frequent tokens first.
        most_frequent = np.argsort(-counts, kind="stable")[: head.candidate_count(self._target)]
        description = {
            "format": drafters.TRAINED_FORMAT,
            "target": self._command.name,
            "target_fingerprint": self._state.target,
            "window": head.WINDOW,
            "candidates": most_frequent.tolist(),
        }
        return head.head_config(self._target, self._mlp_width) | {drafters.TRAINED_KEY: description}

    def _learn(self, config: dict[str, Any]) -> int:
        """Train for the rest of the time, and write the head. Returns its parameters' count."""
        work, state = self._work, self._state
        mx.clear_cache()
        candidates = config[drafters.TRAINED_KEY]["candidates"]
        samples = work.corpus.batches(head.ROWS, head.LENGTH, seed=0)
        trainer = head.HeadTrainer(config, self._target, candidates, samples, work.checkpoint())
        del samples
        seconds = self._command.seconds * (1 - _ANSWERING_SHARE)
        began, saved_at = time.monotonic() - state.training_seconds, state.training_seconds
        agreement = None
        for batch in work.corpus.batches(head.ROWS, head.LENGTH, seed=state.steps):
            if state.training_seconds >= seconds:
                break
            latest = trainer.step(batch, state.training_seconds / seconds)
            agreement = latest if agreement is None else 0.9 * agreement + 0.1 * latest
            state.steps += 1
            state.training_seconds = time.monotonic() - began
            if state.training_seconds - saved_at >= self._save_seconds:
                work.save(trainer.state())
                saved_at = state.training_seconds
            self._report(self._progress("training", agreement))
        work.save(trainer.state())
        parameters = trainer.parameter_count
        # Beside a quantized model, a head in half precision would be expensive to read.
        quantization = trainer.finish(bool(self._task.inputs.checkpoint.config.get("quantization")))
        work.write_head(config | quantization, trainer.weights())
        return parameters

    def _progress(self, stage: Any, agreement: float | None = None) -> Progress:
        spent = self._state.answering_seconds + self._state.training_seconds
        return Progress(stage, spent, self._work.corpus.tokens, agreement)

    def _report(self, progress: Progress) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._send(progress)


def _require_memory(needed: int, limit: int) -> None:
    if needed > limit:
        sizes = f"{format_size(needed)}, and --memory-limit is {format_size(limit)}"
        raise ServeError(f"training a head for this model needs {sizes}", Fault.TOO_LARGE)
