"""A model's loaded adapters, of which those in use are joined along their ranks.

Joined, they are one adapter whose rank is the sum of theirs, so a layer's products are the same
few whatever their number. A member's own matrices become slices of the joined ones, and so nothing
is held twice. Idle adapters stay outside, and no pass reads them.
"""

from dataclasses import dataclass

import mlx.core as mx

from mlxserve.models.arrays import arrays_in, bytes_in
from mlxserve.models.lora.factors import Factors
from mlxserve.models.lora.handle import Lora
from mlxserve.models.lora.targets import Target

Updates = dict[Target, Factors]

# A member stays for this many passes without a row, so that one that is back soon is not copied.
_IDLE_PASSES = 64
# How much is joined at once, and so exists twice.
_TURN_BYTES = 2**22


@dataclass(eq=False)
class Joined:
    """All members' updates to one target. A member's *slot* is its number from 1, and 0 is none."""

    # [inputs, ranks] and [ranks, outputs].
    a: mx.array
    b: mx.array
    # The slot that each rank belongs to. Targets with equal ones share this array, and their masks.
    owners: mx.array
    slots: frozenset[int]
    # A row for each slot.
    gains: mx.array | None
    shifts: mx.array | None
    # For the experts of several members of one rank: views of `a` and `b` that have a matrix for
    # each member of each expert, in that order.
    by_member: tuple[mx.array, mx.array] | None


class Stack:
    """The arrays of one model's adapters."""

    def __init__(self) -> None:
        self._loaded: dict[Lora, Updates] = {}
        self._last_pass: dict[Lora, int] = {}
        self._num_passes = 0
        self.slots: dict[Lora, int] = {}
        self.joined: dict[Target, Joined] = {}

    def add(self, adapter: Lora, updates: Updates) -> None:
        self._loaded[adapter] = updates
        adapter.stack = self

    def remove(self, adapters: list[Lora]) -> None:
        for adapter in adapters:
            del self._loaded[adapter]
            self._last_pass.pop(adapter, None)
            adapter.stack = None
        members = [member for member in self.slots if member in self._loaded]
        if len(members) < len(self.slots):
            self._join(members)

    def use(self, adapters: list[Lora]) -> None:
        """Make these members, for a pass. Those that have been idle for long stop being members."""
        self._num_passes += 1
        self._last_pass |= dict.fromkeys(adapters, self._num_passes)
        members = [
            adapter
            for adapter in dict.fromkeys([*self.slots, *adapters])
            if self._num_passes - self._last_pass[adapter] <= _IDLE_PASSES
        ]
        if members != list(self.slots):
            self._join(members)

    def _join(self, members: list[Lora]) -> None:
        leaving = [old for old in self.slots if old in self._loaded and old not in members]
        targets = [target for adapter in [*members, *leaving] for target in self._loaded[adapter]]
        # If this raises, the next pass starts again.
        self.slots, self.joined = {}, {}
        slots = {member: slot for slot, member in enumerate(members, start=1)}
        joined = {}
        all_owners: dict[tuple[int, ...], mx.array] = {}
        unevaluated: list[mx.array] = []
        for target in dict.fromkeys(targets):
            for adapter in leaving:
                factors = self._loaded[adapter].get(target)
                if factors:
                    # Copied out, or it would keep the whole of the old joined matrices.
                    factors.a, factors.b = mx.contiguous(factors.a), mx.contiguous(factors.b)
                    unevaluated += [factors.a, factors.b]
            parts = {
                slot: self._loaded[member][target]
                for member, slot in slots.items()
                if target in self._loaded[member]
            }
            if parts:
                joined[target] = _joined(parts, len(members), all_owners)
                unevaluated += arrays_in(joined[target])
            if bytes_in(unevaluated) >= _TURN_BYTES:
                _evaluate(unevaluated)
        _evaluate(unevaluated)
        self.slots, self.joined = slots, joined


def _evaluate(arrays: list[mx.array]) -> None:
    mx.eval(arrays)
    arrays.clear()


def _joined(
    parts: dict[int, Factors], num_members: int, all_owners: dict[tuple[int, ...], mx.array]
) -> Joined:
    """Join one target's updates, which are by slot, and leave each with slices of the result."""
    a = mx.contiguous(mx.concatenate([part.a for part in parts.values()], axis=-2))
    b = mx.contiguous(mx.concatenate([part.b for part in parts.values()], axis=-2))
    owners: list[int] = []
    for slot, part in parts.items():
        ranks = slice(len(owners), len(owners) + part.rank)
        owners += [slot] * part.rank
        part.a, part.b = a[..., ranks, :], b[..., ranks, :]
    if tuple(owners) not in all_owners:
        all_owners[tuple(owners)] = mx.array(owners)
    by_member = None
    rank, *other_ranks = {part.rank for part in parts.values()}
    if a.ndim == 3 and len(parts) > 1 and not other_ranks:
        by_member = a.reshape(-1, rank, a.shape[2]).swapaxes(1, 2), b.reshape(-1, rank, b.shape[2])
    gains = {slot: part.gain for slot, part in parts.items() if part.gain is not None}
    shifts = {slot: part.shift for slot, part in parts.items() if part.shift is not None}
    return Joined(
        a.swapaxes(-1, -2),
        b,
        all_owners[tuple(owners)],
        frozenset(parts),
        _table(gains, num_members, 1),
        _table(shifts, num_members, 0),
        by_member,
    )


def _table(vectors: dict[int, mx.array], num_members: int, neutral: int) -> mx.array | None:
    if not vectors:
        return None
    any_vector = next(iter(vectors.values()))
    missing = mx.full(any_vector.shape, neutral, any_vector.dtype)
    return mx.stack([vectors.get(slot, missing) for slot in range(num_members + 1)])
