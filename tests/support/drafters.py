"""Tiny drafters of every kind, in their publishers' layouts, and mlx-vlm's own loops."""

import contextlib
import functools
import json

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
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
TARGETS = {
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
    "assistant": ("gemma4", ASSISTANT),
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


def module_for(config):
    """mlx-vlm's drafter for a config, with seeded random weights."""
    mx.random.seed(1)
    family, _ = get_model_and_args(config)
    module = family.Model(family.ModelConfig.from_dict(json.loads(json.dumps(config))))
    # Norms of all ones would hide a norm that is left out or swapped.
    weights = [
        (name, array + mx.random.normal(array.shape) / 5)
        for name, array in tree_flatten(module.parameters())
        if array.ndim == 1 and array.dtype == mx.float32
    ]
    module.load_weights(weights, strict=False)
    if "d2t" in module:
        module.d2t = mx.arange(100) // 50 * 77
    if "masked_embedding" in module:
        module.masked_embedding.token_ordering = mx.random.permutation(264).astype(mx.int32)
    return module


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
    others = mx.load(str(target / file)) if (target / file).exists() else {}
    mx.eval(others)
    mx.save_safetensors(str(target / file), others | head)
    return DrafterFiles(MTP, target, embedded=True)


def target_states(model, tokens):
    """Each layer's output, the final hidden state, and the keys and values by kind of layer."""
    trunk, outputs, shared = getattr(model, "language_model", model).model, [], {}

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
        return outputs, trunk(tokens), shared
    finally:
        trunk.layers = layers


def library_logits(name, target, tokens, drafts):
    """The logits that mlx-vlm's own loop gives for these drafts, [drafts, its candidates]."""
    model, module = reference.plain_model(target), module_for(DRAFTERS[name][1])
    if name == "eagle3":
        drafts = [token - 77 * (token >= 127) for token in drafts]
    return library_loop(name, model, module, mx.array([tokens]), mx.array([drafts]))[0]


def library_loop(name, model, module, tokens, drafts):
    """Run mlx-vlm's own loop on rows of equal length, with the drafts forced. Gives its logits."""
    known, last = tokens[:, :-1], tokens[:, -1]
    layers, hidden, shared = tree_map(mx.stop_gradient, target_states(model, known))
    own_embeddings = module.get("embed_tokens")
    cache, seen = module.reset(getattr(model, "language_model", model)), []
    if name == "eagle3":
        # The library swaps in the target's, of which a real head's are a copy.
        module.embed_tokens = own_embeddings

    def follow_drafts(logits):
        seen.append(logits)
        return drafts[:, len(seen) - 1 : len(seen)]

    if name.startswith("assistant"):
        length = known.shape[1]
        module.set_shared_kv(shared, length, position=length - 1, kv_valid_len=length)
        hidden = hidden[:, -1:]
    elif name.startswith("dflash"):
        hidden = mx.concatenate([layers[i] for i in module.config.target_layer_ids], axis=-1)
    else:
        if name == "eagle3":
            hidden = mx.concatenate([layers[i] for i in module.config.capture_layer_ids], axis=-1)
        module.prefill_from_target_hidden(known, hidden, last, follow_drafts)
    module.draft_block(last, hidden, cache, drafts.shape[1] + 1, follow_drafts)
    return mx.concatenate(seen, axis=1)


@contextlib.contextmanager
def uncompiled():
    """For training. A compiled function keeps its gradient's shapes, which spoils later tests."""
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()
