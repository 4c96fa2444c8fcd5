"""Counts the kernels in a lazy graph."""

# These share their input's buffer on Metal, and launch no kernel. The reshapes among them do copy
# an input whose strides don't allow a view, which a graph does not show.
VIEWS = {
    *("AsStrided", "Broadcast", "Copy", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice"),
    *("Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"),
}


def kernels(counts):
    return sum(count for name, count in counts.items() if name not in VIEWS)
