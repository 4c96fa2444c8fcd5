"""The two places where mlxserve reaches into a model library: its attention call, and its modules.

The engine changes each for the length of one forward pass, on the thread that owns MLX.
`generate/probe.py` finds out whether a family gives the same result through them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx

# MLX's own function, whatever is in its place at the moment.
attention = mx.fast.scaled_dot_product_attention

# Takes a module, the module's own call, and that call's positional and keyword arguments.
Hook = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def attention_replaced(replacement: Callable[..., mx.array]) -> Iterator[None]:
    """Route attention to another function. Both libraries look MLX's up anew at each call."""
    outer = mx.fast.scaled_dot_product_attention
    mx.fast.scaled_dot_product_attention = replacement
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = outer


def hook(module: Any, through: Hook) -> None:
    """Route every call of a module through a hook, as PyTorch's forward hooks do."""
    # Python looks `__call__` up on the class, so the module gets a subclass.
    object.__setattr__(module, "_hook", through)
    object.__setattr__(module, "__class__", _hooked_class(module.__class__))


@contextlib.contextmanager
def hooked(modules: Iterable[Any], through: Hook) -> Iterator[None]:
    """Hook these modules for a while."""
    classes: dict[int, tuple[Any, Any]] = {id(module): (module, type(module)) for module in modules}
    for module, _ in classes.values():
        hook(module, through)
    try:
        yield
    finally:
        for module, original in classes.values():
            object.__setattr__(module, "__class__", original)
            object.__delattr__(module, "_hook")


@functools.cache
def _hooked_class(original: Any) -> type:
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._hook(self, functools.partial(original.__call__, self), arguments, options)

    return type(original.__name__, (original,), {"__call__": call})


def find_layers(language_model: Any, layers: Iterable[int]) -> dict[int, Any]:
    """The modules of these decoder layers, by index. -1 is the final norm."""
    return {layer: _module_at(language_model, layer) for layer in layers}


@contextlib.contextmanager
def hidden_states(modules: dict[int, Any]) -> Iterator[dict[int, mx.array]]:
    """Collect the outputs of the modules that `find_layers` gave."""
    states: dict[int, mx.array] = {}
    indexes = {id(module): layer for layer, module in modules.items()}

    def collect(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        output = call(*arguments, **options)
        states[indexes[id(module)]] = output[0] if isinstance(output, tuple) else output
        return output

    with hooked(modules.values(), collect):
        yield states


def _module_at(language_model: Any, layer: int) -> Any:
    if layer >= 0:
        return language_model.layers[layer]
    for trunk in language_model.modules():
        norms = [trunk[name] for name in trunk if "norm" in name or name == "ln_f"]
        if ("layers" in trunk or "h" in trunk) and norms:
            return trunk.get("norm", norms[-1])
    raise ValueError("this family has no final norm beside its layers")
