"""Drives a real engine step by step, so that a test decides who joins and leaves, and when."""

import functools
import random
import time
from collections import defaultdict

from mlxserve.engine.engine import Engine
from mlxserve.engine.limits import Limits
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.draft_model import DraftModelProposer
from mlxserve.engine.spec_decode.loading import load_drafter
from mlxserve.engine.spec_decode.policy import DraftPlan
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.models.checkpoint import inspect
from mlxserve.models.text import TextModel
from mlxserve.protocol.request import Sampling
from tests.support import reference


@functools.cache
def text_model(folder, float32=True):
    return TextModel(inspect(folder, False), float32, False)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


class Rig:
    def __init__(
        self,
        folder,
        float32=True,
        max_batch=8,
        prefix_bytes=2**28,
        model=None,
        disk=None,
        widths=(),
        kv_bits=None,
        draft=None,
        cache_budget=2**30,
        clock=time.perf_counter,
    ):
        """With `widths`, each step takes one of those, and the clock decides no draft.

        `draft` is a model or a drafter's files, which then drafts in the place of prompt lookup.
        """
        self.folder = folder
        self.runner = ModelRunner(model or text_model(folder, float32), kv_bits)
        if isinstance(draft, DrafterFiles):
            self.runner.attach(load_drafter(draft, self.runner.model, self.runner.traits, float32))
        elif draft:
            other = ModelRunner(draft, kv_bits)
            self.runner.attach(DraftModelProposer(other, self.runner.traits.vocabulary))
        self.traits = self.runner.traits
        limits = Limits.of(self.traits, max_batch, prefix_bytes, 0)
        self.engine = Engine(self.runner, limits, cache_budget, bool(widths), disk, clock)
        self.speculator, turns = self.engine.speculator, random.Random(0)

        def choose(rows, max_size):
            width = int(min(turns.choice(widths), max_size / len(rows)))
            return DraftPlan.even(rows, self.runner.drafter or self.speculator.ngram, width)

        self.speculator.choose = choose
        self.sampled = defaultdict(list)

    def add(
        self,
        prompt,
        max_tokens=5,
        seed=0,
        logit_bias=None,
        boundaries=(),
        media=(),
        salt=None,
        adapter=None,
        **sampling,
    ):
        sequence = Sequence(
            tokens=list(prompt),
            max_tokens=max_tokens,
            seed=seed,
            logit_bias=logit_bias or {},
            boundaries=list(boundaries),
            media=list(media),
            sampling=Sampling(**sampling),
            logprobs=5,
            salt=salt,
            adapter=adapter,
        )
        self.engine.add(sequence)
        return sequence

    def step(self, count=1):
        for _ in range(count):
            output = self.engine.step()
            for _, error in output.failed:
                raise error
            for sampled in output.sampled:
                self.sampled[sampled.sequence].append(sampled)

    def step_until(self, sequence, generated):
        while sequence.num_generated < generated:
            self.step()

    def drain(self):
        while self.engine.busy:
            self.step()

    def run(self, prompt, max_tokens=5, **options):
        sequence = self.add(prompt, max_tokens, **options)
        self.drain()
        return sequence

    def scored(self, sequence):
        """For each token of its reply, the (token, log-probability) pairs that the engine gave."""
        return [
            [(sampled.token, sampled.score.logprob), *sampled.score.alternatives]
            for sampled in self.sampled[sequence]
        ]

    def batches(self):
        return set(self.runner.caches.batches.values())

    def error(self, *sequences):
        """How far the log-probabilities are from those of mlx-lm's own loop."""
        return max(
            reference.error(
                self.folder,
                sequence.tokens[: sequence.prompt_length],
                reply(sequence),
                self.scored(sequence),
            )
            for sequence in sequences
        )


def reply(sequence):
    return sequence.tokens[sequence.prompt_length :]


def count_passes(model, monkeypatch):
    """A list that gains each forward pass of this model from now on, as its rows' token counts."""
    passes, forward = [], model.forward

    def recording(tokens, cache, rows):
        passes.append([row.num_tokens for row in rows])
        assert tokens.size == sum(passes[-1])
        return forward(tokens, cache, rows)

    monkeypatch.setattr(model, "forward", recording)
    return passes
