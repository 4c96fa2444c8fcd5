"""How a checkpoint's makers use it, read from the files of sentence-transformers."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.core.capabilities import TaskName
from mlxserve.core.errors import Fault, ServeError
from mlxserve.hub.detect import ENCODERS
from mlxserve.hub.files import broken, read_json
from mlxserve.worker.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_FAMILIES = (*ENCODERS, "qwen3")
_STAGES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}


@dataclass(frozen=True)
class Recipe:
    # None for a reranker, which has a head of its own.
    pooling: str | None = None
    normalize: bool = False
    sigmoid: bool = False
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None


class _Stage(msgspec.Struct):
    type: str
    path: str = ""


class _Described(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def read_recipe(checkpoint: Checkpoint, task: TaskName, pooling: str) -> Recipe:
    folder, config = checkpoint.folder, checkpoint.config
    if (family := config["model_type"]) not in _FAMILIES:
        cause = f"`model_type` is {family!r}, and only {', '.join(_FAMILIES)} can embed or rank"
        raise _refusal(folder / "config.json", cause)
    if family not in ENCODERS and (
        config.get("is_causal") is False or config.get("use_bidirectional_attention")
    ):
        raise _refusal(folder / "config.json", "a decoder that reads both ways is not supported")
    described = _read(folder / "config_sentence_transformers.json", _Described) or _Described()
    if task == "rerank":
        _check_head(folder, config)
        return Recipe(sigmoid=_has_sigmoid(config, described))
    stages = _stages(folder)
    if pooling == "auto":
        file = folder / stages.get("Pooling", "1_Pooling") / "config.json"
        pooling = _pooling(file, "mean" if family in ENCODERS else "last")
    text = read_json(folder / "sentence_bert_config.json", required=False)
    return Recipe(
        pooling,
        normalize=not stages or "Normalize" in stages,
        lower_case=bool(text.get("do_lower_case")),
        prompts=described.prompts,
        default_prompt=described.default_prompt_name,
    )


def _stages(folder: Path) -> dict[str, str]:
    listed = _read(folder / "modules.json", list[_Stage]) or []
    stages = {stage.type.rpartition(".")[2]: stage.path for stage in listed}
    if others := [name for name in stages if name not in _STAGES]:
        raise _refusal(folder / "modules.json", f"its {others[0]} stage is not supported")
    return stages


def _pooling(file: Path, usual: str) -> str:
    if not file.exists():
        if usual == "mean":
            log.warning("%s is missing: using the mean, unless --pooling names another", file)
        return usual
    stated = read_json(file)
    flags = (key.removeprefix("pooling_mode_") for key, on in stated.items() if on is True)
    named = [each.removesuffix("_tokens").removesuffix("_token") for each in flags]
    modes = stated.get("pooling_mode") or [each for each in named if each != "include_prompt"]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS or stated.get("include_prompt") is False:
        raise _refusal(file, f"this pooling ({mode}) is not supported: choose one with --pooling")
    return _POOLINGS[mode]


def _check_head(folder: Path, config: dict[str, Any]) -> None:
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if classifies != (config["model_type"] in ENCODERS):
        cause = "a reranker must be an encoder with a classifier, or a Qwen3 that says yes or no"
        raise _refusal(folder / "config.json", cause)
    labels = config.get("num_labels") or len(config.get("id2label") or "1")
    if classifies and labels != 1:
        raise _refusal(folder / "config.json", f"it has {labels} labels, and a reranker has one")


def _has_sigmoid(config: dict[str, Any], described: _Described) -> bool:
    """Unless the checkpoint names another function, in any of the three places that it has had."""
    named = described.activation_fn, config.get("sentence_transformers")
    older = config.get("sbert_ce_default_activation_function")
    return config["model_type"] not in ENCODERS or "Identity" not in str((named, older))


def _read(file: Path, shape: Any) -> Any:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=shape)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise broken(file, f"cannot be read ({error})") from None


def _refusal(file: Path, cause: str) -> ServeError:
    return ServeError(f"{file}: {cause}", Fault.UNSUPPORTED, "model")
