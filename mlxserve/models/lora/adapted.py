"""A forward pass whose rows have adapters, each its own or none.

For the length of the pass, a stand-in takes the place of each layer that one of them changes. It
calls the layer, so fused and quantized products run as ever, and adds three kernels: the input
times all members' A, a mask that leaves each token the ranks of its own adapter, and `addmm` with
all members' B. Each matrix is read once, however many tokens there are. `gather_mm` by adapter
would take as many kernels, but would read A and B again for each token of a chunk, and pad every
rank to the largest. Experts are gathered anyway, so in a small pass a route takes only its own
adapter's matrices. A pass with no adapted row runs none of this.

A stand-in is of no library's class, like the libraries' own LoRA layers. So code that would bypass
a layer for a kernel of its own calls it instead.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from mlxserve.models import seams
from mlxserve.models.interface import Row
from mlxserve.models.lora.stack import Joined, Stack
from mlxserve.models.lora.targets import Kind, Site

# The passes that are being built. An encoder's may be inside the language model's.
_running: list["AdaptedPass | None"] = []


def current() -> "AdaptedPass | None":
    """The pass that is being built, if any of its rows has an adapter."""
    return _running[-1] if _running else None


def adapted_pass(
    rows: list[Row], shape: tuple[int, ...], head_tokens: list[int] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Surrounds a call of the model on these rows' tokens, which it gets in this shape.

    `head_tokens` are the places of those that reach the output head, if not all do.
    """
    if any(row.adapter for row in rows):
        return AdaptedPass(rows, shape, head_tokens).running()
    return _innermost(None)


@contextlib.contextmanager
def _innermost(adapted: "AdaptedPass | None") -> Iterator[None]:
    _running.append(adapted)
    try:
        yield
    finally:
        _running.pop()


class _Lines:
    """The slot of each line of a layer's input. A single slot stands for any number of lines."""

    def __init__(self, slots: mx.array) -> None:
        self.slots = slots.flatten()
        self._masks: dict[int, mx.array] = {}
        self._members: dict[int, tuple[mx.array, mx.array]] = {}

    def masked(self, ranks: mx.array, joined: Joined) -> mx.array:
        """Zero the ranks of other adapters. Unlike a product, this hides an overflow in those."""
        key = id(joined.owners)
        if key not in self._masks:
            self._masks[key] = self.slots[:, None] == joined.owners
        return mx.where(self._masks[key], ranks, 0)

    def members(self, joined: Joined) -> tuple[mx.array, mx.array]:
        """The place of each line's adapter among those that are joined, and whether it has one."""
        key = id(joined.owners)
        if key not in self._members:
            matches = self.slots[:, None] == mx.array(sorted(joined.slots))
            self._members[key] = matches.argmax(axis=1), matches.any(axis=1, keepdims=True)
        return self._members[key]


class AdaptedPass:
    """The stand-ins of one pass, and which adapter each of its tokens has."""

    def __init__(
        self, rows: list[Row], shape: tuple[int, ...], head_tokens: list[int] | None
    ) -> None:
        adapters = [row.adapter for row in rows if row.adapter]
        stack: Stack = adapters[0].stack
        stack.use(adapters)
        row_slots = [stack.slots[row.adapter] if row.adapter else 0 for row in rows]
        used = set(row_slots)
        self._is_uniform = len(used) == 1
        self.needs_masks = not self._is_uniform or len(stack.slots) > 1
        # The sets of tokens that a layer may be given, which are told apart by their number.
        if self._is_uniform:
            self._lines = [_Lines(mx.array(row_slots[:1]))]
        else:
            slots = np.repeat(np.array(row_slots, np.int32), [row.num_tokens for row in rows])
            self._token_slots = mx.array(slots.reshape(shape))
            self._lines = [_Lines(self._token_slots)]
            if head_tokens:
                self._lines.append(_Lines(mx.array(slots[head_tokens])))
        # Of the block of experts that is running: the experts that each token chose, and its
        # routes in the order of their experts.
        self._routes = mx.array([])
        self._route_lines: dict[bool, _Lines] = {}
        # The last routes that `member_routes` was given, each with its result.
        self._member_routes: dict[int, tuple[mx.array, mx.array]] = {}

        by_site: dict[Site, dict[Kind, Joined]] = defaultdict(dict)
        for target, joined in stack.joined.items():
            if not used.isdisjoint(joined.slots):
                by_site[target.site][target.kind] = joined
        self._stand_ins = {id(site.layer): _StandIn(site, by_site[site]) for site in by_site}
        self._expert_blocks = [site.parent for site in by_site if "experts" in by_site[site]]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        changes: list[tuple[Any, str | int, Any]] = []
        for stand_in in self._stand_ins.values():
            site = stand_in.site
            changes.append((site.parent, site.key, stand_in))
            if site.compiled_method:
                compiled, plain = site.compiled_method
                changes.append((vars(site.parent), compiled, getattr(site.parent, plain)))
        outer = [holder[key] for holder, key, _ in changes]
        for holder, key, value in changes:
            holder[key] = value
        try:
            with _innermost(self), seams.hooked(self._expert_blocks, self._note_routes):
                yield
        finally:
            for (holder, key, _), value in zip(changes, outer, strict=True):
                holder[key] = value

    def stand_in_for(self, layer: Any) -> Any:
        """What the model calls in a layer's place, which may be the layer."""
        return self._stand_ins.get(id(layer), layer)

    @contextlib.contextmanager
    def on_part(self, cut: Callable[[mx.array], mx.array]) -> Iterator[None]:
        """Let layers also be given the tokens that `cut` takes from the pass's."""
        outer = self._lines
        if not self._is_uniform:
            self._lines = [_Lines(cut(self._token_slots)), *outer]
        try:
            yield
        finally:
            self._lines = outer

    def lines(self, count: int) -> _Lines:
        """The slots of a layer's input, which has this many lines."""
        for lines in self._lines:
            if self._is_uniform or lines.slots.size == count:
                return lines
        raise ValueError("a layer's input is not a line for each token")

    def route_lines(self, indices: mx.array) -> _Lines:
        """The same for experts, whose input has a line for each expert that a token chose."""
        if self._is_uniform:
            return self._lines[0]
        if indices.size != self._routes.size:
            raise ValueError("its experts do not take the routes that their block was given")
        is_sorted = indices.ndim == 1
        if is_sorted not in self._route_lines:
            per_token = self._routes.shape[-1]
            slots = mx.repeat(self.lines(indices.size // per_token).slots, per_token)
            if is_sorted:
                slots = slots[mx.argsort(self._routes.flatten())]
            self._route_lines[is_sorted] = _Lines(slots)
        return self._route_lines[is_sorted]

    def member_routes(self, indices: mx.array, joined: Joined) -> mx.array:
        """Each route's index into `joined.by_member`. A block's projections share these."""
        key = id(joined.owners)
        if key not in self._member_routes or self._member_routes[key][0] is not indices:
            places, _ = self.route_lines(indices).members(joined)
            routes = indices.flatten() * len(joined.slots) + places
            self._member_routes[key] = indices, routes.reshape(indices.shape)
        return self._member_routes[key][1]

    def _note_routes(
        self, block: Any, call: Callable[..., Any], arguments: Any, options: Any
    ) -> Any:
        self._routes = arguments[1] if len(arguments) > 1 else mx.array([])
        # Unsorted routes have the same slots in every layer.
        self._route_lines.pop(True, None)
        # Except in training, mlx-vlm's block would give its experts one position at a time.
        was_training, block._training = block.training, True
        try:
            return call(*arguments, **options)
        finally:
            block._training = was_training


@dataclass(frozen=True)
class _WeightFacts:
    """What a model may read of a stand-in's weight. To compute with it would skip the update."""

    dtype: mx.Dtype
    shape: tuple[int, ...]


class _StandIn(Module):
    """A layer with its updates."""

    def __init__(self, site: Site, updates: dict[Kind, Joined]) -> None:
        # Not through `Module`, whose attributes cost more than a pass can spare for each layer.
        # Except in training, mlx-vlm would give a layer a few tokens one position at a time.
        vars(self).update(site=site, updates=updates, _no_grad=set(), _training=True)
        self["layer"] = site.layer

    @property
    def weight(self) -> _WeightFacts:
        return _WeightFacts(self.site.layer.weight.dtype, self.site.layer.weight.shape)

    def __call__(self, x: mx.array, *arguments: Any, **options: Any) -> Any:
        y = self.site.layer(x, *arguments, **options)
        adapted = self._own_pass()
        if adapted is None:
            return y
        if "experts" in self.updates:
            return _add_experts(adapted, self.updates["experts"], x, y, *arguments, **options)
        if "lookup" in self.updates:
            return _add_lookup(adapted, self.updates["lookup"], x, y)
        if "linear" not in self.updates:
            return y
        return _add_product(adapted, self.updates["linear"], x, y)

    def as_linear(self, x: mx.array) -> Any:
        y = self.site.layer.as_linear(x)
        adapted = self._own_pass()
        if adapted is None or "head" not in self.updates:
            return y
        return _add_product(adapted, self.updates["head"], x, y)

    def _own_pass(self) -> AdaptedPass | None:
        """Its pass, unless an encoder's is being built inside that."""
        adapted = current()
        if adapted and adapted.stand_in_for(self.site.layer) is self:
            return adapted
        return None


def _add_product(adapted: AdaptedPass, joined: Joined, x: mx.array, y: mx.array) -> mx.array:
    # As matrices, since a CPU would run a batch of products one by one.
    ranks = x.reshape(-1, x.shape[-1]) @ joined.a
    output = y.reshape(-1, y.shape[-1])
    lines = adapted.lines(ranks.shape[0])
    if adapted.needs_masks:
        ranks = lines.masked(ranks, joined)
    if joined.gains is not None:
        output = output * joined.gains[lines.slots]
    if joined.shifts is not None:
        output = output + joined.shifts[lines.slots]
    return mx.addmm(output, ranks, joined.b).astype(y.dtype).reshape(y.shape)


def _add_lookup(adapted: AdaptedPass, joined: Joined, tokens: mx.array, y: mx.array) -> mx.array:
    tokens = tokens.flatten()
    ranks = joined.a[tokens]
    output = y.reshape(-1, y.shape[-1])
    lines = adapted.lines(tokens.size)
    if adapted.needs_masks:
        ranks = lines.masked(ranks, joined)
    if joined.gains is not None:
        output = output * joined.gains[lines.slots, tokens][:, None]
    return mx.addmm(output, ranks, joined.b).astype(y.dtype).reshape(y.shape)


def _add_experts(
    adapted: AdaptedPass,
    joined: Joined,
    x: mx.array,
    y: mx.array,
    indices: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    if joined.by_member and indices.size < len(joined.by_member[0]):
        return y + _own_expert_updates(adapted, joined, x, indices).astype(y.dtype)
    ranks = mx.gather_mm(x, joined.a, rhs_indices=indices, sorted_indices=sorted_indices)
    if adapted.needs_masks:
        by_route = ranks.reshape(-1, ranks.shape[-1])
        ranks = adapted.route_lines(indices).masked(by_route, joined).reshape(ranks.shape)
    update = mx.gather_mm(ranks, joined.b, rhs_indices=indices, sorted_indices=sorted_indices)
    return y + update.astype(y.dtype)


def _own_expert_updates(
    adapted: AdaptedPass, joined: Joined, x: mx.array, indices: mx.array
) -> mx.array:
    """The updates of a few routes, which seldom share an expert. Each reads only its adapter's."""
    assert joined.by_member
    a, b = joined.by_member
    routes = adapted.member_routes(indices, joined)
    ranks = mx.gather_mm(x, a, rhs_indices=routes)
    _, is_member = adapted.route_lines(indices).members(joined)
    ranks = mx.where(is_member, ranks.reshape(-1, ranks.shape[-1]), 0).reshape(ranks.shape)
    return mx.gather_mm(ranks, b, rhs_indices=routes)
