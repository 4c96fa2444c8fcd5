"""A language model's token embeddings and output head, which a drafter shares."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx


class Embeddings:
    """Finds both in a library's module. Families name them in many ways."""

    def __init__(self, language_model: Any, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        modules = dict(language_model.named_modules())
        # The modules with a row for each token. Short names come first, since Gemma's
        # `embed_tokens_per_layer` is one too.
        by_token = [
            name
            for name in sorted(modules, key=len)
            if "weight" in modules[name] and modules[name].weight.shape[0] >= vocabulary
        ]
        tables = [name for name in by_token if _is_table(modules[name])]
        if not tables:
            raise ValueError("this family's token embeddings cannot be found")
        self._table = modules[tables[0]]
        self._scale = getattr(modules[tables[0].rpartition(".")[0]], "embed_scale", 1)
        heads = (name for name in by_token if name not in tables and ".layers." not in f".{name}")
        self._head = modules[next(heads, tables[0])]
        sample = self.embed(mx.array([0]))
        self.dtype = sample.dtype
        self.width = sample.shape[-1]

    def embed(self, tokens: mx.array) -> mx.array:
        embedded: mx.array = self._table(tokens)
        return embedded if self._scale == 1 else embedded * self._scale

    def output_head(self, ids: mx.array | None = None) -> Callable[[mx.array], mx.array]:
        """The output head, or a copy of its rows for these tokens, quantized as it is."""
        head = self._head
        if ids is not None:
            head = copy.copy(head)
            for name, array in list(head.items()):
                if isinstance(array, mx.array) and array.shape[:1] == self._head.weight.shape[:1]:
                    head[name] = array[ids]
            mx.eval(head.parameters())
        function: Callable[[mx.array], mx.array] = head.as_linear if _is_table(head) else head
        return function


def drafted_ids(offsets: mx.array | None, vocabulary: int) -> mx.array | None:
    """The token ids of a drafter's own output head, from each one's offset from its row."""
    if offsets is None:
        return None
    return mx.clip(mx.arange(len(offsets)) + offsets, 0, vocabulary - 1).astype(mx.uint32)


def _is_table(module: Any) -> bool:
    return hasattr(module, "as_linear")
