"""The shapes of popular models, and full-size models of them whose weights are never evaluated."""

import copy
import functools
import os
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxserve.settings.declared import Settings
from tests.support.checkpoints import architecture

GROUP_SIZE = 64
# The gigabytes of a small, a middling and a large Mac.
MACS = (16, 36, 128)


class Shape(NamedTuple):
    """A published model: its Hub id, and the keys of its config.json that decide its sizes."""

    repository: str
    config: dict

    @property
    def weight_bytes(self):
        """The size of its language model in 4 bits. A vision or audio tower is not counted."""
        name = next(name for name, shape in SHAPES.items() if shape is self)
        return weight_bytes(name)


def layer_types(layers, interval, other):
    """Layers of which the last in each `interval` has full attention."""
    return ([other] * (interval - 1) + ["full_attention"]) * (layers // interval)


def qwen3_5(model_type, layers, **sizes):
    text = {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": layers,
        "layer_types": layer_types(layers, 4, "linear_attention"),
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": False,
    }
    return {"model_type": model_type, "text_config": text | sizes}


def gemma4(layers, **sizes):
    text = {
        "vocab_size": 262_144,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": layers,
        "layer_types": layer_types(layers, 6, "sliding_attention"),
        "sliding_window": 1024,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "tie_word_embeddings": True,
    }
    return {"model_type": "gemma4", "text_config": text | sizes}


def gpt_oss(layers, experts):
    return {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "max_position_embeddings": 131_072,
        "num_hidden_layers": layers,
        "layer_types": layer_types(layers, 2, "sliding_attention"),
        "sliding_window": 128,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
    }


SHAPES: dict[str, Shape] = {
    "qwen3.6-27b": Shape(
        "nvidia/Qwen3.6-27B-NVFP4",
        qwen3_5(
            "qwen3_5",
            layers=64,
            hidden_size=5120,
            intermediate_size=17_408,
            num_attention_heads=24,
            num_key_value_heads=4,
            linear_num_value_heads=48,
        ),
    ),
    "qwen3.6-35b-a3b": Shape(
        "nvidia/Qwen3.6-35B-A3B-NVFP4",
        qwen3_5(
            "qwen3_5_moe",
            layers=40,
            hidden_size=2048,
            num_attention_heads=16,
            num_key_value_heads=2,
            linear_num_value_heads=32,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
    ),
    "qwen3.5-9b": Shape(
        "Qwen/Qwen3.5-9B",
        qwen3_5(
            "qwen3_5",
            layers=32,
            hidden_size=4096,
            intermediate_size=12_288,
            num_attention_heads=16,
            num_key_value_heads=4,
            linear_num_value_heads=32,
        ),
    ),
    "gemma-4-31b": Shape(
        "nvidia/Gemma-4-31B-IT-NVFP4",
        gemma4(
            layers=60,
            hidden_size=5376,
            intermediate_size=21_504,
            num_attention_heads=32,
            num_key_value_heads=16,
            num_global_key_value_heads=4,
        ),
    ),
    "gemma-4-26b-a4b": Shape(
        "google/gemma-4-26B-A4B",
        gemma4(
            layers=30,
            hidden_size=2816,
            intermediate_size=2112,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
    ),
    # Its own `model_type` is gemma4_unified, which mlx-lm loads as gemma4.
    "gemma-4-12b": Shape(
        "google/gemma-4-12B-it",
        gemma4(
            layers=48,
            hidden_size=3840,
            intermediate_size=15_360,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_global_key_value_heads=1,
        ),
    ),
    "gemma-4-e4b": Shape(
        "google/gemma-4-E4B-it",
        gemma4(
            layers=42,
            max_position_embeddings=131_072,
            hidden_size=2560,
            intermediate_size=10_240,
            num_attention_heads=8,
            num_key_value_heads=2,
            attention_k_eq_v=False,
            sliding_window=512,
            num_kv_shared_layers=18,
            hidden_size_per_layer_input=256,
            vocab_size_per_layer_input=262_144,
        ),
    ),
    "gpt-oss-20b": Shape("openai/gpt-oss-20b", gpt_oss(layers=24, experts=32)),
    "gpt-oss-120b": Shape("openai/gpt-oss-120b", gpt_oss(layers=36, experts=128)),
    "llama-3.1-8b": Shape(
        "meta-llama/Meta-Llama-3.1-8B",
        {
            "model_type": "llama",
            "vocab_size": 128_256,
            "max_position_embeddings": 131_072,
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14_336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
        },
    ),
    "glm-4.7-flash": Shape(
        "zai-org/GLM-4.7-Flash",
        {
            "model_type": "glm4_moe_lite",
            "vocab_size": 154_880,
            "max_position_embeddings": 202_752,
            "num_hidden_layers": 47,
            "hidden_size": 2048,
            "intermediate_size": 10_240,
            "num_attention_heads": 20,
            "num_key_value_heads": 20,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
            "first_k_dense_replace": 1,
            "n_routed_experts": 64,
            "n_shared_experts": 1,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1536,
            "tie_word_embeddings": False,
        },
    ),
    "nemotron-3-nano": Shape(
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        {
            "model_type": "nemotron_h",
            "vocab_size": 131_072,
            "max_position_embeddings": 262_144,
            "num_hidden_layers": 52,
            # M is Mamba 2, E is experts, and * is attention.
            "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
            "hidden_size": 2688,
            "intermediate_size": 1856,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            # mlx-lm has no defaults for the rest.
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "layer_norm_epsilon": 1e-5,
            "attention_bias": False,
            "mamba_proj_bias": False,
            "mlp_bias": False,
            "use_bias": False,
            "use_conv_bias": True,
        },
    ),
}


@functools.cache
def lazy_model(name):
    """mlx-lm's model in bfloat16 and 4 bits. It is shared, and too large to evaluate."""
    # Some families write their defaults into the config.
    model = architecture(copy.deepcopy(SHAPES[name].config))
    model.set_dtype(mx.bfloat16)
    family_choice = getattr(model, "quant_predicate", None)

    def quantization(path, module):
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % GROUP_SIZE:
            return False
        if SHAPES[name].config["model_type"] == "gpt_oss" and ".experts." in path:
            # They are published in this format, and conversions keep it.
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return family_choice(path, module) if family_choice else True

    nn.quantize(model, GROUP_SIZE, bits=4, class_predicate=quantization)
    model.eval()
    return model


def weight_bytes(name):
    """The size of the lazy model's weights."""
    return sum(array.nbytes for _, array in tree_flatten(lazy_model(name).parameters()))


def default_limit(gigabytes):
    """The memory limit of a Mac with this much RAM, before Metal has been asked."""
    values = {"SC_PHYS_PAGES": gigabytes * 2**30 // 2**14, "SC_PAGE_SIZE": 2**14}
    with mock.patch.object(os, "sysconf", values.get):
        return Settings().memory_bytes
