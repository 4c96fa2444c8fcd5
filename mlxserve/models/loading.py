"""What the adapters share: loading weights, and which families cannot be padded."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import broken
from mlxserve.models.arrays import all_finite, arrays_in
from mlxserve.models.checkpoint import loadable
from mlxserve.models.patches import patch
from mlxserve.protocol.errors import Fault, ServeError, describe, without_paths

# Changes a model in place before its weights are read: shards it, or replaces some of them.
Alter = Callable[[Any], None]

# These take one position for all rows, which a padded batch makes wrong without raising. Families
# that do raise on a batch are found when they load, and `scripts/sweep` finds these.
_WRONG_IN_A_BATCH = {
    "afm7",
    "hunyuan_vl",
    "inkling",
    "inkling2",
    "jina_vlm",
    "minimax_m3",
    "minimax_m3_vl",
    "mllama",
    "phi3small",
}


def build_lazily(checkpoint: Checkpoint, trusted: bool, load: Callable[..., Any]) -> Any:
    """Have a library build the model, without reading its weights."""
    with loadable(checkpoint.folder, trusted) as folder:
        try:
            return load(folder, lazy=True, trust_remote_code=trusted)
        except Exception as error:
            cause = without_paths(describe(error), {f"{folder}/": ""})
            raise broken(
                checkpoint.folder / "config.json",
                f"this model cannot be built from its weights ({cause})",
            ) from error


def load_weights(
    checkpoint: Checkpoint,
    float32: bool,
    trusted: bool,
    load: Callable[..., Any],
    dequantize: Callable[[Any], Any],
    alter: Alter | None = None,
) -> Any:
    """Build the model and read its weights, widened to float32 if asked."""
    module = build_lazily(checkpoint, trusted, load)
    patch(module)
    if float32:
        # Scales are widened first, so that dequantizing rounds nothing. The second cast is for
        # formats such as MXFP4, which always come out in half precision.
        module.set_dtype(mx.float32)
        dequantize(module).set_dtype(mx.float32)
    if alter:
        alter(module)
        # A shard is cut from its whole weight, and a machine may have no room for many of those.
        for array in arrays_in(module.parameters()):
            mx.eval(array)
    mx.eval(module.parameters())
    return module


def convert_to_float16(module: Any) -> None:
    """Replace a loaded model's bfloat16 weights, one at a time. Those in float32 stay."""
    for layer in module.modules():
        for name, array in list(layer.items()):
            if not isinstance(array, mx.array) or array.dtype != mx.bfloat16:
                continue
            layer[name] = array.astype(mx.float16)
            if not all_finite([layer[name]]) and all_finite([array]):
                message = "this model's weights are too large for --dtype float16"
                raise ServeError(message, Fault.UNSUPPORTED, "model")


def family_of(module: Any) -> str:
    """The name of the library's module for this architecture, such as `qwen3_vl`."""
    return type(module).__module__.partition(".models.")[2].partition(".")[0]


def trusts_padding(module: Any) -> bool:
    """Whether this family is not known to be silently wrong in a padded batch."""
    return family_of(module) not in _WRONG_IN_A_BATCH
