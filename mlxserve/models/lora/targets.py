"""The layers of a model that an adapter can change, and which of them a name means."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlxserve.models.interface import Model

# A tied embedding is two targets: its lookup, and its use as the output head.
Kind = Literal["linear", "experts", "lookup", "head"]

_KINDS: dict[str, Kind] = {
    "Linear": "linear",
    "QuantizedLinear": "linear",
    "SwitchLinear": "experts",
    "QuantizedSwitchLinear": "experts",
    "Embedding": "lookup",
    "QuantizedEmbedding": "lookup",
}
# Each library, and each version of transformers, nests the same layers in others of these.
_WRAPPERS = {"model", "language_model", "text_model", "transformer", "thinker"}
_TOKEN_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|tok_embeddings|wte|word_embeddings)$")
_EXPERT = re.compile(r"(?P<block>.+)\.experts\.(?P<number>\d+)\.(?P<projection>\w+)")
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Kimi K3 and Ricursive keep a compiled form of a method that calls layers, under the first name.
_COMPILED_METHODS = ("_step", "_decode_core"), ("_compiled_forward", "_forward")


@dataclass(frozen=True, eq=False)
class Site:
    """A layer, and its place in the module or the list that holds it."""

    name: str
    layer: Any
    parent: Any
    key: str | int
    is_in_decoder: bool

    @cached_property
    def compiled_method(self) -> tuple[str, str] | None:
        """The names of a compiled method of its parent's, and of the plain one.

        The compiled graph has the layers that it was traced with, whatever is in their place later.
        """
        for names in _COMPILED_METHODS:
            if all(hasattr(self.parent, name) for name in names):
                return names
        return None


@dataclass(frozen=True)
class Target:
    """One use of a layer."""

    site: Site
    kind: Kind

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after the number of experts if any. A token is a one-hot input."""
        layer = self.site.layer
        *rows, width = layer.weight.shape
        if "scales" in layer:
            width = width * 32 // layer.bits
        if self.kind == "lookup":
            return width, rows[0]
        return *rows, width

    @property
    def dtype(self) -> mx.Dtype | None:
        """The type that the layer computes in, if its arrays show it."""
        layer = self.site.layer
        dtype: mx.Dtype = layer.get("scales", layer.weight).dtype
        return dtype if mx.issubdtype(dtype, mx.floating) else None


class Targets:
    """All targets of one loaded model."""

    def __init__(self, root: Any, language_model: Any) -> None:
        self.root = root
        self._by_name: dict[str, Target] = {}
        self._by_plain_name: dict[str, list[Target]] = defaultdict(list)
        self._language_model = language_model
        self._collect(root, "", root is language_model)

    @classmethod
    def of(cls, model: Model) -> "Targets":
        return cls(getattr(model, "module", model.language_model), model.language_model)

    def find(self, name: str) -> Target | None:
        """The layer of this name, or the only one whose name differs just in its wrappers."""
        if name in self._by_name:
            return self._by_name[name]
        found = self._by_plain_name.get(_plain(name), [])
        if len(found) == 1:
            return found[0]
        if not found and _plain(name) == "lm_head":
            return self._tied_head()
        return None

    def find_expert(self, name: str) -> tuple[Target, int] | None:
        """The stacked layer that holds one of transformers' experts, and that expert's number."""
        match = _EXPERT.fullmatch(name)
        if not match:
            return None
        projection = _MIXTRAL_PROJECTIONS.get(match["projection"], match["projection"])
        for holder in ("switch_mlp", "experts"):
            target = self.find(f"{match['block']}.{holder}.{projection}")
            if target and target.kind == "experts" and int(match["number"]) < target.shape[0]:
                return target, int(match["number"])
        return None

    def _tied_head(self) -> Target | None:
        for name, target in self._by_name.items():
            if target.site.is_in_decoder and _TOKEN_EMBEDDINGS.search(name):
                return Target(target.site, "head")
        return None

    def _collect(self, parent: Any, prefix: str, is_in_decoder: bool) -> None:
        children = parent.items() if isinstance(parent, dict) else enumerate(parent)
        for key, child in children:
            name = f"{prefix}{key}"
            kind = _kind_of(child)
            if kind:
                target = Target(Site(name, child, parent, key, is_in_decoder), kind)
                self._by_name[name] = target
                self._by_plain_name[_plain(name)].append(target)
            elif isinstance(child, dict | list):
                self._collect(child, f"{name}.", is_in_decoder or child is self._language_model)


def _kind_of(module: Any) -> Kind | None:
    """By class name, since mlx-lm and mlx-vlm each have their own classes for experts."""
    if not isinstance(module, Module) or "weight" not in module:
        return None
    names = (kind.__name__ for kind in type(module).__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def _plain(name: str) -> str:
    # Transformers 5 has no such wrapper in a tower. In other families, it is the tower's own name.
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
