"""Which architectures the installed model libraries have, read from their files.

Importing one would bring MLX into the front, and take seconds.
"""

import ast
import functools
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

_LANGUAGE_MODEL = re.compile(rb"LanguageModel|get_input_embeddings")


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
    files = (file for root in _folders("mlx_vlm") for file in root.glob(f"models/{module}/*.py"))
    return module if any(_LANGUAGE_MODEL.search(file.read_bytes()) for file in files) else None


def _folders(library: str) -> list[Path]:
    spec = find_spec(library)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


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
