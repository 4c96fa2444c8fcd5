"""Counts the kernels in a lazy graph."""

from collections import Counter
from unittest import mock

import mlx.core as mx

from mlxserve.models.arrays import primitives

# These share their input's buffer on Metal, and launch no kernel. The reshapes among them do copy
# an input whose strides don't allow a view, which a graph does not show.
VIEWS = {
    *("AsStrided", "Broadcast", "Copy", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice"),
    *("Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"),
}
WARM_UP = 6


def kernels(counts):
    return sum(count for name, count in counts.items() if name not in VIEWS)


def operations(step):
    """All that one call of `step` gives MLX to evaluate, once the prompts have been computed."""
    counts = Counter()

    def counting(evaluate):
        def counted(*arrays):
            counts.update(primitives(arrays))
            evaluate(*arrays)

        return counted

    for _ in range(WARM_UP):
        step()
    with mock.patch.multiple(mx, eval=counting(mx.eval), async_eval=counting(mx.async_eval)):
        step()
    return counts
