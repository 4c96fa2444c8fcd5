"""One request's rows, and what has been computed of them."""

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.encoding import EncodeRequest, EncodeResult
from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.embed.encoder import EncoderInput
from mlxserve.worker.embed.recipe import Recipe

Floats = NDArray[np.float32]


class Job:
    def __init__(self, request: EncodeRequest, rows: list[EncoderInput], recipe: Recipe) -> None:
        self._request = request
        self._recipe = recipe
        self.tokens = sum(len(row.tokens) for row in rows)
        # Each with its place in the request. The longest is last, and is taken first.
        self.waiting = sorted(enumerate(rows), key=lambda each: len(each[1].tokens))
        self.outputs: dict[int, Floats] = {}

    def answer(self) -> EncodeResult:
        values = np.stack([self.outputs[place] for place in range(len(self.outputs))])
        if not np.isfinite(values).all():
            message = "the model's numbers overflowed: try --dtype float32"
            raise ServeError(message, Fault.INTERNAL)
        request = self._request
        if self._recipe.pooling is None:
            values = np.exp(-np.logaddexp(0, -values)) if self._recipe.sigmoid else values
        elif request.query is not None:
            values = _unit(values[1:]) @ _unit(values[:1]).T
        else:
            values = values[:, : request.dimensions]
            values = _unit(values) if self._recipe.normalize or request.normalize else values
        return EncodeResult([row.astype("<f4").tobytes() for row in values], self.tokens)


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    return unit
