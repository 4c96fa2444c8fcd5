"""Reads a checkpoint's pooling, normalization and prompts from sentence-transformers' files."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.hub.catalog.drafter_choice import hub_name
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.detect import EMBEDDERS, ENCODERS
from mlxserve.hub.checkpoint.files import broken, read_json
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError

log = logging.getLogger(__name__)

_GEMMA = "gemma3_text"
_MODULES = ("Transformer", "Pooling", "Normalize")
_CLASSIFIERS, _JUDGES = ("bert", "modernbert", "xlm-roberta"), ("qwen3", "qwen3_vl")
_POOLINGS = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
# The encoders that are trained to be read at their first token. Only their pooling file says so,
# and conversions to MLX often drop it.
_POOLED_AT_FIRST_TOKEN = re.compile(
    r"(?<![a-z])bge(?![a-z])|arctic-embed|mxbai-embed|granite-embedding|gte-modernbert"
)


@dataclass(frozen=True)
class Recipe:
    """How to prepare a model's inputs and post-process its outputs, as its authors do."""

    # None for a reranker, which has a head of its own.
    pooling: str | None = None
    normalize: bool = False
    sigmoid: bool = False
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None


class _ModuleEntry(msgspec.Struct):
    """One entry of modules.json."""

    type: str
    path: str = ""


class _SentenceTransformersConfig(msgspec.Struct):
    """The fields of config_sentence_transformers.json that we use."""

    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def read_recipe(checkpoint: Checkpoint, task: TaskName, pooling: str) -> Recipe:
    """Read the recipe, and refuse a checkpoint whose results we could not reproduce.

    `pooling` is the --pooling setting, which overrides the checkpoint's unless it is auto.
    """
    folder, config = checkpoint.folder, checkpoint.config
    family = config["model_type"]
    if family not in EMBEDDERS:
        cause = f"`model_type` is {family!r}, and only {', '.join(EMBEDDERS)} can embed or rank"
        raise _unsupported(folder / "config.json", cause)
    both_ways = config.get("is_causal") is False or bool(config.get("use_bidirectional_attention"))
    if family not in ENCODERS and both_ways != (family == _GEMMA):
        cause = "of the decoders, EmbeddingGemma reads both ways, and the others must be causal"
        raise _unsupported(folder / "config.json", cause)
    st_config = (
        _read_optional(folder / "config_sentence_transformers.json", _SentenceTransformersConfig)
        or _SentenceTransformersConfig()
    )
    if task == "rerank":
        _check_head(folder, config)
        return Recipe(sigmoid=_has_sigmoid(config, st_config))
    modules = _read_modules(folder, has_dense=family == _GEMMA)
    if pooling == "auto":
        file = folder / modules.get("Pooling", "1_Pooling") / "config.json"
        pooling = _read_pooling(file) if file.exists() else _usual_pooling(folder, family, file)
    text = read_json(folder / "sentence_bert_config.json", required=False)
    return Recipe(
        pooling,
        normalize=not modules or "Normalize" in modules,
        lower_case=bool(text.get("do_lower_case")),
        prompts=st_config.prompts,
        default_prompt=st_config.default_prompt_name,
    )


def _read_modules(folder: Path, has_dense: bool) -> dict[str, str]:
    """The folder of each sentence-transformers module, by its class name."""
    listed = _read_optional(folder / "modules.json", list[_ModuleEntry]) or []
    modules = {entry.type.rpartition(".")[2]: entry.path for entry in listed}
    for name in modules:
        if name not in _MODULES and not (name == "Dense" and has_dense):
            raise _unsupported(folder / "modules.json", f"its {name} stage is not supported")
    for entry in listed:
        if entry.type.endswith("Dense"):
            file = folder / entry.path / "config.json"
            if "Identity" not in str(read_json(file, False).get("activation_function", "Identity")):
                raise _unsupported(file, "a Dense stage with an activation is not supported")
    return modules


def _usual_pooling(folder: Path, family: str, missing_file: Path) -> str:
    """The pooling of a checkpoint that has no file for it, going by its family and its name."""
    if family == _GEMMA:
        return "mean"
    if family not in ENCODERS:
        return "last"
    name = hub_name(folder).rpartition("/")[2].lower()
    if _POOLED_AT_FIRST_TOKEN.search(name):
        return "cls"
    log.warning("%s is missing: using the mean, unless --pooling names another", missing_file)
    return "mean"


def _read_pooling(file: Path) -> str:
    stated = read_json(file)
    flags = (key.removeprefix("pooling_mode_") for key, on in stated.items() if on is True)
    named = [name.removesuffix("_tokens").removesuffix("_token") for name in flags]
    modes = stated.get("pooling_mode") or [name for name in named if name != "include_prompt"]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS or stated.get("include_prompt") is False:
        raise _unsupported(
            file, f"this pooling ({mode}) is not supported: choose one with --pooling"
        )
    return _POOLINGS[mode]


def _check_head(folder: Path, config: dict[str, Any]) -> None:
    """Refuse a reranker that does not give one score for each pair."""
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if config["model_type"] not in (_CLASSIFIERS if classifies else _JUDGES):
        cause = "a reranker must be a BERT with a classifier, or a Qwen3 that says yes or no"
        raise _unsupported(folder / "config.json", cause)
    labels = config.get("num_labels") or len(config.get("id2label") or "1")
    if classifies and labels != 1:
        raise _unsupported(
            folder / "config.json", f"it has {labels} labels, and a reranker has one"
        )


def _has_sigmoid(config: dict[str, Any], st_config: _SentenceTransformersConfig) -> bool:
    """Whether a reranker's logit goes through a sigmoid.

    It does unless the checkpoint names Identity, in any of the three places that it can.
    """
    named = st_config.activation_fn, config.get("sentence_transformers")
    older = config.get("sbert_ce_default_activation_function")
    return config["model_type"] not in ENCODERS or "Identity" not in str((named, older))


def _read_optional(file: Path, schema: Any) -> Any:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=schema)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise broken(file, f"cannot be read ({error})") from None


def _unsupported(file: Path, cause: str) -> ServeError:
    return ServeError(f"{file}: {cause}", Fault.UNSUPPORTED, "model")
