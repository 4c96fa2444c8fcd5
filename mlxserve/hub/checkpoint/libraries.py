"""Which architectures the installed model libraries have, read from their files.

Importing one would bring MLX into the front, and take seconds.
"""

import ast
import functools
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.model_config import text_config

_LANGUAGE_MODEL = re.compile(rb"LanguageModel|get_input_embeddings")
_RELATIVE_IMPORT = re.compile(r"^\s*from \.+(?: import )?(\w+)", re.MULTILINE)
# Nearly every family imports these, and none reads its weights through them.
_SHARED_MODULES = ("base", "cache", "switch_layers")


def has_model_type(library: str, model_type: str) -> bool:
    """Whether `mlx_lm` or `mlx_vlm` has a module for this `model_type`, under any name."""
    modules = _modules(library)
    return model_type in modules or _remapping(library).get(model_type) in modules


@functools.cache
def vlm_language_model(model_type: str) -> str | None:
    """mlx-vlm's module for this `model_type`, if its source has a language model.

    That library also has encoders, detectors and image generators.
    """
    module = _remapping("mlx_vlm").get(model_type, model_type)
    if module not in _modules("mlx_vlm"):
        return None
    for root in _folders("mlx_vlm"):
        for file in root.glob(f"models/{module}/*.py"):
            if _LANGUAGE_MODEL.search(file.read_bytes()):
                return module
    return None


def _folders(library: str) -> list[Path]:
    spec = find_spec(library)
    if spec is None or spec.submodule_search_locations is None:
        return []
    return [Path(folder) for folder in spec.submodule_search_locations]


@functools.cache
def _modules(library: str) -> set[str]:
    folders = [str(folder / "models") for folder in _folders(library)]
    return {module.name for module in pkgutil.iter_modules(folders)}


@functools.cache
def _remapping(library: str) -> dict[str, str]:
    """The library's MODEL_REMAPPING, which gives the module for a `model_type` of another name."""
    for folder in _folders(library):
        for statement in ast.parse((folder / "utils.py").read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name("MODEL_REMAPPING")], table):
                    return dict(ast.literal_eval(table))
    return {}


@functools.cache
def source_mentions(library: str, model_type: str, text: str) -> bool:
    """Whether a family's source, or that of a family that it builds on, holds this text."""
    pending, seen = [_remapping(library).get(model_type, model_type)], set()
    while pending:
        module = pending.pop()
        if module in seen or module in _SHARED_MODULES or module not in _modules(library):
            continue
        seen.add(module)
        for root in _folders(library):
            for file in (*root.glob(f"models/{module}.py"), *root.glob(f"models/{module}/*.py")):
                source = file.read_text("utf-8")
                if text in source:
                    return True
                pending += _RELATIVE_IMPORT.findall(source)
    return False


def mlx_lm_builds(config: dict[str, Any]) -> bool:
    """Whether mlx-lm can build this checkpoint's architecture."""
    family = config["model_type"]
    # mlx-lm takes any `llava` for Pixtral, which is published under that name.
    if family == "llava" and text_config(config).get("model_type") in ("llama", "qwen2"):
        return False
    return has_model_type("mlx_lm", family) or "model_file" in config
