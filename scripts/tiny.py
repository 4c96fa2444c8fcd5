"""Write the benchmarks' random checkpoints.

uv run scripts/tiny.py FOLDER

The chat models have two layers of width 32, and SmolLM2's vocabulary. A step takes about a
millisecond, so a server's own work shows, as it does on a fast GPU. The text-to-speech models are
those of the tests.
"""

import importlib.util
import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from transformers import AutoTokenizer

from mlxserve.cli.resolve import resolve_model
from mlxserve.settings.declared import Settings

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support import tts

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "max_position_embeddings": 131072,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
RECURRENT = {
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
WINDOW = {"sliding_window": 128, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16}
# For each: its architecture, extra config, chat template, and the template's special tokens.
CHECKPOINTS = {
    "tiny": ("llama", {}, None, []),
    "tiny-hybrid": ("qwen3_5", RECURRENT, "qwen3_5_think", ["<think>", "</think>"]),
    "tiny-window": (
        "gemma3_text",
        WINDOW,
        "gemma4_v5",
        ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"],
    ),
}


def build(folder: Path, name: str) -> Path:
    family, extra, template, specials = CHECKPOINTS[name]
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(Settings(model=SMOLLM)).path)
    tokenizer.add_tokens(specials, special_tokens=True)
    if template:
        templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
        tokenizer.chat_template = (templates / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder / name)
    config = SIZES | extra | {"model_type": family, "vocab_size": len(tokenizer), "eos_token_id": 2}
    (folder / name / "config.json").write_text(json.dumps(config))
    architecture = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / name / "model.safetensors"), weights, {"format": "mlx"})
    return folder / name


if __name__ == "__main__":
    for checkpoint in CHECKPOINTS:
        print(build(Path(sys.argv[1]), checkpoint))
    print(tts.build_pocket(Path(sys.argv[1], "tiny-pocket")))
    # A sentence of 3.2 s.
    print(tts.build_qwen3(Path(sys.argv[1], "tiny-qwen3-tts"), frames=40))
    print(tts.build_kokoro(Path(sys.argv[1], "tiny-kokoro")))
    print(tts.build_soprano(Path(sys.argv[1], "tiny-soprano")))
