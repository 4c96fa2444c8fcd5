"""Drives a real engine step by step, so that a test decides who joins and leaves, and when."""

import functools
import random
from collections import defaultdict

from mlxserve.core.request import Sampling
from mlxserve.worker.generate.engine import Engine
from mlxserve.worker.generate.runner import ModelRunner
from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.generate.spec_decode.policy import LOOKUP, Plan
from mlxserve.worker.models.checkpoint import inspect
from mlxserve.worker.models.text import TextModel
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
        source=LOOKUP,
        **options,
    ):
        """With `widths`, each step takes one of those, and the clock decides nothing."""
        self.folder = folder
        decoder = ModelRunner(
            model or text_model(folder, float32), speculation=bool(widths), **options
        )
        self.engine = Engine(decoder, max_batch, 2**30, prefix_bytes, disk)
        self.speculator, turns = decoder.speculator, random.Random(0)

        def plan(rows):
            room = [each.max_tokens - each.launched if each.generated else 1 for each in rows]
            width = min(turns.choice(widths), *room) if rows else 1
            return Plan(source, width) if width > 1 else None

        self.speculator.plan = plan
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
        )
        self.engine.add(sequence)
        return sequence

    def step(self, count=1):
        for _ in range(count):
            outcome = self.engine.step()
            for _, error in outcome.failed:
                raise error
            for sampled in outcome.sampled:
                self.sampled[sampled.sequence].append(sampled)

    def step_until(self, sequence, generated):
        while sequence.generated < generated:
            self.step()

    def drain(self):
        while self.engine.busy:
            self.step()

    def run(self, prompt, max_tokens=5, **options):
        sequence = self.add(prompt, max_tokens, **options)
        self.drain()
        return sequence

    def error(self, *sequences):
        """How far the log-probabilities are from those of mlx-lm's own loop."""
        return max(
            reference.error(
                self.folder,
                each.tokens[: each.prompt_length],
                reply(each),
                [[(s.token, s.score.logprob), *s.score.alternatives] for s in self.sampled[each]],
            )
            for each in sequences
        )


def reply(sequence):
    return sequence.tokens[sequence.prompt_length :]
