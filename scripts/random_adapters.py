"""Write untrained LoRA adapters for a model, to measure with `mlxserve bench --workloads adapters`.

uv run python -m scripts.random_adapters MODEL FOLDER

They have the layers, rank and scale that `mlx_lm.lora` trains by default.
"""

import argparse
import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

_CONFIG = {"num_layers": 16, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}
# Small enough that the replies are still prose, and so are drafted as often as the base's.
_NOISE = 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a Hugging Face id")
    parser.add_argument("folder", type=Path, help="gets the adapters a, b, c and d")
    arguments = parser.parse_args()
    model = load(arguments.model, lazy=True)[0].freeze()
    linear_to_lora_layers(model, _CONFIG["num_layers"], _CONFIG["lora_parameters"])
    initial = tree_flatten(model.trainable_parameters())
    for name in "abcd":
        folder = arguments.folder / name
        folder.mkdir(parents=True)
        tensors = {key: array + _NOISE * mx.random.normal(array.shape) for key, array in initial}
        mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
        (folder / "adapter_config.json").write_text(json.dumps(_CONFIG))


if __name__ == "__main__":
    main()
