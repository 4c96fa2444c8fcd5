"""One layer's low-rank update, in the one form that all formats are brought to."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass
class Factors:
    """The layer's output `y` becomes `gain * y + shift + x @ a.T @ b`.

    The adapter's scale is already in `b`. Experts have one more axis in front of `a` and `b`.
    """

    # [rank, inputs] and [rank, outputs], so that adapters are joined along the same axis of both.
    a: mx.array
    b: mx.array
    # For each output. An embedding's lookup has a gain for each token instead. Until `loading.py`
    # has divided it by the lengths of the weight's rows, this is DoRA's magnitude.
    gain: mx.array | None = None
    shift: mx.array | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]
