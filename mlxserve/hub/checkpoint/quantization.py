"""Whether the library that loads a checkpoint can read its quantization scheme.

Each reads MLX's own, and a different few of the others. Given one that it does not know, a library
fails late, or takes the quantized bytes for numbers.
"""

from pathlib import Path
from typing import Any, Literal

from mlxserve.hub.checkpoint.files import read_header, read_json
from mlxserve.hub.checkpoint.libraries import source_mentions
from mlxserve.hub.checkpoint.model_config import text_config
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.hub.names import USE_MLX

# "mlx" stands for the loaders of embedding models, which read no scheme but MLX's own.
Loader = Literal["mlx_lm", "mlx_vlm", "mlx_audio", "mlx"]

_MLX_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)
_AFFINE_GROUPS = (32, 64, 128)
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_MODELOPT = ("modelopt", "modelopt_mixed")
_MODELOPT_NVFP4 = ("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "MIXED_PRECISION")
# mlx-lm acts on these whatever the weights hold. It ignores any other.
_NEVER_IGNORED = ("awq", "gptq", "compressed-tensors", "modelopt")
_UNQUANTIZED_TYPES = {"F16", "BF16", "F32", "F64", "I64", "BOOL"}


def why_unreadable(folder: Path, config: dict[str, Any], loader: Loader) -> str | None:
    """Why this loader could not read the checkpoint's weights, or None if it may."""
    if config.get("model_file"):
        # It brings its own architecture, which may read anything.
        return None
    if config.get("quantization"):
        return _why_not_mlx(config["quantization"])
    scheme = _foreign_scheme(folder, config)
    if not scheme:
        if any(dtype.startswith("F8_") for dtype in _stored_types(folder)):
            return (
                f"its weights are FP8, and its config.json does not say how to read them: {USE_MLX}"
            )
        return None
    method = scheme.get("quant_method")
    if method is None and loader == "mlx_audio":
        return _why_not_mlx(scheme)
    if _reads(loader, scheme, config):
        return None
    # A dequantized copy often keeps its original's config.
    types = _stored_types(folder)
    is_ignored = loader != "mlx_lm" or method not in _NEVER_IGNORED
    if types and types <= _UNQUANTIZED_TYPES and is_ignored:
        return None
    return f"it is quantized with {_describe(scheme)}, which MLX cannot read for it: {USE_MLX}"


def _why_not_mlx(scheme: dict[str, Any]) -> str | None:
    mode = scheme.get("mode", "affine")
    bits, group_size = scheme.get("bits"), scheme.get("group_size")
    if mode not in _MLX_MODES:
        return f"it is quantized in the mode {mode!r}, which MLX does not have"
    if mode == "affine" and bits is not None and bits not in _AFFINE_BITS:
        return f"it is quantized to {bits} bits, which MLX does not support"
    if mode == "affine" and group_size is not None and group_size not in _AFFINE_GROUPS:
        return f"it is quantized in groups of {group_size}, which MLX does not support"
    return None


def _foreign_scheme(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The table that describes another program's quantization, or an empty one."""
    for table in (config, text_config(config)):
        scheme = table.get("quantization_config")
        if scheme and isinstance(scheme, dict):
            return _flattened(scheme)
    sidecar = read_json(folder / "hf_quant_config.json", required=False)
    return _flattened({"quant_method": "modelopt"} | sidecar) if sidecar else {}


def _flattened(scheme: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt may nest its settings."""
    nested = scheme.get("quantization")
    return scheme | nested if isinstance(nested, dict) else scheme


def _reads(loader: Loader, scheme: dict[str, Any], config: dict[str, Any]) -> bool:
    family = str(config.get("model_type"))
    match loader:
        case "mlx_lm":
            # Its Ministral scales FP8's bytes without decoding them, and would answer nonsense.
            is_ministral = text_config(config).get("model_type") == "ministral3"
            if is_ministral and scheme.get("quant_method") == "fp8":
                return False
            return _mlx_lm_reads(scheme, family)
        case "mlx_vlm":
            return _mlx_vlm_reads(scheme, family.lower())
        case "mlx_audio":
            return scheme.get("quant_method") in _MODELOPT
    return False


def _mlx_lm_reads(scheme: dict[str, Any], family: str) -> bool:
    def family_reads(tensor: str) -> bool:
        return source_mentions("mlx_lm", family, tensor)

    match scheme.get("quant_method"):
        case "bitnet" | "mxfp4" | "mxfp8":
            return True
        case "awq":
            # Its reader for GPTQ is this one too, which takes neither GPTQ's layout nor its g_idx.
            is_gemm = str(scheme.get("version", "gemm")).lower().endswith("gemm")
            return is_gemm and scheme.get("bits", 4) == 4
        case "fp8":
            return scheme.get("weight_block_size") == [32, 32] or family_reads("scale_inv")
        case "compressed-tensors":
            return scheme.get("format") in _PACKED_FORMATS and family_reads("weight_packed")
        case "modelopt":
            return scheme.get("quant_algo") == "NVFP4" and family_reads("weight_scale_2")
    return False


def _mlx_vlm_reads(scheme: dict[str, Any], family: str) -> bool:
    def family_reads(tensor: str) -> bool:
        return source_mentions("mlx_vlm", family, tensor)

    match scheme.get("quant_method"):
        case "mxfp4" | "mxfp8":
            return True
        case "bitnet":
            return family == "bitnet"
        case "fp8":
            is_blocked = scheme.get("weight_block_size") == [128, 128]
            is_usual = is_blocked and scheme.get("scale_fmt") not in ("ue8m0", "e8m0")
            return is_usual or family_reads("scale_inv") or family_reads("from_fp8")
        case "compressed-tensors":
            layout = scheme.get("format")
            if layout == "mxfp4-pack-quantized":
                return family_reads("weight_packed")
            is_known = layout in (*_PACKED_FORMATS, "float-quantized", "mixed-precision")
            return is_known and _is_symmetric(scheme)
        case "modelopt" | "modelopt_mixed":
            return scheme.get("quant_algo") in _MODELOPT_NVFP4 or family_reads("weight_scale")
    return False


def _is_symmetric(scheme: dict[str, Any]) -> bool:
    """Whether compressed-tensors' integers have no zero points, which mlx-vlm does not read."""
    groups = scheme.get("config_groups")
    if not isinstance(groups, dict):
        return True
    for group in groups.values():
        if not isinstance(group, dict):
            continue
        weights = group.get("weights")
        if isinstance(weights, dict) and weights.get("symmetric") is False:
            return False
    return True


def _stored_types(folder: Path) -> set[str]:
    """The number types in the weight files. Before a download there are none."""
    types = set()
    for file in find_weights(folder):
        if file.suffix == ".safetensors":
            types |= {str(tensor.get("dtype")) for tensor in read_header(file)[0].values()}
    return types


def _describe(scheme: dict[str, Any]) -> str:
    method = scheme.get("quant_method") or "a method that it does not name"
    detail = scheme.get("format") or scheme.get("quant_algo")
    return f"{method} ({detail})" if detail else str(method)
