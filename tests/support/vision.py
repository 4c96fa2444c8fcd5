"""Tiny vision checkpoints, and reference results from mlx-vlm's own loop."""

import functools

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import (
    get_model_and_args,
    load_model,
    load_processor,
    prepare_inputs,
    update_module_configs,
)

from tests.support import checkpoints
from tests.support.checkpoints import COMMON, FUSED, RECURRENT, SPECIALS, WINDOW, write_json

# They follow the chat's own special tokens, so their ids are from 260.
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"} | {
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "audio_token": "<sound>",
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def template(**markers):
    """A chat template for string content, or a list of text and of the media kinds given here."""
    items = "".join(
        f"{{% elif item.type == '{kind}' %}}{marker}" for kind, marker in markers.items()
    )
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for item in message.content %}{% if item.type == 'text' %}{{ item.text }}"
        + items
        + "{% endif %}{% endfor %}{% endif %}"
    )
    return checkpoints.TEMPLATE.replace("{{ message.content }}", content)


_TEXT = COMMON | {"vocab_size": 266}
_MROPE = {"type": "default", "mrope_section": [4, 2, 2]}
_QWEN = {
    "vision_start_token_id": 260,
    "vision_end_token_id": 261,
    "image_token_id": 262,
    "video_token_id": 263,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 64,
    "num_heads": 2,
    "patch_size": 8,
    "num_position_embeddings": 16,
    "window_size": 32,
    "fullatt_block_indexes": [1],
}
_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "patch_size": 8,
}
_GEMMA_TEXT = _TEXT | {"sliding_window": WINDOW, "sliding_window_pattern": 2}
FAMILIES = {
    "qwen3-vl": _QWEN
    | {
        "model_type": "qwen3_vl",
        "text_config": _TEXT
        | {
            "model_type": "qwen3_vl_text",
            "head_dim": FUSED["head_dim"],
            "rope_scaling": _MROPE | {"mrope_section": [16, 8, 8]},
        },
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "qwen2.5-vl": _QWEN
    | _TEXT
    | {
        "model_type": "qwen2_5_vl",
        "rope_scaling": _MROPE | {"type": "mrope"},
        "vision_config": _QWEN_TOWER,
    },
    "qwen3.5-vl": _QWEN
    | {
        "model_type": "qwen3_5",
        "text_config": _TEXT
        | RECURRENT
        | {
            "model_type": "qwen3_5_text",
            "linear_conv_kernel_dim": 4,
            "rope_parameters": _MROPE | {"rope_theta": 10_000, "partial_rotary_factor": 1},
        },
        "vision_config": _QWEN_TOWER,
    },
    "gemma3-vl": {
        "model_type": "gemma3",
        "image_token_index": 262,
        "pad_token_id": 256,
        "vocab_size": 266,
        "text_config": _GEMMA_TEXT
        | {"model_type": "gemma3_text", "mm_tokens_per_image": 9, "query_pre_attn_scalar": 16},
        "vision_config": _TOWER | {"model_type": "siglip_vision_model", "image_size": 48},
    },
    "gemma4-vl": {
        "model_type": "gemma4",
        "image_token_id": 262,
        "audio_token_id": 265,
        "audio_config": {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [8, 8],
            "output_proj_dims": 32,
            "use_clipped_linears": False,
        },
        "text_config": _GEMMA_TEXT
        | {
            "global_head_dim": 16,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 266,
            "tie_word_embeddings": True,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
    },
}
# It has no towers: patches and samples are projected straight into tokens.
GEMMA4_UNIFIED = FAMILIES["gemma4-vl"] | {
    "model_type": "gemma4_unified",
    "audio_config": {"output_proj_dims": 640},
    "vision_config": {
        "patch_size": 8,
        "model_patch_size": 24,
        "mm_embed_dim": 32,
        "output_proj_dims": 32,
    },
}
_PROCESSORS = {
    "qwen": {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 128 * 128 * 4}},
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
    "gemma4": {"patch_size": 8, "max_soft_tokens": 12},
}


def build_all(folder):
    """Write a checkpoint of every vision family."""
    for name, config in FAMILIES.items():
        target, qwen = folder / name, name.startswith("qwen")
        specials = QWEN_TOKENS if qwen else list(GEMMA_TOKENS.values())
        named = {} if qwen else GEMMA_TOKENS
        checkpoints.save(target, config, _random_weights(config), SPECIALS + specials, named)
        processor = _PROCESSORS["qwen" if qwen else config["model_type"]]
        write_json(target / "preprocessor_config.json", **processor)
        if name == "gemma3-vl":
            write_json(target / "processor_config.json", image_seq_length=9)
        if name == "gemma4-vl":
            with_audio = {"image_processor": processor, "feature_extractor": {"feature_size": 128}}
            write_json(target / "processor_config.json", **with_audio)
        markers = (
            {"image": "<boi>"} if name == "gemma3-vl" else {"image": "<soft>", "audio": "<sound>"}
        )
        markers = {"image": QWEN_IMAGE, "video": QWEN_VIDEO} if qwen else markers
        (target / "chat_template.jinja").write_text(template(**markers))


def build_gemma4_unified(folder):
    specials = SPECIALS + list(GEMMA_TOKENS.values())
    checkpoints.save(
        folder, GEMMA4_UNIFIED, _random_weights(GEMMA4_UNIFIED), specials, GEMMA_TOKENS
    )
    write_json(
        folder / "processor_config.json",
        image_processor={"patch_size": 8, "model_patch_size": 24, "max_soft_tokens": 70},
        feature_extractor={"feature_size": 640},
    )
    (folder / "chat_template.jinja").write_text(template(image="<soft>", audio="<sound>"))


def _random_weights(config):
    mx.random.seed(0)
    module, _ = get_model_and_args(config)
    config = {"text_config": {}, "audio_config": {}} | config
    parsed = module.ModelConfig.from_dict(config)
    model = module.Model(update_module_configs(parsed, module, config, ["text", "vision", "audio"]))

    def perturbed(weight):
        # Gemma's projection starts as ones, which would make every picture much the same.
        return weight * 2 + mx.random.normal(weight.shape) * 0.02 if weight.ndim > 1 else weight

    weights = dict(tree_flatten(tree_map(perturbed, model.parameters())))
    for name in [name for name in weights if "mm_input_projection" in name]:
        weights[name] = mx.random.normal(weights[name].shape) * 0.2
    return weights


@functools.cache
def _reference_model(folder):
    return load_model(folder), load_processor(folder, add_detokenizer=False)


def logprobs(folder, text, reply, images=(), clips=(), sounds=(), model=None):
    """The prompt's tokens, and a forced reply's log-probabilities. A clip is (frames, metadata)."""
    plain_model, processor = _reference_model(folder)
    model = model or plain_model
    videos = {
        "videos": [frames for frames, _ in clips],
        "video_metadata": [metadata for _, metadata in clips],
    }
    inputs = prepare_inputs(
        processor,
        list(images) or None,
        list(sounds) or None,
        prompts=text,
        **videos if clips else {},
    )
    tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
    forced = iter([*reply, 0])
    steps = generate_step(
        tokens,
        model,
        pixels,
        inputs.pop("attention_mask"),
        max_tokens=len(reply),
        # With chunked prefill, mlx-vlm attends causally within a Gemma 4 image beside audio.
        prefill_step_size=None,
        sampler=lambda _: mx.array([next(forced)]),
        **inputs,
    )
    return tokens[0].tolist(), np.array([row.tolist() for _, row in steps])
