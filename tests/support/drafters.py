"""Tiny drafters of every kind, in their publishers' layouts, and mlx-vlm's own loops."""

import contextlib
import functools
import json
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_vlm.models import glm4_moe_lite
from mlx_vlm.models.base import create_attention_mask
from mlx_vlm.models.cache import KVCache
from mlx_vlm.models.glm4_moe_lite.language import Glm4MoeLiteDecoderLayer
from mlx_vlm.models.glm_moe_dsa.language import GlmMoeDsaMTP
from mlx_vlm.speculative.drafters.gemma4_dspark.gemma4_dspark import Gemma4DSparkAttention
from mlx_vlm.speculative.drafters.mtp_base import AutoregressiveMTPDraftModel
from mlx_vlm.utils import get_model_and_args

from mlxserve.hub.checkpoint.drafters import MTP, DrafterFiles, drafter_kind
from tests.support import checkpoints, reference
from tests.support.checkpoints import COMMON, FUSED, RECURRENT, WINDOW

ROPE = {"type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.25}
QWEN = (
    FUSED
    | RECURRENT
    | {
        "model_type": "qwen3_5_text",
        "linear_conv_kernel_dim": 4,
        "rope_parameters": ROPE | {"mrope_section": [4, 2, 2]},
    }
)
EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
GEMMA = COMMON | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 64,
    "text_config": GEMMA | {"hidden_size": 32},
}
DFLASH = COMMON | {
    "model_type": "qwen3",
    "block_size": 6,
    "dflash_config": {"mask_token_id": 255, "target_layer_ids": [0, 1]},
}
# With nothing said, its authors' sliding layers are causal and the others are not.
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
DFLASH2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "no_rope_layers": [1],
    # As published. mlx-vlm counts this window from the block's start, and its authors from each
    # token, so it is longer than any test's sequence.
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 256,
    "is_causal": False,
    "dflash_config": DFLASH["dflash_config"]
    | {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 8,
        "selector_top_k": 16,
        "input_embedding_scale": 1.5,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 20.0,
    },
}
MARKOV = {"block_size": 5, "mask_token_id": 255, "markov_rank": 8, "enable_confidence_head": True}
DSPARK = COMMON | MARKOV | {"target_layer_ids": [0, 1], "num_target_layers": 2}
ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}
GLM = (
    COMMON
    | ROUTED
    | {
        "model_type": "glm4_moe_lite",
        "kv_lora_rank": 64,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 64,
        "v_head_dim": 16,
    }
)
NEMOTRON = (
    COMMON
    | ROUTED
    | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*",
        "mtp_hybrid_override_pattern": "*E",
        "moe_shared_expert_intermediate_size": 64,
        "mamba_num_heads": 2,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "use_conv_bias": True,
    }
    | dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False)
)
TARGETS = {
    "glm": GLM,
    "nemotron": NEMOTRON,
    "llama": COMMON | {"model_type": "llama"},
    "gemma4": GEMMA,
    # Its vocabulary can be split into clusters of one size.
    "gemma4-wide": GEMMA
    | {
        "vocab_size": 264,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": GEMMA["layer_types"] * 2,
    },
    "qwen3.5": {"model_type": "qwen3_5", "text_config": QWEN},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe", "text_config": QWEN | EXPERTS},
}
# Each drafter's target and config.
DRAFTERS = {
    "mtp": ("qwen3.5", {"model_type": "qwen3_5_mtp", "text_config": QWEN}),
    "mtp-moe": ("qwen3.5-moe", {"model_type": "qwen3_5_mtp", "text_config": QWEN | EXPERTS}),
    "mtp-glm": ("glm", {"model_type": "glm4_moe_lite_mtp", "text_config": GLM}),
    "mtp-nemotron": ("nemotron", {"model_type": "nemotron_h_mtp", "text_config": NEMOTRON}),
    "assistant": ("gemma4", ASSISTANT),
    "assistant-unified": ("gemma4", ASSISTANT | {"model_type": "gemma4_unified_assistant"}),
    "assistant-clusters": (
        "gemma4-wide",
        ASSISTANT
        | {
            "use_ordered_embeddings": True,
            "num_centroids": 8,
            "centroid_intermediate_top_k": 3,
            "text_config": ASSISTANT["text_config"] | {"vocab_size": 264},
        },
    ),
    "dflash": ("llama", DFLASH),
    "dflash-causal": (
        "llama",
        DFLASH | {"dflash_config": DFLASH["dflash_config"] | {"causal": True}},
    ),
    "dflash-gemma": (
        "gemma4",
        DFLASH | MIXED_LAYERS | {"model_type": "gemma4", "final_logit_softcapping": 20.0},
    ),
    "dflash2": ("llama", DFLASH2),
    "dspark": ("llama", DSPARK | {"model_type": "qwen3", "architectures": ["Qwen3DSparkModel"]}),
    "dspark-speculators": (
        "llama",
        MARKOV
        | {
            "speculators_model_type": "dspark",
            "transformer_layer_config": COMMON | MIXED_LAYERS,
            "aux_hidden_state_layer_ids": [1, 2],
            "draft_vocab_size": 100,
            "sample_from_anchor": False,
        },
    ),
    "dspark-gemma": (
        "gemma4",
        DSPARK
        | {
            "model_type": "gemma4_text",
            "architectures": ["Gemma4DSparkModel"],
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            },
        },
    ),
    "eagle3": (
        "llama",
        {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": COMMON | {"num_hidden_layers": 1},
            "draft_vocab_size": 100,
            "norm_before_residual": True,
            "eagle_aux_hidden_state_layer_ids": [1, 2, 1],
        },
    ),
}


class GlmReference(AutoregressiveMTPDraftModel):
    """mlx-vlm has no module for GLM-4.7-Flash's head. This is its loop and its GLM-5 head's wiring,
    around its GLM-4.7-Flash layer. The weights are named as its splitter saves them.
    """

    def __init__(self, config):
        super().__init__(config)
        text = glm4_moe_lite.ModelConfig.from_dict(config["text_config"])
        self.model = nn.Module()
        for name in ("enorm", "hnorm", "shared_head_norm"):
            self.model[name] = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.model.eh_proj = nn.Linear(2 * text.hidden_size, text.hidden_size, bias=False)
        self.model.mtp_block = Glm4MoeLiteDecoderLayer(text, text.num_hidden_layers)

    def make_cache(self):
        return [KVCache()]

    def _forward_hidden(self, embedded, hidden, tokens, cache):
        block = self.model.mtp_block

        def attention(*arguments):
            return block.self_attn(*arguments), None

        parts = SimpleNamespace(**{**self.model, **block, "self_attn": attention})
        mask = create_attention_mask(embedded, cache[0], return_array=True)
        state = GlmMoeDsaMTP.__call__(parts, hidden, embedded, mask, cache[0])
        return state, state


def module_for(config):
    """mlx-vlm's drafter for a config, with seeded random weights."""
    mx.random.seed(1)
    if config.get("model_type") == "glm4_moe_lite_mtp":
        module = GlmReference(config)
    else:
        family, _ = get_model_and_args(config)
        module = family.Model(family.ModelConfig.from_dict(as_its_authors_read_it(config)))
    # Norms of all ones would hide a norm that is left out or swapped. Some matrices start as zeros.
    weights = [
        (name, array + mx.random.normal(array.shape) / 5)
        for name, array in tree_flatten(module.parameters())
        if array.dtype == mx.float32 and (array.ndim == 1 or not array.any())
    ]
    module.load_weights(weights, strict=False)
    if "d2t" in module:
        module.d2t = mx.arange(100) // 50 * 77
    if "masked_embedding" in module:
        module.masked_embedding.token_ordering = mx.random.permutation(264).astype(mx.int32)
    if "Gemma4DSparkModel" in config.get("architectures", ()):
        for layer in module.layers:
            layer.self_attn.__class__ = WithNormedValues
    return module


def as_its_authors_read_it(config):
    """A copy of a config, which tells mlx-vlm what it would otherwise get wrong."""
    config = json.loads(json.dumps(config))
    if "layer_types" in config:
        config.setdefault("is_causal", None)
    if "aux_hidden_state_layer_ids" in config:
        config["aux_hidden_state_layer_ids"] = [n - 1 for n in config["aux_hidden_state_layer_ids"]]
    return config


class WithNormedValues(Gemma4DSparkAttention):
    """mlx-vlm's attention, with the norm that DSpark's authors train with and it leaves out."""

    # So that the library projects the context through `_project_kv` too.
    v_proj = None

    def _project_kv(self, inputs):
        keys, values = super()._project_kv(inputs)
        heads = mx.unflatten(values, -1, (self.n_kv_heads, -1))
        return keys, mx.fast.rms_norm(heads, None, self.k_norm.eps).flatten(-2)


def save(folder, config, module):
    folder.mkdir(parents=True)
    checkpoints.write_json(folder / "config.json", **config)
    weights = dict(tree_flatten(module.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return DrafterFiles(drafter_kind(folder), folder)


@functools.cache
def build(root, name):
    """Write a drafter and its target under `root`. Returns the target's folder, and the files."""
    family, config = DRAFTERS[name]
    if not (target := root / family).exists():
        checkpoints.save(target, TARGETS[family], checkpoints.random_weights(TARGETS[family]))
    return target, save(root / name, config, module_for(config))


def embed_head(target, module, file, prefix):
    """Put an MTP head into a checkpoint as Qwen does, whose norms' weights are stored less 1."""
    head = {
        prefix + name: array - 1 if "norm" in name else array
        for name, array in tree_flatten(module.parameters())
    }
    return add_tensors(target, file, head)


def add_tensors(target, file, tensors, metadata=None):
    """Add a head's tensors to one of a checkpoint's files, which may be new."""
    (target / file).parent.mkdir(exist_ok=True)
    others = mx.load(str(target / file)) if (target / file).exists() else {}
    mx.eval(others)
    mx.save_safetensors(str(target / file), others | tensors, metadata)
    return DrafterFiles(MTP, target, embedded=True)


def published_head(name):
    """The tensors of GLM's or Nemotron's head, as those publish it among the model's own."""
    weights, tensors = dict(tree_flatten(module_for(DRAFTERS[name][1]).parameters())), {}
    if name == "mtp-glm":
        attention = "model.mtp_block.self_attn"
        keys = weights.pop(f"{attention}.embed_q.weight").swapaxes(1, 2)
        values = weights.pop(f"{attention}.unembed_out.weight")
        weights[f"{attention}.kv_b_proj.weight"] = mx.concatenate([keys, values], 1).flatten(0, 1)
        for copied in ("embed_tokens", "shared_head.head"):
            weights[f"{copied}.weight"] = mx.zeros((GLM["vocab_size"], GLM["hidden_size"]))
    prefix = "model.layers.2." if name == "mtp-glm" else "mtp."
    renames = {"model.": "", "mtp_block.": "", "head_norm": "head.norm"}
    renames |= {"fc1": "up_proj", "fc2": "down_proj"}
    for key, array in weights.items():
        for ours, theirs in renames.items():
            key = key.replace(ours, theirs)
        if "switch_mlp" not in key:
            tensors[prefix + key] = array
            continue
        for expert in range(len(array)):
            tensors[prefix + key.replace("switch_mlp", f"experts.{expert}")] = array[expert]
    return tensors


def target_states(model, tokens):
    """Each layer's output, the final hidden state, and the keys and values by kind of layer."""
    language_model, outputs, shared = getattr(model, "language_model", model), [], {}
    trunk = language_model.get("backbone") or language_model.model

    class Tap:
        def __init__(self, layer):
            self.layer = layer

        def __getattr__(self, name):
            return getattr(self.layer, name)

        def __call__(self, *arguments, **options):
            output = self.layer(*arguments, **options)
            if isinstance(output, tuple):
                shared[self.layer_type] = output[1]
            outputs.append(output[0] if isinstance(output, tuple) else output)
            return output

    layers, trunk.layers = trunk.layers, list(map(Tap, trunk.layers))
    try:
        cache = model.make_cache() if "backbone" in language_model else None
        return outputs, trunk(tokens, cache), shared
    finally:
        trunk.layers = layers


def library_logits(name, target, tokens, drafts):
    """The logits that mlx-vlm's own loop gives for these drafts, [drafts, its candidates]."""
    model, module = reference.plain_model(target), module_for(DRAFTERS[name][1])
    if "d2t" in module:
        drafts = [token - 77 * (token >= 127) for token in drafts]
    return library_loop(name, model, module, mx.array([tokens]), mx.array([drafts]))[0]


def library_loop(name, model, module, tokens, drafts):
    """Run mlx-vlm's own loop on rows of equal length, with the drafts forced. Gives its logits."""
    known, last = tokens[:, :-1], tokens[:, -1]
    layers, hidden, shared = tree_map(mx.stop_gradient, target_states(model, known))
    own_embeddings = module.get("embed_tokens")
    # It would accept only mlx-vlm's own models.
    module.validate_target_compatibility = lambda _: None
    cache, seen = module.reset(as_target(name, model)), []
    if name == "eagle3":
        # The library swaps in the target's, of which a real head's are a copy.
        module.embed_tokens = own_embeddings

    def follow_drafts(logits):
        seen.append(logits.reshape(len(drafts), -1, logits.shape[-1]))
        return drafts[:, len(seen) - 1 : len(seen)]

    if name.startswith("assistant"):
        length = known.shape[1]
        module.set_shared_kv(shared, length, position=length - 1, kv_valid_len=length)
        hidden = hidden[:, -1:]
    elif name.startswith(("dflash", "dspark")):
        hidden = mx.concatenate([layers[i] for i in module.config.target_layer_ids], axis=-1)
        if name == "dflash2":
            module.candidate_selector = over_whole_vocabulary(module.candidate_selector)
    else:
        if name == "eagle3":
            hidden = mx.concatenate([layers[i] for i in module.config.capture_layer_ids], axis=-1)
        module.prefill_from_target_hidden(known, hidden, last, follow_drafts)
    module.draft_block(last, hidden, cache, drafts.shape[1] + 1, follow_drafts)
    return mx.concatenate(seen, axis=1)


def as_target(name, model):
    """The model as a drafter looks for its embeddings and its output head."""
    model = getattr(model, "language_model", model)
    if name == "mtp-nemotron" and "backbone" not in model:
        backbone = SimpleNamespace(embeddings=model.model.embed_tokens)
        return SimpleNamespace(backbone=backbone, lm_head=model.lm_head)
    return model


def over_whole_vocabulary(selector):
    """DFlash2's selector, made to show a sampler its scores by token id, as the others do."""

    def select(hidden, logits, known, sampler):
        candidates = mx.argpartition(logits, -selector.top_k)[..., -selector.top_k :]
        places = iter(mx.stop_gradient(candidates).swapaxes(0, 1))

        def sample_proposal(scores):
            ids = next(places)
            whole = mx.put_along_axis(mx.full(logits[:, 0].shape, -1e4), ids, scores, axis=1)
            return (ids == sampler(whole)).argmax(axis=1)

        own_sampler = SimpleNamespace(sample_proposal=sample_proposal)
        return selector.select(hidden, logits, known, own_sampler)

    return SimpleNamespace(select=select)


@contextlib.contextmanager
def uncompiled():
    """For training. A compiled function keeps its gradient's shapes, which spoils later tests."""
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()
