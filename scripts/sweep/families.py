"""Lists the libraries' families, and fills in a tiny configuration for each."""

import dataclasses
import importlib
import pkgutil
import re
import tomllib
import typing
from pathlib import Path
from typing import NamedTuple

import mlx_lm.models
import mlx_vlm.models


def _with_nulls(value):
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if value == "null" else value


_SIZES, _EXTRAS = (
    _with_nulls(tomllib.loads(Path(__file__).with_name(name).read_text()))
    for name in ("sizes.toml", "families.toml")
)
_TEXT, _TOWER = (
    {name: value for value, names in _SIZES[part] for name in names.split()}
    for part in ("text", "tower")
)
# Fields that default to None, and that nearly every real checkpoint states.
_USUALLY_STATED = re.compile(
    r"head_dim|hidden_size|intermediate_size|num_\w+_heads|num_hidden_layers|rope_theta"
    r"|max_position_embeddings|mamba_\w+|\w+_token_id|fullatt_block_indexes"
)
_ANY_DECODER = re.compile(r"(?!layer_types|rope_parameters|sliding_window$|\w+_token_).*")
_TOWERS = re.compile(r"(audio|adapter|vit)_config")
_PARTS = re.compile(r"(text|audio|adapter|vit)_config")


class Family(NamedTuple):
    """An architecture, by the name of its module in the library that mlxserve loads it from."""

    name: str
    library: str

    @property
    def module(self):
        return importlib.import_module(f"{self.library.replace('-', '_')}.models.{self.name}")

    @property
    def key(self):
        return f"{self.library}/{self.name}"

    @property
    def has_tower(self):
        source = Path(mlx_vlm.models.__path__[0], self.name, "__init__.py")
        return self.library == "mlx-vlm" and "Vision" in source.read_text()

    @property
    def extras(self):
        """Its entry in families.toml: one for both libraries, and then one for its own."""
        own = merged(_EXTRAS.get(self.name, {}), _EXTRAS.get(self.key, {}))
        like = Family(own.pop("like"), self.library).extras if "like" in own else {}
        return merged(like, own)


def installed():
    """Every family that generates text. The sources are searched, to spare importing them all.

    mlx-vlm has copies of mlx-lm's text families too, which are never loaded.
    """
    folder = Path(mlx_lm.models.__path__[0])
    text = {
        file.stem
        for file in folder.glob("*.py")
        if re.search(r"^class Model\(|import .*\bModel\b", file.read_text(), re.MULTILINE)
    }
    families = [Family(name, "mlx-lm") for name in text]
    spelled = {name.lower().replace("-", "_") for name in text}
    for found in pkgutil.iter_modules(mlx_vlm.models.__path__):
        family = Family(found.name, "mlx-vlm")
        if found.ispkg and (found.name not in spelled or family.has_tower):
            families.append(family)
    return sorted(families, key=lambda family: (family.name.lower(), family.library))


def tiny_config(family):
    """The content of a tiny checkpoint's config.json."""
    module, extras = family.module, family.extras
    kind = module.ModelArgs if family.library == "mlx-lm" else module.ModelConfig
    config = _fill(kind, module, _TEXT, extras)
    text = config.get("text_config", config)
    text |= extras.get("text", {})
    if extras.get("flat"):
        config |= config.pop("text_config")
    return merged(config | {"model_type": family.name}, extras.get("config", {}))


def merged(table, changes):
    """A table with these changes, which are applied to the tables inside it too."""
    both = (key for key in changes if all(isinstance(t.get(key), dict) for t in (table, changes)))
    return table | changes | {key: merged(table[key], changes[key]) for key in both}


def _fill(kind, module, values, extras):
    """Values for a config class's fields, and for those of the configs inside it."""
    config = {}
    for field in dataclasses.fields(kind):
        name, default = field.name, field.default
        required = default is field.default_factory is dataclasses.MISSING
        inner = _inner_class(kind, field, module)
        if name == "vision_config":
            if inner or required:
                filled = _fill(inner, module, _TOWER, extras) if inner else {}
                config[name] = filled | extras.get("vision", {})
        elif inner and (required or _PARTS.fullmatch(name)):
            own = _TOWER if _TOWERS.fullmatch(name) else values
            config[name] = _fill(inner, module, own, extras)
        elif name == "text_config":
            # It is parsed elsewhere, by a class that takes the keys that it knows.
            config[name] = {key: values[key] for key in values if _ANY_DECODER.fullmatch(key)}
        elif name == "model_type" and required:
            config[name] = module.__name__.rpartition(".")[2]
        elif name in values:
            is_size = type(default) is int and default > 0 and type(values[name]) is int
            if required or is_size or _USUALLY_STATED.fullmatch(name):
                config[name] = values[name]
    return config


def _inner_class(kind, field, module):
    """The config class that a field is parsed into, if it has one."""
    try:
        hint = typing.get_type_hints(kind)[field.name]
    except NameError:
        hint = None
    stem = field.name.removesuffix("_config").title()
    named = [getattr(module, stem + end, None) for end in ("Config", "Args")]
    candidates = [*named * field.name.endswith("_config"), hint, *typing.get_args(hint)]
    return next(filter(dataclasses.is_dataclass, candidates), None)
