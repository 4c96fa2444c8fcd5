"""Tiny embedding models and rerankers, and mlx-vlm's reference output for one input."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from tokenizers import Tokenizer, processors

from tests.support import checkpoints

START, END = checkpoints.TOKEN["<|im_start|>"], checkpoints.TOKEN["<|im_end|>"]
_SHAPE = {
    key: checkpoints.COMMON[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")
}
_SHAPE |= {"num_attention_heads": 4, "intermediate_size": 64, "max_position_embeddings": 130}
CONFIGS = {
    "bert": _SHAPE | {"type_vocab_size": 2, "pad_token_id": 0},
    "xlm-roberta": _SHAPE | {"type_vocab_size": 1, "pad_token_id": 1},
    "modernbert": _SHAPE
    | {"local_attention": 16, "pad_token_id": 0, "global_rope_theta": 80, "local_rope_theta": 9},
    "qwen3": checkpoints.COMMON | {"max_position_embeddings": 4096},
}
_MODULES = {"xlm-roberta": "xlm_roberta", "qwen3": "qwen3_embedding"}


def build(
    folder, family, ranks=False, stages=("Pooling", "Normalize"), pooling="mean_tokens", act=nn.GELU
):
    """Write an embedding model, or with `ranks` a reranker, and return it with those weights."""
    config = CONFIGS[family] | {"model_type": family}
    if ranks:
        config |= {"architectures": ["ForSequenceClassification"], "num_labels": 1}
    library = importlib.import_module(f"mlx_vlm.models.{_MODULES.get(family, family)}")
    mx.random.seed(0)
    kind = library.SequenceClassificationModel if ranks else library.Model
    model = kind(library.ModelConfig.from_dict(config))
    if family == "modernbert":
        # mlx-vlm always uses approximate GELU here, where transformers defaults to the exact one.
        for owner in [module for module in model.modules() if "act" in module]:
            owner.act = act()
    model.update(tree_map(checkpoints.doubled, model.parameters()))
    # Qwen3-Embedding's weights have no prefix.
    weights = {
        name.removeprefix("model."): weight for name, weight in tree_flatten(model.parameters())
    }
    checkpoints.save(folder, config, weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>",
        "<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        [("<|im_start|>", START), ("<|im_end|>", END)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if stages and not ranks:
        listed = [{"type": f"models.{name}", "path": f"1_{name}"} for name in stages]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        flags = {f"pooling_mode_{pooling}": True, "include_prompt": True}
        checkpoints.write_json(folder / "1_Pooling" / "config.json", **flags)
    return model


def tokens(text):
    return [START, *text.encode(), END]


def hidden(model, ids):
    """The reference's last hidden state for each token."""
    return np.array(model(mx.array([ids])).last_hidden_state[0])


def unit(vector):
    return vector / np.linalg.norm(vector)
