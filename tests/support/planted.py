"""Optimizations that are fast and wrong."""

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.optimizations.optimization import ON, Optimization, model_workloads, noise


class SkippedMLP(Optimization):
    """Leaves out the last layer's MLP, which its own sample shows."""

    name = "skipped_mlp"

    def why_not(self):
        return None

    def candidates(self, workloads):
        return {ON: model_workloads(workloads)}

    def describe(self, choice):
        return "no last MLP"

    def applied(self, choice):
        mlp = self.model.language_model.layers[-1].mlp
        return seams.hooked([mlp], lambda _, call, given, options: mx.zeros_like(given[0]))

    def sample(self, choice):
        return [self.model.language_model.layers[-1].mlp(noise((1, 2, 64), mx.float32))]


class SkippedMLPWithNoSample(SkippedMLP):
    """Only the whole model's results give this one away."""

    name = "skipped_mlp_with_no_sample"

    def sample(self, choice):
        return []
