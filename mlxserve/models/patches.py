"""Corrections to the few families that a model library runs differently from their authors.

Each changes one loaded module, before its weights are read. The library's own loop, which
`mlxserve verify` compares with, then runs the corrected module too.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxserve.models import seams


def patch(module: Any) -> None:
    """Apply the correction for this module's family, if it has one."""
    correct = _PATCHES.get(type(module).__module__)
    if correct:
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


def _mask_phi3small_by_position(module: Any) -> None:
    """mlx-lm's sparse attention is not causal within a block, and takes a chunk to end one."""

    def attend(
        layer: Any, queries: mx.array, keys: mx.array, values: mx.array, **given: Any
    ) -> Any:
        columns = mx.arange(keys.shape[2])
        rows = columns[-queries.shape[2] :, None]
        blocks = columns // layer.blocksparse_block_size
        is_local = (
            rows // layer.blocksparse_block_size - blocks < layer.blocksparse_num_local_blocks
        )
        heads = mx.arange(1, layer.n_heads + 1)[:, None, None]
        mask = (rows >= columns) & (
            is_local | ((blocks + heads) % layer.blocksparse_vert_stride == 0)
        )
        return seams.attention(queries, keys, values, scale=given["scale"], mask=mask[None])

    for layer in module.layers:
        layer.self_attn._block_sparse_attention = functools.partial(attend, layer.self_attn)


def _overlap_deepseek_v4_windows(module: Any) -> None:
    """Compress each window of keys with the one before it, even if an earlier pass held that one.

    mlx-vlm does so only within a pass, so a reply would depend on where its prompt was cut.
    """
    from mlx_vlm.models.cache import PoolingCache

    class OverlappingPoolingCache(PoolingCache):
        last_window: tuple[mx.array, ...] = ()
        repeated_windows = 0

        def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: int) -> Any:
            *windows, start = super().accumulate_windows(kv, gate, offset)
            self.repeated_windows = 0
            if windows[0].size and self.last_window:
                self.repeated_windows = 1
                pairs = zip(self.last_window, windows, strict=True)
                windows = [mx.concatenate(list(pair), axis=1) for pair in pairs]
                start -= self.ratio
            if windows[0].size:
                self.last_window = tuple(window[:, -self.ratio :] for window in windows)
            return *windows, start

        def update_and_fetch(self, px: mx.array) -> Any:
            return super().update_and_fetch(px[:, self.repeated_windows :])

    def make_cache() -> list[Any]:
        layers: list[Any] = library_make_cache()
        for layer, cache in zip(module.language_model.layers, layers, strict=True):
            if layer.attn.compress_ratio and layer.attn.compressor.overlap:
                window, *pools = cache.caches
                cache.caches = (window, *(OverlappingPoolingCache(pool.ratio) for pool in pools))
        return layers

    library_make_cache = module.language_model.make_cache
    module.language_model.make_cache = make_cache


def _correct_gemma3n(module: Any) -> None:
    _scale_gemma3n_prompts(module)
    for layer in module.language_model.model.layers:
        if layer.self_attn.is_kv_shared_layer:
            layer.self_attn.rope = functools.partial(_rope_before_write, layer.self_attn.rope)


def _rope_before_write(rope: Any, queries: mx.array, offset: int) -> Any:
    """A layer that shares keys reads the cache's length after this pass's tokens were added."""
    return rope(queries, offset=offset - queries.shape[2])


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


def _scale_mistral_queries_by_row(module: Any) -> None:
    """Scale each row's queries for its own position. mlx-vlm uses the first row's for them all."""
    trunk = module.language_model.model
    if module.language_model.model_type not in ("ministral3", "mistral4"):
        return
    rope = trunk.config.rope_parameters
    beta, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]

    def by_row(_: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        offset = options["cache"][0].offset if options["cache"] else 0
        if isinstance(offset, int):
            return call(*arguments, **options)
        positions = offset[:, None] + mx.arange(options["inputs"].shape[1])
        scale = 1 + beta * mx.log1p(positions // period)[:, None, :, None]
        scale = scale.astype(trunk.norm.weight.dtype)

        def attend(_: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            return call(arguments[0], scale, *arguments[2:], **options)

        with seams.hooked([layer.self_attn for layer in trunk.layers], attend):
            return call(*arguments, **options)

    seams.hook(trunk, by_row)


def _use_plain_rope_in_hunyuan(module: Any) -> None:
    """Its RoPE for pictures reads positions that an earlier prompt left. Text needs none."""
    for layer in module.language_model.layers:
        layer.self_attn.xdrope_section = None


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
    "mlx_lm.models.phi3small": _mask_phi3small_by_position,
    "mlx_lm.models.plamo3": _widen_plamo3_windows,
    "mlx_vlm.models.deepseek_v4.deepseek_v4": _overlap_deepseek_v4_windows,
    "mlx_vlm.models.gemma3n.gemma3n": _correct_gemma3n,
    "mlx_vlm.models.hunyuan_vl.hunyuan_vl": _use_plain_rope_in_hunyuan,
    "mlx_vlm.models.mistral3.mistral3": _scale_mistral_queries_by_row,
    "mlx_vlm.models.mllama.mllama": _skip_mllama_cross_attention,
    "mlx_vlm.models.qwen3_omni_moe.qwen3_omni_moe": _drop_qwen3_omni_speech,
}
