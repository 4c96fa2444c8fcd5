"""Tiny checkpoints with the families' real chat templates, as the trl package ships them."""

import functools
import importlib.util
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol.request import Tool
from mlxserve.settings.declared import Settings
from tests.support import checkpoints, templates

QWEN = ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
GLM = ["<|user|>", "<|assistant|>", "<|observation|>", "<think>", "</think>", "<tool_call>"]
GLM += ["</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
GEMMA = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
GEMMA += ['<|"|>', "<|tool_response>"]
HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]

# For each family: its template, its tool format, its special tokens, and the token that ends a
# turn of tool calls.
FAMILIES = {
    "qwen3": ("qwen3", "hermes", QWEN, "<|im_end|>"),
    "qwen3-coder": ("qwen3_coder", "qwen-xml", QWEN, "<|im_end|>"),
    "qwen3.5": ("qwen3_5_think", "qwen-xml", QWEN, "<|im_end|>"),
    "llama3": ("llama3_1", "llama3", LLAMA, "<|eot_id|>"),
    "mistral": ("mistral_medium_3_5", "mistral", MISTRAL, "<|im_end|>"),
    "gemma4": ("gemma4_v5", "gemma4", GEMMA, "<|tool_response>"),
    "glm4.5": ("glm4moe", "glm", GLM, "<|observation|>"),
    "glm4.7": ("glm4_7", "glm", GLM, "<|observation|>"),
    "gpt-oss": ("gptoss", "harmony", HARMONY, "<|call|>"),
    "lfm2": ("lfm2_2_5_v4", "lfm2", ["<|tool_call_start|>", "<|tool_call_end|>"], "<|im_end|>"),
}
DEEPSEEK_END, INKLING_END = (
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|content_model_end_sampling|>",
)
DEEPSEEK = ["<think>", "</think>", "\uff5cDSML\uff5c", DEEPSEEK_END]
INKLING = ["<|message_model|>", "<|end_message|>", "<|content_text|>", INKLING_END]
# Families whose format is derived from their template.
DERIVED = {
    "deepseek-v3.1": ("deepseekv3_v5", None, DEEPSEEK, DEEPSEEK_END),
    "deepseek-v4": ("deepseekv4_1_flash", None, DEEPSEEK, DEEPSEEK_END),
    "muse": ("muse_glimmer", None, ["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"], "<|eot|>"),
    "inkling": ("inkling", None, INKLING, INKLING_END),
} | {name: (name, None, ["<|im_start|>", "<|close|>"], "<|im_end|>") for name in templates.OWN}
# Families whose templates do not support tools.
OTHERS = {
    "gemma3": ("gemma3", "hermes", ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
    "smollm2": ("smollm2", "hermes", QWEN[:1], "<|im_end|>"),
}
ALL = FAMILIES | DERIVED | OTHERS

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Any text"},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "done": {"type": "boolean"},
        "mode": {"type": "string", "enum": ["fast", "slow"]},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["code"],
    "additionalProperties": False,
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"at": {"type": "array", "items": {"type": "number"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    Tool("tools[0]", "run", "Runs code", SCHEMA),
    Tool("tools[1]", "run_all", "", {"type": "object", "properties": {}}),
]

CODE = 'print("日本🙂")\n  x < 1\n'
CALL = (
    "<tool_call>\n<function=run>\n<parameter=code>\n{}\n</parameter>\n{}</function>\n</tool_call>"
)
SCRIPTS = {
    "qwen3": "<think>\nLet me see.\n</think>\n\nIt is 4. STOP here",
    "qwen3.5": "Let me see.\n</think>\n\nI will run it.\n\n"
    + CALL.format(CODE, "<parameter=count>\n7\n</parameter>\n")
    + "\n"
    + CALL.format("007", ""),
    "gpt-oss": "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>"
    "commentary to=functions.patch <|constrain|>json<|message|>"
    '{"input":"a\\n\\"b\\" \\ud83d\\ude42"}',
}
_WIDTH = 384


def template(name):
    """The text of one of trl's chat templates, or of our own."""
    if name in templates.OWN:
        return templates.OWN[name]
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def build_talkers(folder):
    """Write a scripted model for each of SCRIPTS."""
    for family, script in SCRIPTS.items():
        build(folder / family, family, script)


def build(folder, family, script="Hello"):
    """Write a model that answers any prompt with the script.

    Each piece of the script is a token, and the weights map every token to the next.
    """
    source, _, specials, _ = ALL[family]
    pieces = _distinct_pieces(script.encode())
    end = 256 + len(pieces)
    config = checkpoints.FAMILIES["llama"] | {
        "vocab_size": _WIDTH,
        "hidden_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    weights = tree_map(mx.zeros_like, checkpoints.architecture(config).parameters())
    following = [token + 1 if 256 <= token < end else 256 for token in range(_WIDTH)]
    weights["model"]["embed_tokens"]["weight"] = mx.eye(_WIDTH)
    weights["model"]["norm"]["weight"] = mx.ones(_WIDTH)
    weights["lm_head"]["weight"] = 2 * mx.eye(_WIDTH)[mx.array(following)].T
    flat = dict(tree_flatten(weights))
    checkpoints.save(folder, config, flat, ["<|im_end|>", *specials], pieces=pieces)
    (folder / "chat_template.jinja").write_text(template(source))
    checkpoints.write_json(folder / "tokenizer_config.json", bos_token=specials[0])


@functools.cache
def builder(family, source=None, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch) / "model", family)
        if source:
            (Path(scratch) / "model" / "chat_template.jinja").write_text(source)
        return PromptBuilder(inspect(Path(scratch) / "model", False), Settings(**settings))


def _distinct_pieces(script):
    """Split the script into pieces of about five bytes, no two alike."""
    pieces = []
    while script:
        size = 5 if len(script) > 9 else len(script)
        while script[:size] in pieces:
            size += 1
        pieces.append(script[:size])
        script = script[size:]
    return pieces
