"""The head that is trained: Qwen3.5's MTP architecture, made small, and its training step.

From the target's hidden state at one token, and the next token, it predicts the next hidden state.
The target's own output head turns that into logits. Both the state and the distribution are taught,
as in EAGLE, which gets far more out of few tokens than the sampled token alone would.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.nn.layers.quantized import quantize
from mlx.nn.utils import value_and_grad
from mlx.utils import tree_flatten, tree_unflatten
from mlx_vlm.speculative.drafters.qwen3_5_mtp import Model, ModelConfig

from mlxserve.engine.spec_decode.mtp import run_head
from mlxserve.models.embeddings import Embeddings
from mlxserve.worker.jobs.distill.corpus import Tokens
from mlxserve.worker.jobs.distill.whitening import WhitenedLinear, measure_whitening

# It attends to this many tokens, so it works in a context far longer than its training's.
WINDOW = 64
ROWS, LENGTH = 4, 128
_HEAD_WIDTH = 64
_MIN_CANDIDATES = 2048
# The distribution is taught over the more frequent half of the candidates. That shortens a step,
# and the loss on the state teaches the rest.
_TAUGHT_DIVISOR = 2
_WHITENING_BATCHES = 32
_QUANTIZATION: dict[str, Any] = {"bits": 8, "group_size": 64}
# The learning rate at a hidden size of 1. It falls with the root of the size.
_RATE = 0.096
_WARM_UP = 0.03
_WEIGHT_DECAY = 0.1
_STATE_WEIGHT = 20.0
# From its second draft on, a head reads its own inexact states, so it is trained on noisy ones.
_NOISE = 0.7
# Drafts are drawn with the target's noise. A head is less sure than its target, so that noise would
# sway it more, unless its logits are this much sharper. Greedy drafts are the same either way.
_SHARPNESS = 1.4


def head_config(target: Embeddings, mlp_width: int) -> dict[str, Any]:
    """The config.json of a head for this target, as mlx-vlm reads it."""
    unused = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    rope = {"type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.5}
    text = {f"linear_{name}": 1 for name in unused} | {
        "model_type": "qwen3_5_text",
        "hidden_size": target.width,
        "intermediate_size": mlp_width,
        "vocab_size": target.vocabulary,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": _HEAD_WIDTH,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2**20,
        "rope_parameters": rope | {"mrope_section": [_HEAD_WIDTH // 4, 0, 0]},
    }
    return {"model_type": "qwen3_5_mtp", "text_config": text}


def candidate_count(target: Embeddings) -> int:
    """How many tokens a head may draft. The whole output head would be most of a draft's cost."""
    return min(max(target.vocabulary // 24, _MIN_CANDIDATES), target.vocabulary)


def training_bytes(target: Embeddings, mlp_width: int) -> int:
    """About the memory that training takes, beside the target's weights."""
    width, taught = target.width, candidate_count(target) // _TAUGHT_DIVISOR
    parameters = width * (2 * width + 3 * mlp_width + 16 * _HEAD_WIDTH)
    # Each has a gradient and two moments, and an update holds the old beside the new.
    activations = ROWS * LENGTH * (8 * taught + 8 * mlp_width + 32 * width)
    return 4 * (7 * parameters + activations + (taught + 2 * width) * width)


class HeadTrainer:
    """A head in float32, with its optimizer."""

    def __init__(
        self,
        config: dict[str, Any],
        target: Embeddings,
        candidates: list[int],
        batches: Iterator[Tokens],
        checkpoint: dict[str, mx.array] | None = None,
    ) -> None:
        """The most frequent `candidates` come first. Some `batches` are read to scale the inputs.

        With a `checkpoint`, which `state` gave, it goes on from there.
        """
        self.module: Any = Model(ModelConfig.from_dict(config))
        self._target = target
        taught = candidates[: len(candidates) // _TAUGHT_DIVISOR]
        self._output_head = target.output_head(mx.array(taught))
        # Metal's fused rotary kernel has no gradient.
        self.module.layers[0].self_attn.rotary_emb.fused_apply = False
        # A model's final states have a few huge components, so each is measured on its own scale.
        states = next(batches).hidden.astype(mx.float32)
        self._scale = mx.sqrt(mx.square(states).mean(axis=(0, 1))) + 1e-3
        self.module.norm.weight = self._scale
        self.module.pre_fc_norm_hidden.weight = mx.sqrt(mx.square(self._scale).mean()) / self._scale
        # The whitening is measured behind these two, so they must stay as they are.
        self.module.pre_fc_norm_hidden.freeze()
        self.module.pre_fc_norm_embedding.freeze()
        saved: Any = None
        if checkpoint:
            saved = tree_unflatten(list(checkpoint.items()))
            whitening = saved["head"]["fc"]["whitening"]
        else:
            samples = map(self._normed_inputs, islice(batches, _WHITENING_BATCHES))
            whitening = measure_whitening(samples)
        self.module.fc = WhitenedLinear(self.module.fc, whitening)
        self._optimizer = optim.AdamW(_RATE, [0.9, 0.95], weight_decay=_WEIGHT_DECAY)
        self._optimizer.init(self.module.trainable_parameters())
        if saved:
            self.module.update(saved["head"])
            self._optimizer.state = saved["optimizer"]
        self._loss_and_gradients = value_and_grad(self.module, self._loss)

    def step(self, batch: Tokens, progress: float) -> float:
        """Learn from a batch, and return how often its likeliest token was the target's.

        The learning rate falls to zero as `progress` reaches 1.
        """
        rate = _RATE / math.sqrt(self._target.width)
        self._optimizer.learning_rate = rate * min(progress / _WARM_UP + 0.01, 1 - progress)
        (loss, agreement), gradients = self._loss_and_gradients(batch)
        self._optimizer.update(self.module, optim.clip_grad_norm(gradients, 1.0)[0])
        mx.eval(loss, agreement, self.module.parameters(), self._optimizer.state)
        return float(agreement)

    def finish(self, quantized: bool) -> dict[str, Any]:
        """Convert the head to the form that is stored. Returns what that adds to its config."""
        self.module.fc = self.module.fc.folded()
        # The head normalises its own state when it reads it back, so this scales only the logits.
        self.module.norm.weight *= _SHARPNESS
        self.module.set_dtype(mx.bfloat16)
        if not quantized or self._target.width % _QUANTIZATION["group_size"]:
            return {}
        quantize(self.module, **_QUANTIZATION)
        return {"quantization": _QUANTIZATION}

    @property
    def parameter_count(self) -> int:
        """The number of parameters that it trains."""
        trained: dict[str, mx.array] = dict(tree_flatten(self.module.trainable_parameters()))
        return sum(array.size for array in trained.values())

    def weights(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self.module.parameters()))

    def state(self) -> dict[str, mx.array]:
        """A checkpoint, from which training can resume."""
        both = {"head": self.module.parameters(), "optimizer": self._optimizer.state}
        return dict(tree_flatten(both))

    def _normed_inputs(self, batch: Tokens) -> list[mx.array]:
        """What the head's first layer reads of each token."""
        embedded = self._target.embed(batch.following.flatten()).astype(mx.float32)
        hidden = batch.hidden.flatten(0, 1).astype(mx.float32)
        return [self.module.pre_fc_norm_embedding(embedded), self.module.pre_fc_norm_hidden(hidden)]

    def _loss(self, batch: Tokens) -> tuple[mx.array, mx.array]:
        hidden, answer = batch.hidden.astype(mx.float32), batch.answer[:, :-1]
        inputs, expected = hidden[:, :-1], hidden[:, 1:]
        counted = answer == batch.answer[:, 1:]
        weights = counted / mx.maximum(counted.sum(), 1)
        positions = mx.arange(answer.shape[1])
        back = positions[:, None] - positions
        mask = (answer[:, None, :, None] == answer[:, None, None]) & (back >= 0) & (back < WINDOW)
        embedded = self._target.embed(batch.following[:, :-1]).astype(mx.float32)

        inputs += mx.random.uniform(-_NOISE, _NOISE, inputs.shape) * self._scale
        predicted = run_head(self.module, embedded, inputs, positions[None], mask, [None])
        head_logits = self._logits(predicted)
        target_probabilities = mx.stop_gradient(mx.softmax(self._logits(expected), axis=-1))
        cross_entropy = mx.logsumexp(head_logits, axis=-1) - (
            head_logits * target_probabilities
        ).sum(axis=-1)
        distance = mx.square((predicted - expected) / self._scale).mean(axis=-1)
        agrees = head_logits.argmax(axis=-1) == target_probabilities.argmax(axis=-1)
        return ((cross_entropy + _STATE_WEIGHT * distance) * weights).sum(), (
            agrees * weights
        ).sum()

    def _logits(self, states: mx.array) -> mx.array:
        return self._output_head(states.astype(self._target.dtype)).astype(mx.float32)
