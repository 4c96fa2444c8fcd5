"""The two places where mlxserve reaches into a model library: its attention call, and its modules.

The engine changes each for the length of one forward pass, on the thread that owns MLX.
`engine/probe.py` finds out whether a family gives the same result through them.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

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
    """Route every call of a module through a hook, as PyTorch's forward hooks do.

    A later hook wraps the earlier ones.
    """
    if "_hooks" not in vars(module):
        object.__setattr__(module, "_hooks", [])
        # Python looks `__call__` up on the class, so the module gets a subclass.
        object.__setattr__(module, "__class__", _hooked_class(module.__class__))
    module._hooks.append(through)


@contextlib.contextmanager
def hooked(modules: Iterable[Any], through: Hook) -> Iterator[None]:
    """Hook these modules for a while."""
    distinct = {id(module): module for module in modules}.values()
    for module in distinct:
        hook(module, through)
    try:
        yield
    finally:
        for module in distinct:
            module._hooks.pop()
            if not module._hooks:
                object.__setattr__(module, "__class__", own_class(module))
                object.__delattr__(module, "_hooks")


def own_class(module: Any) -> Any:
    """A module's class in its library, also while it is hooked."""
    if "_hooks" in vars(module):
        return type(module).__base__
    return type(module)


def scratch_copy(value: Any) -> Any:
    """A copy of a module that shares its arrays, for a library's function that would change it."""
    if isinstance(value, list):
        return [scratch_copy(item) for item in value]
    if not isinstance(value, Module):
        return value
    module = copy.copy(value)
    for name, child in value.items():
        module[name] = scratch_copy(child)
    for name, attribute in vars(value).items():
        if dataclasses.is_dataclass(attribute) or isinstance(attribute, set):
            vars(module)[name] = copy.deepcopy(attribute)
    return module


@functools.cache
def _hooked_class(original: Any) -> type:
    def call_hooks(self: Any, *arguments: Any, **options: Any) -> Any:
        call = functools.partial(original.__call__, self)
        for through in self._hooks:
            call = functools.partial(_call_hook, through, self, call)
        return call(*arguments, **options)

    return type(original.__name__, (original,), {"__call__": call_hooks})


def _call_hook(through: Hook, module: Any, call: Any, /, *arguments: Any, **options: Any) -> Any:
    return through(module, call, arguments, options)


def observed(
    modules: Iterable[Any], observe: Callable[[Any, Any], object]
) -> contextlib.AbstractContextManager[None]:
    """Call a function with each of these modules and its output, as the module returns."""

    def through(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        output = call(*arguments, **options)
        observe(module, output)
        return output

    return hooked(modules, through)


def find_layers(language_model: Any, layers: Iterable[int]) -> dict[int, Any]:
    """The modules of these decoder layers, by index. -1 is the final norm."""
    return {layer: _module_at(language_model, layer) for layer in layers}


@contextlib.contextmanager
def hidden_states(modules: dict[int, Any]) -> Iterator[dict[int, mx.array]]:
    """Collect the outputs of the modules that `find_layers` gave."""
    states: dict[int, mx.array] = {}
    indexes = {id(module): layer for layer, module in modules.items()}

    def collect(module: Any, output: Any) -> None:
        states[indexes[id(module)]] = _hidden_state(output)

    with observed(modules.values(), collect):
        yield states


def launched_early(layers: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Start the device on the graph so far after each of these layers, while Python goes on."""
    return observed(layers, lambda _, output: mx.async_eval(_hidden_state(output)))


def logits_only_at(final_norm: Any, tokens: list[int]) -> contextlib.AbstractContextManager[None]:
    """Let only these tokens of a pass reach the output head. Logits are then [1, tokens, ...]."""

    def select(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        return call(*arguments, **options).flatten(0, 1)[mx.array([tokens])]

    return hooked([final_norm], select)


def _hidden_state(output: Any) -> Any:
    """Some families' layers return more, such as the keys that later layers borrow."""
    if isinstance(output, tuple):
        return output[0]
    return output


def _module_at(language_model: Any, layer: int) -> Any:
    if layer >= 0:
        return language_model.layers[layer]
    for trunk in language_model.modules():
        norms = [trunk[name] for name in trunk if "norm" in name or name == "ln_f"]
        if ("layers" in trunk or "h" in trunk) and norms:
            return trunk.get("norm", norms[-1])
    raise ValueError("this family has no final norm beside its layers")
