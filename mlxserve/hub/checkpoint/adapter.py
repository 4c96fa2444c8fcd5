"""The one description of a fine-tune's adapter, which the front and the workers share.

It reads the config and the tensors' names and shapes, as mlx-lm, mlx-vlm or PEFT wrote them.
Whatever it does not understand is a fault, since leaving it out would change the answers.
"""

import contextlib
import functools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import broken, read_header, read_json, shown
from mlxserve.hub.checkpoint.inspect import check_weights
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import AdapterRef

CONFIG_FILE = "adapter_config.json"
# mlx-vlm also reads its weights under the second name.
_MLX_FILES = (contents.ADAPTER_FILE, "weights.safetensors")

# What a tensor is to its layer, by the end of its name. A and B are older mlx-vlm's.
_MLX_ROLES = {"lora_a": "a", "lora_b": "b", "m": "magnitude", "A": "a", "B": "b"}
_PEFT_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_PEFT_PREFIX = "base_model.model."
# A state dict that was saved by hand keeps the name that PEFT gave the adapter.
_PEFT_ADAPTER_NAME = re.compile(r"(?<=\.)(lora_\w+)\.default\b")
# What PEFT puts between the name of a layer and that of its own weight.
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.\w+$)")

# Variants of LoRA whose arithmetic is another. Each is off if it is false or absent.
_PEFT_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# These ways to initialize an adapter also change the weights that it is added to.
_PEFT_BASE_CHANGES = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Update:
    """The names of one layer's tensors. Its output gains `scale * (B @ A @ x + bias)`."""

    scale: float
    a: str
    b: str
    # DoRA's: the length that each row of the updated weight is scaled to.
    magnitude: str | None = None
    bias: str | None = None


@dataclass(eq=False)
class Adapter:
    """What an adapter's files say. A broken one has the facts that were read before its fault."""

    folder: Path
    # The `contents.stamp` of its files when they were inspected.
    stamp: int = 0
    # mlx-lm and mlx-vlm write the same format.
    format: Literal["mlx", "peft"] = "mlx"
    file_name: str = contents.ADAPTER_FILE
    config: dict[str, Any] = field(default_factory=dict)
    weight_bytes: int = 0
    # By the name of the layer in the library that trained it.
    updates: dict[str, Update] = field(default_factory=dict)
    # Tensors that take the place of the model's own, by the name of the parameter.
    replacements: dict[str, str] = field(default_factory=dict)
    # The message for what is missing, damaged or not supported.
    fault: str | None = None

    @property
    def file(self) -> Path:
        return self.folder / self.file_name

    @property
    def shares_weights(self) -> bool:
        """Whether it only adds to the model, and so can run beside other rows in its worker.

        Otherwise it is in effect another checkpoint, as a whole fine-tune is.
        """
        return not self.replacements

    @property
    def ref(self) -> AdapterRef:
        """What a request names it by."""
        return AdapterRef(str(self.folder), self.stamp)

    def why_unusable(self, base: Checkpoint) -> str | None:
        """What stops it from running on this model. Its layers' shapes are left to the worker."""
        if self.fault:
            return self.fault
        if base.task != "chat":
            return f"{shown(self.file)}: only a model that generates text takes an adapter"
        if base.config.get("model_type") == "mllama":
            # It is served without its cross-attention layers, so the others have new numbers.
            return f"{shown(self.file)}: an mllama model takes no adapter: merge it into the model"
        is_quantized = "quantization" in base.config or "quantization_config" in base.config
        if self.config.get("base_quantization") and not is_quantized:
            return (
                f"{shown(self.folder / CONFIG_FILE)}: its `base_quantization` says that it was "
                "trained on quantized weights: serve it with the model that was quantized so"
            )
        return None

    def require_usable(self, base: Checkpoint) -> None:
        cause = self.why_unusable(base)
        if cause:
            raise ServeError(cause, Fault.BROKEN_CHECKPOINT)


def inspect_adapter(folder: Path) -> Adapter:
    """Describe an adapter without reading its weights. A broken one is described too."""
    stamp = 0
    with contextlib.suppress(OSError):
        stamp = contents.stamp(folder)
    return _inspected(folder, stamp)


@functools.lru_cache(maxsize=256)
def _inspected(folder: Path, stamp: int) -> Adapter:
    adapter = Adapter(folder, stamp)
    try:
        adapter.config = read_json(folder / CONFIG_FILE)
        if "peft_type" in adapter.config:
            _read_peft(adapter)
        else:
            _read_mlx(adapter)
    except ServeError as error:
        adapter.fault = error.message
    except OSError as error:
        adapter.fault = broken(adapter.file, f"cannot be read ({error.strerror})").message
    return adapter


def _read_mlx(adapter: Adapter) -> None:
    config, config_file = adapter.config, adapter.folder / CONFIG_FILE
    present = [name for name in _MLX_FILES if (adapter.folder / name).exists()]
    adapter.file_name = (present or _MLX_FILES)[0]
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora", "full"):
        raise broken(config_file, f"its `fine_tune_type` is {kind!r}, not lora, dora or full")
    names = _tensor_names(adapter)
    if kind == "full":
        adapter.replacements = {name: name for name in names}
        return
    if isinstance(config.get("lora_parameters"), dict):
        scale = _number(config["lora_parameters"].get("scale"), "scale", config_file)
    elif "rank" in config:
        # Older mlx-vlm's config.
        alpha = _number(config.get("alpha", 0.1), "alpha", config_file)
        scale = alpha / _rank(config["rank"], "rank", config_file)
    else:
        raise broken(config_file, "has no `lora_parameters`")
    layers, others = _by_layer({name: name for name in names}, _MLX_ROLES, adapter.file)
    adapter.updates = {layer: Update(scale, **tensors) for layer, tensors in layers.items()}
    adapter.replacements = others


def _read_peft(adapter: Adapter) -> None:
    config, config_file = adapter.config, adapter.folder / CONFIG_FILE
    adapter.format, adapter.file_name = "peft", contents.PEFT_ADAPTER_FILE
    _require_plain_lora(config, config_file)
    pickled = adapter.folder / "adapter_model.bin"
    if pickled.exists() and not adapter.file.exists():
        cause = "is a pickle, which can run code: save it again with `safe_serialization=True`"
        raise broken(pickled, cause)
    names = {
        _PEFT_ADAPTER_NAME.sub(r"\1", name).removeprefix(_PEFT_PREFIX): name
        for name in _tensor_names(adapter)
    }
    layers, others = _by_layer(names, _PEFT_ROLES, adapter.file)
    for layer, tensors in layers.items():
        if config.get("use_dora") and "magnitude" not in tensors:
            raise broken(adapter.file, f"has no magnitude for {layer}, and `use_dora` is set")
        adapter.updates[layer] = Update(_peft_scale(config, layer, config_file), **tensors)
    adapter.replacements = {_WRAPPERS.sub("", name): tensor for name, tensor in others.items()}


def _require_plain_lora(config: dict[str, Any], file: Path) -> None:
    if config["peft_type"] != "LORA":
        raise broken(file, f"its `peft_type` is {config['peft_type']}, and only LORA is supported")
    for option in _PEFT_VARIANTS:
        if config.get(option):
            raise broken(file, f"sets `{option}`, which is not supported: merge it into the model")
    initialization = str(config.get("init_lora_weights"))
    if initialization.lower().startswith(_PEFT_BASE_CHANGES):
        raise broken(
            file,
            f"its `init_lora_weights` is {initialization}, which changes the model's own weights: "
            "convert it to plain LoRA, or merge it into the model",
        )


def _peft_scale(config: dict[str, Any], layer: str, file: Path) -> float:
    rank = _rank(_for_layer(config, "rank_pattern", layer, config.get("r", 8), file), "r", file)
    alpha = _for_layer(config, "alpha_pattern", layer, config.get("lora_alpha", 8), file)
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return _number(alpha, "lora_alpha", file) / divisor


def _for_layer(config: dict[str, Any], option: str, layer: str, default: Any, file: Path) -> Any:
    """The value of the first of an option's patterns that matches the end of a layer's name."""
    try:
        for pattern, value in (config.get(option) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
    except (re.error, AttributeError):
        raise broken(file, f"its `{option}` is not a table of regular expressions") from None
    return default


def _number(value: Any, name: str, file: Path) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise broken(file, f"has no number for `{name}`")
    return float(value)


def _rank(value: Any, name: str, file: Path) -> float:
    if _number(value, name, file) <= 0:
        raise broken(file, f"its `{name}` is not above 0")
    return float(value)


def _tensor_names(adapter: Adapter) -> list[str]:
    if not adapter.file.exists():
        raise broken(adapter.file, "is missing")
    check_weights(adapter.file)
    adapter.weight_bytes = adapter.file.stat().st_size
    names = list(read_header(adapter.file)[0])
    if not names:
        raise broken(adapter.file, "holds no tensors")
    return names


def _by_layer(
    names: dict[str, str], roles: dict[str, str], file: Path
) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
    """Each layer's tensors by their role, and those that have none.

    `names` maps the plain form of each tensor's name to the one in the file.
    """
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    others = {}
    for name, tensor in names.items():
        ending = next((ending for ending in roles if name.endswith(f".{ending}")), None)
        if ending:
            layers[name.removesuffix(f".{ending}")][roles[ending]] = tensor
        elif ".lora_" in name:
            raise broken(file, f"holds {tensor}, which is no part of LoRA or DoRA")
        else:
            others[name] = tensor
    for layer, tensors in layers.items():
        if "a" not in tensors or "b" not in tensors:
            raise broken(file, f"lacks one of the two matrices for {layer}")
    return layers, others
