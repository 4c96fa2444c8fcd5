"""Recomputes recurrent state for part of a forward pass, without reading the weights again.

Recurrent state cannot be rewound. But a *mixer*, the module that owns such state, is causal: over
the first tokens of a pass, its projections give what they gave in the whole pass. So their outputs
are recorded, and a replay calls the mixer again with those in their place. Only the state is ever
evaluated, which leaves the device nothing to run but the recurrence itself.
"""

import contextlib
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.convolution import Conv1d

from mlxserve.models.arrays import agree
from mlxserve.models.seams import hooked


def find_mixers(language_model: Any) -> list[Any]:
    """The innermost modules that take a cache and a mask, and hold a short convolution."""

    def qualifies(module: Any) -> bool:
        return (
            callable(module)
            and {"cache", "mask"} <= _signature(module).parameters.keys()
            and any(isinstance(inner, Conv1d) for inner in module.modules())
        )

    if not any(isinstance(module, Conv1d) for module in language_model.modules()):
        return []
    found = [module for module in language_model.modules() if qualifies(module)]
    return [module for module in found if sum(map(qualifies, module.modules())) == 1]


@dataclass
class _Call:
    """One mixer's part in a pass."""

    mixer: Any
    # By name. The first is its input, [rows, tokens, width].
    arguments: dict[str, Any]
    # The arrays that it left in its cache.
    state: list[mx.array | None]

    @property
    def input(self) -> mx.array:
        first: mx.array = next(iter(self.arguments.values()))
        return first

    def repeat(self, inputs: mx.array, mask: mx.array | None = None) -> None:
        self.mixer(**self.arguments | {next(iter(self.arguments)): inputs, "mask": mask})


class Recording:
    """What the mixers were given in one pass, and what their submodules returned."""

    def __init__(self, mixers: list[Any]) -> None:
        self._mixers = mixers
        self._submodules = [inner for mixer in mixers for inner in _submodules(mixer)]
        self._calls: list[_Call] = []
        self._outputs: defaultdict[int, list[Any]] = defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with hooked(self._mixers, self._note_call), hooked(self._submodules, self._note_output):
            yield

    def replay(self, start: int, stops: list[int]) -> None:
        """Feed each row the pass's tokens from `start` to its own stop.

        The mixers' caches must hold the state at `start`. A shorter row is padded, in the way that
        the libraries pad their own batches, which not every family gets right.
        """
        end = max(stops)
        lengths = mx.array(stops) - start if min(stops) < end else None
        mask = None if lengths is None else mx.arange(end - start) < lengths[:, None]
        outputs = {module: iter(own) for module, own in self._outputs.items()}
        shape = self._calls[0].input.shape[:2]

        def recall(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            output = next(outputs[id(module)])
            if isinstance(output, mx.array) and output.shape[:2] == shape:
                return output[:, start:end]
            return call(*arguments, **options)

        with hooked(self._submodules, recall):
            for call in self._calls:
                cache = call.arguments["cache"]
                # A copy, for the cache counts it down in place.
                cache.lengths = copy.copy(lengths)
                call.repeat(call.input[:, start:end], mask)
                cache.lengths = None

    def covers(self, caches: list[Any]) -> bool:
        """Whether the mixers, and nothing else, wrote these caches."""
        written = {id(array) for call in self._calls for array in call.state}
        return all(id(array) in written for cache in caches for array in cache.cache)

    def replays_correctly(self, stops: list[int]) -> bool:
        """Try one mixer of each class on random inputs, against running it on fewer tokens."""
        samples = {type(call.mixer): call for call in self._calls}
        return all(_replays_correctly(call, stops) for call in samples.values())

    def _note_call(self, mixer: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        output = call(*arguments, **options)
        named = _signature(mixer).bind(*arguments, **options).arguments
        self._calls.append(_Call(mixer, named, list(named["cache"].cache)))
        return output

    def _note_output(
        self, module: Any, call: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        output = call(*arguments, **options)
        self._outputs[id(module)].append(output)
        return output


def _replays_correctly(call: _Call, stops: list[int]) -> bool:
    cache = call.arguments["cache"]
    shape = (len(stops), 4 + max(stops), call.input.shape[2])
    inputs = mx.random.normal(shape, key=mx.random.key(0)).astype(call.input.dtype)

    def state_after(count: int) -> list[Any]:
        cache.cache = [None] * len(cache.cache)
        call.repeat(inputs[:, : 2 + count])
        return list(cache.cache)

    expected, before = list(map(state_after, stops)), state_after(0)
    recording = Recording([call.mixer])
    with recording.recording():
        call.repeat(inputs[:, 2:])
    cache.cache = before
    recording.replay(0, stops)
    return all(
        agree(wanted[row], replayed[row])
        for row, state in enumerate(expected)
        for wanted, replayed in zip(state, cache.cache, strict=True)
        if wanted is not None
    )


def _submodules(mixer: Any) -> list[Any]:
    return [inner for inner in mixer.children().values() if callable(inner)]


def _signature(module: Any) -> inspect.Signature:
    """Of the module's own `__call__`, also while it is hooked."""
    own: Any = type(module).__base__ if hasattr(module, "_hook") else type(module)
    return inspect.signature(own.__call__.__get__(module))
