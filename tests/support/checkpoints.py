"""Builds tiny text checkpoints with random weights. A byte's token id is its value."""

import importlib
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|done|>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TOKEN = {name: 256 + index for index, name in enumerate(SPECIALS + INFILL)}
VOCABULARY = 256 + len(TOKEN)
WINDOW = 16
# So long that a reply with `ignore_eos` and no limit outlasts any test.
CONTEXT = 500_000

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content == 'raise' %}{{ raise_exception('no raising allowed') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
}
# Metal's fused attention kernels need a head size of 64 or more. At 16, a Mac never runs them.
FUSED = COMMON | {"head_dim": 64}
RECURRENT = {
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    # The smallest that the Metal kernel takes.
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "llama": COMMON | {"model_type": "llama"},
    "qwen3": FUSED | {"model_type": "qwen3"},
    "qwen3.5": {"model_type": "qwen3_5", "text_config": FUSED | RECURRENT},
    "gemma3": FUSED
    | {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 64,
    },
    "gpt-oss": COMMON
    | {
        "model_type": "gpt_oss",
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "llama-4bit": COMMON | {"model_type": "llama", "quantization": {"bits": 4, "group_size": 32}},
}
# Its last two layers attend to the keys and values of the first two.
BORROWING = COMMON | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
}
# Families that cannot share a padded batch. Llama 4 has a cache class of its own, and AFM 7 takes
# its positions from the shape of its cached keys.
UNBATCHED = {
    "llama4": {
        "model_type": "llama4",
        "text_config": COMMON
        | {
            "model_type": "llama4_text",
            "num_hidden_layers": 4,
            "attention_bias": False,
            "attention_chunk_size": 512,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "use_qk_norm": True,
        },
    },
    "afm7": {
        "model_type": "afm7",
        "vocab_size": VOCABULARY,
        "hidden_dim": 64,
        "num_layers": 3,
        "num_kv_reuse_layers": 1,
        "num_heads": 4,
        "num_kv_heads": 2,
    },
}

RECITAL = "ď日本🙂 ab STOP cd ST"


def build_all(folder):
    """Write a checkpoint of every text family, and the reciter."""
    for name, config in (FAMILIES | UNBATCHED).items():
        save(folder / name, config, random_weights(config))
    build_reciter(folder / "reciter", [*RECITAL.encode(), TOKEN["<|done|>"]])


def build_reciter(folder, script, context=64):
    """Write a model that answers a one-token prompt with the script, and then `.` for ever.

    Its position embeddings pick the next token, and its one layer adds nothing.
    """
    width = 264
    config = {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_ctx": context,
        "n_positions": context,
        "n_embd": width,
        "n_head": 4,
        "n_layer": 1,
        "layer_norm_epsilon": 1e-5,
    }
    model = architecture(config)
    model.model.h[0].update(tree_map(mx.zeros_like, model.model.h[0].parameters()))
    model.model.wte.weight = mx.eye(VOCABULARY, width)
    spoken = [*script, *b"." * (context - len(script))]
    model.model.wpe.weight = 10 * mx.eye(width)[mx.array(spoken)]
    # GPT-2's checkpoints name no `model.`, and store their matrices transposed.
    weights = {
        name: array.T if name.startswith("h.") else array
        for name, array in tree_flatten(model.model.parameters())
    }
    save(folder, config, weights, specials=SPECIALS)
    write_json(folder / "generation_config.json", do_sample=False, eos_token_id=[TOKEN["<|done|>"]])


def save(folder, config, weights, specials=SPECIALS + INFILL, named=None, pieces=()):
    """Write a checkpoint with a byte-level tokenizer and the chat template.

    `pieces` are extra tokens, numbered before the special ones, that encoding never produces.
    """
    folder.mkdir(parents=True)
    write_json(folder / "config.json", **config)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    for piece in pieces:
        vocabulary["".join(bytes_to_unicode()[byte] for byte in piece)] = len(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
        extra_special_tokens=named or {},
    ).save_pretrained(folder)


def copy(source, target, **config):
    """Copy a checkpoint, with these changes to its config.json."""
    shutil.copytree(source, target)
    write_json(target / "config.json", **config)
    return target


def write_json(path, **changes):
    """Set these keys in a JSON file, which is created if it is missing."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def architecture(config):
    """mlx-lm's model for a config, with freshly initialised weights."""
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    return module.Model(module.ModelArgs.from_dict(config))


def doubled(weight):
    """A matrix at twice its scale. A vector, such as a norm's, is left alone."""
    return weight * 2 if weight.ndim > 1 else weight


def random_weights(config):
    mx.random.seed(0)
    model = architecture(config)
    # At the usual scale attention is nearly uniform, and a wrong position would hardly show.
    model.update(tree_map(doubled, model.parameters()))
    if quantization := config.get("quantization"):
        nn.quantize(model, **quantization)
    return dict(tree_flatten(model.parameters()))
