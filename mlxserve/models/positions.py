"""Position ids, for the families of mlx-vlm's that are given them.

With M-RoPE a token has a position in time, in height and in width. For text the three are equal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxserve.models.interface import Row
from mlxserve.models.loading import family_of

Positions = NDArray[np.int32]


def arrangement(module: Any) -> Callable[[Positions], Positions] | None:
    """How a family wants positions [3, rows, count]. None if it reads them from its cache."""
    family, language_model = family_of(module), module.language_model
    if not hasattr(language_model, "get_rope_index") or family == "falcon_ocr":
        return None
    if family == "ernie4_5_moe_vl":
        return lambda positions: positions.transpose(1, 2, 0)
    if family in ("minimax_m3", "minimax_m3_vl") or (
        family == "cohere_compass" and language_model.model.rotary_emb.position_selector is None
    ):
        return lambda positions: positions[0]
    return lambda positions: positions


def row_positions(row: Row) -> Positions:
    """The positions [3, tokens] of a row's tokens. Those of its media so far must be known.

    A picture takes fewer positions than tokens, which shifts what follows it.
    """
    indexes = np.arange(row.start, row.start + row.num_tokens, dtype=np.int32)
    shift = sum(item.layout.shift for item in row.media if item.end <= row.start)
    positions = np.tile(indexes + shift, (3, 1))
    for item in row.media_in_pass():
        inside = (indexes >= item.start) & (indexes < item.end)
        assert item.layout.positions is not None
        in_item = item.layout.positions[:, indexes[inside] - item.start]
        positions[:, inside] = in_item + item.start + shift
        shift += item.layout.shift
        positions[:, item.end - row.start :] += item.layout.shift
    return positions
