"""Finds the layer that each of an adapter's updates belongs to. Nothing is left out.

mlx-lm and mlx-vlm name their own layers. PEFT names those of transformers, which a library's
`sanitize` renames, and for some families splits, joins or permutes. So the update is put through
that same function.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from mlxserve.hub.checkpoint.adapter import Adapter
from mlxserve.hub.checkpoint.files import broken
from mlxserve.models import seams
from mlxserve.models.lora.factors import Factors
from mlxserve.models.lora.targets import Target, Targets
from mlxserve.protocol.errors import ServeError

Tensors = dict[str, mx.array]


def misfit(files: Adapter, cause: str) -> ServeError:
    return broken(files.file, f"does not fit this model: {cause}")


def mapped(
    files: Adapter, stored: dict[str, Factors], targets: Targets
) -> Iterator[tuple[Target, Factors]]:
    """Each target that an adapter changes, with its lazy update. `stored` are as they were read."""
    for name, factors in stored.items():
        a, b = factors.a, factors.b
        if a.ndim not in (2, 3) or b.ndim != a.ndim or not a.size:
            cause = f"its matrix for {name} is of shape {list(a.shape)}, and so for no linear layer"
            raise misfit(files, cause)
    updates = _peft_updates if files.format == "peft" else _mlx_updates
    names: dict[Target, str] = {}
    for name, target, factors in updates(files, stored, targets):
        if names.setdefault(target, name) != name:
            raise misfit(files, f"{names[target]} and {name} are the same layer")
        _check_shapes(files, name, target, factors)
        yield target, factors


def _find(files: Adapter, targets: Targets, name: str) -> Target:
    target = targets.find(name)
    if target is None:
        raise misfit(files, f"it has no linear layer or embedding for {name}")
    return target


def _check_shapes(files: Adapter, name: str, target: Target, factors: Factors) -> None:
    *experts, outputs, inputs = target.shape
    a, b = factors.a.shape, factors.b.shape
    if (a, b) != ((*experts, factors.rank, inputs), (*experts, factors.rank, outputs)):
        raise misfit(
            files,
            f"{name} has {inputs} inputs and {outputs} outputs, and the adapter's matrices for it "
            f"are {list(a)} and {list(b)}. Was it trained on another?",
        )
    num_rows = target.site.layer.weight.shape[0]
    for vector in (factors.gain, factors.shift):
        if vector is not None and (experts or vector.shape != (num_rows,)):
            raise misfit(files, f"{name} cannot take a magnitude or bias of {list(vector.shape)}")


def _mlx_updates(
    files: Adapter, stored: dict[str, Factors], targets: Targets
) -> Iterator[tuple[str, Target, Factors]]:
    for name, factors in stored.items():
        if factors.a.ndim == 3:
            factors.b = factors.b.swapaxes(1, 2)
        else:
            factors.a = factors.a.T
        target = _find(files, targets, name)
        yield name, target, factors
        if target.kind == "lookup" and targets.find("lm_head") == Target(target.site, "head"):
            # These libraries change a tied embedding in both of its uses. PEFT does not.
            yield name, Target(target.site, "head"), Factors(factors.b, factors.a, factors.gain)


def _peft_updates(
    files: Adapter, stored: dict[str, Factors], targets: Targets
) -> Iterator[tuple[str, Target, Factors]]:
    dense: dict[str, Factors] = {}
    experts: dict[Target, dict[int, Factors]] = defaultdict(dict)
    for name, factors in stored.items():
        if factors.a.ndim != 2:
            raise misfit(files, f"{name} is a convolution")
        factors.b = factors.b.T
        expert = targets.find_expert(name)
        if expert:
            experts[expert[0]][expert[1]] = factors
        else:
            dense[name] = factors
    for name, factors in _as_the_library_has_them(files, dense, targets):
        target = _find(files, targets, name)
        if target.kind == "lookup" and factors.gain is not None:
            raise broken(files.file, f"has DoRA on the embedding {name}, which is not supported")
        yield name, target, factors
    for target, by_number in experts.items():
        yield target.site.name, target, _stack_experts(files, target, by_number)


def _stack_experts(files: Adapter, target: Target, by_number: dict[int, Factors]) -> Factors:
    """One update for all experts. Zeros stand for a missing expert, or pad a smaller rank."""
    num_experts, outputs, inputs = target.shape
    rank = max(factors.rank for factors in by_number.values())
    all_a, all_b = [], []
    for number in range(num_experts):
        factors = by_number.get(number) or Factors(mx.zeros((0, inputs)), mx.zeros((0, outputs)))
        has_vectors = factors.gain is not None or factors.shift is not None
        if has_vectors:
            raise broken(files.file, f"has DoRA or a bias on the experts of {target.site.name}")
        if (factors.a.shape[1], *factors.b.shape) != (inputs, factors.rank, outputs):
            raise misfit(files, f"expert {number} of {target.site.name} is of another size")
        padding = [(0, rank - factors.rank), (0, 0)]
        all_a.append(mx.pad(factors.a, padding))
        all_b.append(mx.pad(factors.b, padding))
    return Factors(mx.stack(all_a), mx.stack(all_b))


def _as_the_library_has_them(
    files: Adapter, updates: dict[str, Factors], targets: Targets
) -> Iterator[tuple[str, Factors]]:
    """The updates, named and arranged as `sanitize` leaves the weights that they are added to.

    It is given lazy matrices that hold the number of each row, and then of each column. One that
    comes back untouched was only renamed. Any other shows where its numbers went.
    """
    names = list(updates)
    starts = np.cumsum([0, *(factors.b.shape[1] for factors in updates.values())])
    row_numbers, column_numbers = {}, {}
    for name, start in zip(names, starts.tolist(), strict=False):
        shape = updates[name].b.shape[1], updates[name].a.shape[1]
        rows = mx.broadcast_to(mx.arange(start, start + shape[0])[:, None], shape)
        columns = mx.broadcast_to(mx.arange(shape[1]), shape)
        if files.config.get("fan_in_fan_out"):
            rows, columns = rows.T, columns.T
        row_numbers[f"{name}.weight"], column_numbers[f"{name}.weight"] = rows, columns
    sources = dict(zip(map(id, row_numbers.values()), names, strict=True))
    moved_rows, moved_columns = sanitized(targets, row_numbers), sanitized(targets, column_numbers)

    unseen = dict.fromkeys(names)
    for parameter in list(moved_rows):
        name = parameter.removesuffix(".weight")
        rows, columns = moved_rows.pop(parameter), moved_columns.pop(parameter)
        if id(rows) in sources:
            unseen.pop(sources[id(rows)], None)
            yield name, updates[sources[id(rows)]]
            continue
        _find(files, targets, name)
        if rows.ndim != 2 or not _only_moves(rows, columns):
            raise misfit(files, f"its library converts the weight of {name} as it loads")
        row_order = np.array(rows[:, 0])
        owners = np.searchsorted(starts, row_order, side="right") - 1
        parts = []
        for owner in np.unique(owners).tolist():
            unseen.pop(names[owner], None)
            own_rows = np.where(owners == owner, row_order - starts[owner], -1)
            parts.append(_reordered(updates[names[owner]], mx.array(own_rows), columns[0]))
        yield name, _added(parts)
    # What it dropped, such as a tied output head.
    for name in unseen:
        yield name, updates[name]


def _only_moves(rows: mx.array, columns: mx.array) -> bool:
    """Whether rows have stayed rows and columns columns, with no arithmetic on either."""
    if rows.dtype != mx.int32:
        return False
    return bool(mx.array_equal(rows[:, 0], rows[:, -1]) & mx.array_equal(columns[0], columns[-1]))


def _reordered(factors: Factors, rows: mx.array, columns: mx.array) -> Factors:
    """The update of these rows and columns of its weight. A row of -1 is another weight's."""

    def of_rows(array: mx.array) -> mx.array:
        return mx.where(rows >= 0, mx.take(array, rows, axis=-1), 0)

    gain = None if factors.gain is None else of_rows(factors.gain)
    shift = None if factors.shift is None else of_rows(factors.shift)
    return Factors(mx.take(factors.a, columns, axis=1), of_rows(factors.b), gain, shift)


def _added(parts: list[Factors]) -> Factors:
    def total(vectors: list[mx.array | None]) -> mx.array | None:
        present = [vector for vector in vectors if vector is not None]
        return mx.stack(present).sum(axis=0) if present else None

    return Factors(
        mx.concatenate([part.a for part in parts]),
        mx.concatenate([part.b for part in parts]),
        total([part.gain for part in parts]),
        total([part.shift for part in parts]),
    )


def sanitized(targets: Targets, weights: Tensors) -> Tensors:
    """What the model's library makes of these few of a checkpoint's tensors, as it loads them."""
    # `sanitize` may remove a layer, or tie it.
    root = seams.scratch_copy(targets.root)
    parts = [root]
    if type(root).__module__.startswith("mlx_vlm."):
        parts += [child for child in root.values() if isinstance(child, Module)]
    weights = dict(weights)
    for part in parts:
        # One that looks for a tensor which is not among these has nothing to do with them.
        with contextlib.suppress(LookupError):
            if hasattr(part, "sanitize"):
                weights = dict(part.sanitize(dict(weights)))
    return weights
