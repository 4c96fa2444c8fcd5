"""The state of one embedding or rerank request."""

import numpy as np
from numpy.typing import NDArray

from mlxserve.protocol.encoding import EncodeRequest, EncodeResult
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.worker.tasks.embed.encoder import EncoderInput
from mlxserve.worker.tasks.embed.recipe import Recipe

Floats = NDArray[np.float32]


class EmbedJob:
    """A request's rows that still wait for a batch, and the outputs of those that have run."""

    def __init__(self, request: EncodeRequest, rows: list[EncoderInput], recipe: Recipe) -> None:
        self._request = request
        self._recipe = recipe
        self.tokens = sum(len(row.tokens) for row in rows)
        self._num_truncated = sum(1 for row in rows if row.is_truncated)
        # (index in the request, row). The longest is last, and is taken first.
        self.waiting = sorted(enumerate(rows), key=lambda entry: len(entry[1].tokens))
        self.outputs: dict[int, Floats] = {}

    def answer(self) -> EncodeResult:
        """Turn the outputs into embeddings or scores, once every row has run."""
        values = np.stack([self.outputs[index] for index in range(len(self.outputs))])
        if not np.isfinite(values).all():
            message = "the model's numbers overflowed: try --dtype float32"
            raise ServeError(message, Fault.INTERNAL)
        request = self._request
        if self._recipe.pooling is None:
            sigmoid = self._recipe.sigmoid if request.sigmoid is None else request.sigmoid
            if sigmoid:
                values = np.exp(-np.logaddexp(0, -values))
        elif request.query is not None:
            values = _normalize(values[1:]) @ _normalize(values[:1]).T
        else:
            values = values[:, : request.dimensions]
            if self._recipe.normalize or request.normalize:
                values = _normalize(values)
        rows = [row.astype("<f4").tobytes() for row in values]
        return EncodeResult(rows, self.tokens, self._num_truncated)


def _normalize(vectors: Floats) -> Floats:
    normalized: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    return normalized
