"""An mlx-lm adapter: LoRA, DoRA or a whole fine-tune."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_lm.tuner.utils import load_adapters
from safetensors import SafetensorError, safe_open

from mlxserve.hub.checkpoint.contents import ADAPTER_FILE
from mlxserve.hub.checkpoint.files import broken, read_json
from mlxserve.protocol.errors import Fault, ServeError, describe


@dataclass(frozen=True)
class Lora:
    """An adapter on disk, checked but not yet loaded."""

    folder: Path
    weight_bytes: int

    def apply(self, module: Any) -> None:
        """Load the adapter into a model, in place."""
        try:
            load_adapters(module, str(self.folder))
        except Exception as error:
            cause = f"does not fit this model: was it trained on another? ({describe(error, 200)})"
            raise broken(self.folder / ADAPTER_FILE, cause) from error
        # New layers start in training mode, with their dropout on.
        module.eval()


def inspect_lora(folder: Path) -> Lora:
    """Check an adapter's files without reading its weights."""
    config = read_json(folder / "adapter_config.json")
    if "peft_type" in config:
        message = f"{folder} is a PEFT adapter, and only those of `mlx_lm.lora` can be served"
        raise ServeError(message, Fault.UNSUPPORTED, "model")
    if config.get("fine_tune_type") != "full":
        for key in ("num_layers", "lora_parameters"):
            if key not in config:
                raise broken(folder / "adapter_config.json", f"has no `{key}`")
    try:
        with safe_open(folder / ADAPTER_FILE, framework="numpy"):
            return Lora(folder, (folder / ADAPTER_FILE).stat().st_size)
    except (SafetensorError, OSError) as error:
        raise broken(folder / ADAPTER_FILE, f"is missing or damaged ({error})") from None
