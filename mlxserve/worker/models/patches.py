"""Corrections to the few families that a model library runs differently from their authors.

Each changes one loaded module, before its weights are read. The library's own loop, which
`mlxserve verify` compares with, then runs the corrected module too.
"""

import functools
from collections.abc import Callable
from typing import Any

from mlxserve.worker.models import seams


def patch(module: Any) -> None:
    """Apply the correction for this module's family, if it has one."""
    if correct := _PATCHES.get(type(module).__module__):
        correct(module)


def _widen_plamo3_windows(module: Any) -> None:
    """Its mask covers the window and the token itself, and its cache held one token fewer."""
    make_cache = module.make_cache

    def widened() -> list[Any]:
        layers: list[Any] = make_cache()
        for layer in layers:
            if hasattr(layer, "max_size"):
                layer.max_size = module.config.window_size + 1
        return layers

    module.make_cache = widened


def _scale_gemma3n_prompts(module: Any) -> None:
    """Scale a prompt's text embeddings. mlx-vlm scales only those of the tokens that it decodes."""
    trunk, embed = module.language_model.model, module.get_input_embeddings

    def scaled(_: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        return call(*arguments, **options) * trunk.hidden_size**0.5

    @functools.wraps(embed)
    def embed_scaled(*arguments: Any, **options: Any) -> Any:
        with seams.hooked([trunk.embed_tokens], scaled):
            return embed(*arguments, **options)

    module.get_input_embeddings = embed_scaled


def _skip_mllama_cross_attention(module: Any) -> None:
    """Leave out the layers that read a picture. Given none, mlx-vlm's attend to their queries."""
    trunk = module.language_model.model
    crossing = trunk.config.cross_attention_layers
    trunk.layers = [layer for index, layer in enumerate(trunk.layers) if index not in crossing]
    trunk.config.cross_attention_layers = []


def _drop_qwen3_omni_speech(module: Any) -> None:
    """Leave unread the weights that turn a reply into speech."""
    module.talker = module.code2wav = None


_PATCHES = {
    "mlx_lm.models.plamo3": _widen_plamo3_windows,
    "mlx_vlm.models.gemma3n.gemma3n": _scale_gemma3n_prompts,
    "mlx_vlm.models.mllama.mllama": _skip_mllama_cross_attention,
    "mlx_vlm.models.qwen3_omni_moe.qwen3_omni_moe": _drop_qwen3_omni_speech,
}
