"""Loads an adapter a few layers at a time, so that the engine can go on between them."""

from collections import deque
from collections.abc import Generator

import mlx.core as mx

from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.adapter import Adapter
from mlxserve.hub.checkpoint.files import broken, shown
from mlxserve.models.arrays import activation_type, all_finite, arrays_in, bytes_in
from mlxserve.models.interface import Model, Row
from mlxserve.models.lora.adapted import adapted_pass
from mlxserve.models.lora.factors import Factors
from mlxserve.models.lora.handle import Lora
from mlxserve.models.lora.mapping import mapped, misfit
from mlxserve.models.lora.reading import read_updates
from mlxserve.models.lora.stack import Stack, Updates
from mlxserve.models.lora.targets import Target, Targets
from mlxserve.protocol.errors import Fault, ServeError, describe

# How much is rearranged or unpacked at once.
_TURN_BYTES = 2**23
_DORA_TURN_BYTES = 2**26
# A decode step, and primes that are no model's number of heads. Some families take other paths for
# one token, for a few, or for over 256, and experts sort the routes of many.
_TRIAL_ROWS, _TRIAL_WIDTHS = 3, (1, 7, 257)
_PLAIN_ARRAYS = {"weight", "scales", "biases", "bias"}


def load(adapter: Lora, model: Model, targets: Targets) -> Generator[None, None, Updates]:
    """Read an adapter, and check it against the model. It yields wherever it may be paused."""
    files = adapter.files
    usual_type = activation_type(model.language_model)
    stored = yield from _read_unchanged(files, usual_type)
    pending: deque[tuple[Target, Factors]] = deque()
    for update in mapped(files, stored, targets):
        pending.append(update)
        yield
    # From here on, a stored matrix is freed as soon as its rearranged copy has been made.
    stored.clear()
    updates: Updates = {}
    unchecked: list[mx.array] = []
    while pending:
        target, factors = pending.popleft()
        if factors.gain is not None:
            factors = yield from _with_dora(files, target, factors)
        dtype = target.dtype or usual_type
        if target.kind == "experts" and mx.default_device() == mx.cpu:
            # A CPU's `gather_mm` takes no other type.
            dtype = mx.float32
        updates[target] = _converted(factors, dtype)
        unchecked += arrays_in(updates[target])
        if bytes_in(unchecked) >= _TURN_BYTES:
            _require_finite(files, unchecked)
            unchecked = []
            yield
    _require_finite(files, unchecked)
    yield
    adapter.can_mix = _try_out(adapter, model, updates)
    adapter.changes_encoders = not all(target.site.is_in_decoder for target in updates)
    adapter.size = bytes_in(list(updates.values()))
    return updates


def _read_unchanged(files: Adapter, dtype: mx.Dtype) -> Generator[None, None, dict[str, Factors]]:
    _require_unchanged(files)
    try:
        stored = yield from read_updates(files, dtype)
    except ServeError:
        # A file that is being rewritten is not broken.
        _require_unchanged(files)
        raise
    _require_unchanged(files)
    return stored


def _require_unchanged(files: Adapter) -> None:
    """Its key was made from the files as they were, so other weights must never get that key."""
    if contents.stamp(files.folder) != files.stamp:
        message = f"{shown(files.file)} changed while it was being loaded: try again"
        raise ServeError(message, Fault.UNAVAILABLE)


def _converted(factors: Factors, dtype: mx.Dtype) -> Factors:
    """In the layer's own type. In any other, each pass would convert its input and its output."""
    gain = None if factors.gain is None else factors.gain.astype(dtype)
    shift = None if factors.shift is None else factors.shift.astype(dtype)
    a, b = (mx.contiguous(matrix.astype(dtype)) for matrix in (factors.a, factors.b))
    return Factors(a, b, gain, shift)


def _require_finite(files: Adapter, arrays: list[mx.array]) -> None:
    """Other rows multiply an adapter's numbers by zero, which would not hide a NaN from them."""
    if not all_finite(arrays).item():
        raise broken(files.file, "holds numbers that are not finite in the model's type")


def _with_dora(files: Adapter, target: Target, factors: Factors) -> Generator[None, None, Factors]:
    """DoRA scales each row of the updated weight to a learned length. That is a constant gain."""
    assert factors.gain is not None
    layer = target.site.layer
    if not set(layer) <= _PLAIN_ARRAYS:
        raise misfit(files, f"DoRA cannot unpack the quantized weight of {target.site.name}")
    by_row, by_column = factors.b.astype(mx.float32), factors.a.astype(mx.float32)
    if target.kind == "lookup":
        by_row, by_column = by_column, by_row
    num_rows = max(_DORA_TURN_BYTES // (4 * by_column.shape[1]), 1)
    lengths = []
    for first in range(0, by_row.shape[1], num_rows):
        rows = slice(first, first + num_rows)
        updated = _weight_rows(target, rows) + by_row[:, rows].T @ by_column
        lengths.append(mx.linalg.norm(updated, axis=1))
        del updated
        mx.eval(lengths[-1])
        yield
    gain = factors.gain / mx.concatenate(lengths)
    if target.kind == "lookup":
        return Factors(factors.a * gain, factors.b, gain)
    shift = factors.shift
    if "bias" in layer:
        # The gain is not for the layer's own bias.
        restored = (1 - gain) * layer.bias
        shift = restored if shift is None else shift + restored
    return Factors(factors.a, factors.b * gain, gain, shift)


def _weight_rows(target: Target, rows: slice) -> mx.array:
    layer = target.site.layer
    weight: mx.array = layer.weight[rows]
    if "scales" in layer:
        biases = None if layer.get("biases") is None else layer.biases[rows]
        form = layer.group_size, layer.bits, layer.mode
        weight = mx.dequantize(weight, layer.scales[rows], biases, *form)
    return weight.astype(mx.float32)


def _try_out(adapter: Lora, model: Model, updates: Updates) -> bool:
    """Build lazy passes with an adapter. Returns whether rows without it can share them.

    It raises if the model reads a layer's weight and does not call it, since the update would
    be left out.
    """
    trial = Lora(adapter.files, adapter.key, adapter.size)
    stack = Stack()
    stack.add(trial, updates)

    def build(adapters: list[Lora | None]) -> None:
        for width in _TRIAL_WIDTHS:
            tokens = mx.zeros((len(adapters), width), mx.int32)
            rows = [Row(0, width, [], each) for each in adapters]
            with adapted_pass(rows, tokens.shape):
                model.forward(tokens, model.make_cache(), rows)

    try:
        build([trial, *[None] * (_TRIAL_ROWS - 1)])
    except Exception:
        try:
            build([trial])
        except Exception as error:
            cause = (
                f"this family cannot take an update to one of its layers ({describe(error, 200)})"
            )
            raise misfit(adapter.files, cause) from error
        return False
    finally:
        # The two refer to each other, and would keep the arrays until garbage is collected.
        stack.remove([trial])
    return True
