"""MPNet, which no model library has: BERT's layers, with a learned bias for relative positions."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.normalization import LayerNorm
from mlx_vlm.models.bert.bert import BertEncoder
from mlx_vlm.models.pooling import EmbeddingOutput
from numpy.typing import NDArray

# Position ids start after the padding token's id, as RoBERTa's do.
_FIRST_POSITION = 2
# Half of the buckets are for keys before the query, and half for those after it. In each half, the
# first distances have a bucket each, and the others share buckets that widen up to _MAX_DISTANCE.
_BUCKETS, _EXACT, _MAX_DISTANCE = 32, 8, 128
_BERT_NAMES = {
    "attention.attn.q.": "attention.self.query.",
    "attention.attn.k.": "attention.self.key.",
    "attention.attn.v.": "attention.self.value.",
    "attention.attn.o.": "attention.output.dense.",
    "attention.LayerNorm.": "attention.output.LayerNorm.",
    "encoder.relative_attention_bias.": "relative_attention_bias.",
    "embeddings.word": "word",
    "embeddings.position": "position",
    "embeddings.LayerNorm.": "norm.",
}
_UNUSED = ("pooler.", "lm_head.", "embeddings.position_ids")


class MPNet(Module):
    """The encoder, with the call of mlx-vlm's encoders. It takes BERT's config."""

    def __init__(self, config: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.relative_attention_bias = Embedding(_BUCKETS, config.num_attention_heads)
        self.encoder = BertEncoder(config)

    def __call__(self, tokens: mx.array, attention_mask: mx.array, **_: Any) -> EmbeddingOutput:
        length = tokens.shape[1]
        positions = mx.arange(_FIRST_POSITION, _FIRST_POSITION + length)
        hidden = self.norm(self.word_embeddings(tokens) + self.position_embeddings(positions))
        # [heads, queries, keys]. It is added to every layer's scores, as a mask is.
        bias = self.relative_attention_bias(mx.array(_buckets(length))).transpose(2, 0, 1)
        mask = mx.where(attention_mask[:, None, None, :], bias, -mx.inf).astype(hidden.dtype)
        return EmbeddingOutput(last_hidden_state=self.encoder(hidden, mask))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Give a checkpoint's weights the names that BERT's layers have for them."""
        renamed = {}
        for stored, weight in weights.items():
            name = stored.removeprefix("mpnet.")
            if not name.startswith(_UNUSED):
                for mpnet_name, bert_name in _BERT_NAMES.items():
                    name = name.replace(mpnet_name, bert_name)
                renamed[name] = weight
        return renamed


def _buckets(length: int) -> NDArray[np.int32]:
    """The bucket of each pair of a query and a key, as in T5."""
    half, offsets = _BUCKETS // 2, np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    growth = np.log2(np.maximum(distances, _EXACT) / _EXACT) / np.log2(_MAX_DISTANCE / _EXACT)
    shared = np.minimum(_EXACT + (growth * (half - _EXACT)).astype(int), half - 1)
    buckets = np.where(distances < _EXACT, distances, shared) + np.where(offsets > 0, half, 0)
    return np.asarray(buckets, np.int32)
