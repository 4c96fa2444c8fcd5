"""The reference: the model library's own loop, on one sequence and on its own KV cache.

It runs on the module that the engine has loaded, so the weights exist once, but with its
optimizations suspended. Only `generate_step` is called: the libraries' loops around it raise the
wired limit.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import load_adapters
from numpy.typing import NDArray
from PIL import Image

from mlxserve.engine.runner import ModelRunner
from mlxserve.hub.checkpoint.adapter import Adapter
from mlxserve.models import seams
from mlxserve.models.checkpoint import loadable
from mlxserve.models.interface import Model, Row
from mlxserve.models.lora.adapted import adapted_pass
from mlxserve.models.lora.handle import Lora

# Bounds a pass's memory and time, as the engine bounds its own.
_CHUNK_TOKENS = 512
_KV_GROUP_SIZE = 32


@dataclass(frozen=True)
class Expected:
    """The library's result for one reply."""

    # [reply token, vocabulary]
    logprobs: NDArray[np.float32]
    prefill_seconds: float
    decode_seconds: float


class Reference:
    """Scores a given reply, so that a near-tie cannot send the two loops different ways."""

    def __init__(
        self,
        runner: ModelRunner,
        uses_mlx_vlm: bool,
        kv_bits: int | None,
        adapter: Lora | None = None,
    ) -> None:
        self._adapters = runner.adapters
        model, self._optimizer = runner.model, runner.optimizer
        self._model = model
        self._uses_mlx_vlm = uses_mlx_vlm
        self._kv_bits = kv_bits
        self.library = "mlx-vlm" if uses_mlx_vlm else "mlx-lm"
        self.module = _whole_module(model) if uses_mlx_vlm else model.language_model
        # An adapter that the library cannot load, such as PEFT's, runs here as in the engine.
        self._adapter = adapter
        if adapter:
            with self._optimizer.suspended():
                adapted = _adapted_by_library(self.module, adapter.files, uses_mlx_vlm)
            if adapted is not None:
                self.module, self._adapter = adapted, None
        self._known: dict[tuple[tuple[int, ...], tuple[int, ...]], Expected] = {}

    def expected(self, prompt: list[int], reply: list[int]) -> Expected:
        """The result for a text prompt. Checks share replies, so each is computed once."""
        key = tuple(prompt), tuple(reply)
        if key not in self._known:
            self._known[key] = self.compute({"input_ids": mx.array([prompt])}, reply, _CHUNK_TOKENS)
        return self._known[key]

    def compute(self, inputs: dict[str, Any], reply: list[int], chunk: int | None) -> Expected:
        """Run the loop on a processor's inputs, with prefill in chunks of this many tokens."""
        if self._adapter:
            # The engine drops an idle adapter when memory is short.
            self._adapters.require(self._adapter)
        with self._optimizer.suspended(), adapted_pass([Row(0, 1, [], self._adapter)], (1, 1)):
            rows, times = [], [time.perf_counter()]
            for _, logprobs in self._steps(dict(inputs), reply, chunk):
                mx.eval(logprobs)
                rows.append(logprobs)
                times.append(time.perf_counter())
            mx.synchronize()
        return Expected(np.stack(rows), times[1] - times[0], times[-1] - times[1])

    def _steps(
        self, inputs: dict[str, Any], reply: list[int], chunk: int | None
    ) -> Iterator[tuple[Any, Any]]:
        # The loops sample one token more than they yield.
        forced, tokens = iter([*reply, 0]), inputs.pop("input_ids")
        options: dict[str, Any] = {
            "max_tokens": len(reply),
            "prompt_cache": self._new_cache(),
            "prefill_step_size": chunk,
            "sampler": lambda _: mx.array([next(forced)]),
            # Otherwise the log-probabilities would be rounded to the model's type.
            "logits_processors": [lambda _, logits: logits.astype(mx.float32)],
        }
        if self._uses_mlx_vlm:
            from mlx_vlm.generate.ar import generate_step as vlm_step

            pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
            yield from vlm_step(tokens, self.module, pixels, mask, **options, **inputs)
        else:
            yield from generate_step(tokens[0], self.module, **options)

    def _new_cache(self) -> list[Any]:
        layers = self._model.make_cache()
        if self._kv_bits:
            _quantize_writes(layers, self._kv_bits)
        return layers


def picture_inputs(folder: Path, trusted: bool, text: str, image: Image.Image) -> dict[str, Any]:
    """What a fresh copy of mlx-vlm's processor makes of a whole prompt and its picture."""
    from mlx_vlm.utils import load_processor, prepare_inputs

    with loadable(folder, trusted) as safe:
        processor = load_processor(safe, add_detokenizer=False, trust_remote_code=trusted)
    return dict(prepare_inputs(processor, [image], prompts=text))


def _whole_module(model: Model) -> Any:
    """mlx-vlm's module, with its vision tower. The engine itself never calls it whole."""
    from mlxserve.models.vision import VisionModel

    assert isinstance(model, VisionModel)
    return model.module


def _adapted_by_library(module: Any, files: Adapter, uses_mlx_vlm: bool) -> Any:
    """A module on the same weights with the library's own LoRA layers, if it can load them."""
    if files.format != "mlx":
        return None
    adapted = seams.scratch_copy(module)
    try:
        if uses_mlx_vlm:
            from mlx_vlm.trainer.peft.utils import apply_lora_layers

            apply_lora_layers(adapted, files.folder)
        else:
            load_adapters(adapted, str(files.folder))
    except Exception:
        # The other library trained it, and names its layers otherwise.
        return None
    # mlx-vlm passes over the tensors that it has no place for.
    parameters = dict(tree_flatten(adapted.parameters()))
    if any(update.a not in parameters for update in files.updates.values()):
        return None
    return adapted.eval()


def _quantize_writes(layers: list[Any], bits: int) -> None:
    """Make full-attention caches store keys and values as `--kv-bits` rounds them.

    The loss to quantization is then on both sides, and cannot hide a fault. The libraries' own
    quantized caches would not do: they keep a prompt's chunk exact, and many families lack them.
    """

    def rounded(array: mx.array) -> mx.array:
        width = array.shape[-1]
        padded = mx.pad(array, [(0, 0)] * 3 + [(0, -width % _KV_GROUP_SIZE)])
        packed, scales, biases = mx.quantize(padded, _KV_GROUP_SIZE, bits)
        return mx.dequantize(packed, scales, biases, _KV_GROUP_SIZE, bits)[..., :width]

    def update_and_fetch(self: Any, keys: mx.array, values: mx.array) -> Any:
        return super(type(self), self).update_and_fetch(rounded(keys), rounded(values))

    for layer in layers:
        kind = type(layer)
        if kind.__name__ == "CacheList":
            _quantize_writes(layer.caches, bits)
        elif kind.__name__ == "KVCache":
            layer.__class__ = type("KVCache", (kind,), {"update_and_fetch": update_and_fetch})
