"""MLX's own kernel for the gated delta rule, in the place of the one that each library carries."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.arrays import primitives
from mlxserve.models.optimizations.optimization import (
    Optimization,
    build_pass,
    from_tokens,
    model_workloads,
    noise,
    replaced,
)
from mlxserve.protocol.tuning import Workload

# A library picks among these by device. Each takes q, k, v, decay, beta, state and a mask.
_IMPLEMENTATIONS = ("gated_delta_kernel", "gated_delta_chunked", "gated_delta_ops")
# One of those, as its Python module and its name.
_Function = tuple[Any, str]


class GatedDeltaKernel(Optimization):
    """The choice is the fewest tokens a row that get MLX's kernel."""

    name = "gated_delta"

    @functools.cached_property
    def _functions(self) -> list[_Function]:
        """The implementations that this model may reach."""
        sources = {seams.own_class(part).__module__ for part in self.model.language_model.modules()}
        updates = {getattr(sys.modules.get(name), "gated_delta_update", None) for name in sources}
        homes = [sys.modules[update.__module__] for update in updates if update]
        return [(home, name) for home in homes for name in _IMPLEMENTATIONS if hasattr(home, name)]

    @functools.cached_property
    def _first_call(self) -> tuple[_Function, list[mx.array]] | None:
        """The implementation that a pass calls, and zeros in the shapes of its arguments."""
        calls = []

        def note(function: _Function, call: Any, *arguments: Any, **options: Any) -> Any:
            calls.append((function, [mx.zeros_like(array) for array in arguments[:6]]))
            return call(*arguments, **options)

        if self._functions:
            with self._wrapped(note):
                build_pass(self.model, 2)
        return calls[0] if calls else None

    def why_not(self) -> str | None:
        if not self._first_call:
            return "it has no gated delta layers"
        # Where MLX has no kernel, it builds the recurrence from ordinary operations.
        q, k, v, decay, beta, state = self._first_call[1]
        operations = primitives(mx.fast.gated_delta_update(q, k, v, decay, beta, state))
        if not any("GatedDelta" in name for name in operations):
            return "MLX has no gated delta kernel for its heads on this device"
        return None

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        prefills = [work for work in workloads if work.kind in ("short_prefill", "long_prefill")]
        return {prefills[0].pass_tokens: prefills, 1: model_workloads(workloads)}

    def describe(self, choice: int) -> str:
        return f"MLX's gated delta kernel {from_tokens(choice)}"

    def applied(self, choice: int) -> contextlib.AbstractContextManager[None]:
        def update(_: _Function, call: Any, *arguments: Any, **options: Any) -> Any:
            # With a mask MLX's has no kernel, and it cannot return the states in between.
            is_plain = not options and all(extra is None for extra in arguments[6:])
            if is_plain and arguments[0].shape[1] >= choice:
                return tuple(mx.fast.gated_delta_update(*arguments[:6]))
            return call(*arguments, **options)

        return self._wrapped(update)

    def sample(self, choice: int) -> list[mx.array]:
        assert self._first_call
        (home, name), (*by_token, state) = self._first_call
        q, k, v, decay, beta = (
            noise((1, choice, *array.shape[2:]), array.dtype, seed)
            for seed, array in enumerate(by_token)
        )
        # The recurrence is stable for keys of length 1, and rates between 0 and 1.
        inputs = q, k * k.shape[-1] ** -0.5, v, mx.sigmoid(decay), mx.sigmoid(beta)
        return list(getattr(home, name)(*inputs, noise(state.shape, state.dtype), None))

    @contextlib.contextmanager
    def _wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """The wrapper is given an implementation, its own call, and that call's arguments."""
        with contextlib.ExitStack() as stack:
            for home, name in self._functions:
                wrapped = functools.partial(wrapper, (home, name), getattr(home, name))
                stack.enter_context(replaced(home, name, wrapped))
            yield
