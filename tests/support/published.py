"""A model and its drafters under their real names, with files that only pass inspection."""

import json

from tests.support.hub import WEIGHTS, changed

TARGET, OTHER_TARGET = "mlx-community/Qwen3.8-27B-4bit", "mlx-community/Qwen3.8-27B-8bit"
BLOCK, HEAD = "incoai/Qwen3.8-27B-DFlash2", "mlx-community/Qwen3.8-27B-MTP-4bit"
BLOCK_BYTES = 2 * 2**20


def config_of(**keys):
    return json.dumps({"hidden_size": 8, "num_hidden_layers": 4} | keys).encode()


def weights_of(size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


TARGET_FILES = changed({"config.json": config_of(model_type="qwen3_5")})
HEAD_FILES = {"config.json": config_of(model_type="qwen3_5_mtp"), "model.safetensors": WEIGHTS}
BLOCK_FILES = {
    "config.json": config_of(
        model_type="qwen3",
        architectures=["DFlash2DraftModel"],
        auto_map={"AutoModel": "dflash.DFlash2DraftModel"},
        dflash_config={"target_layer_ids": [1, 3]},
    ),
    "model.safetensors": weights_of(BLOCK_BYTES),
    "dflash.py": b"raise SystemExit",
}
REPOSITORIES = {
    TARGET: TARGET_FILES,
    OTHER_TARGET: TARGET_FILES,
    BLOCK: BLOCK_FILES,
    HEAD: HEAD_FILES,
}
