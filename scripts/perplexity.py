"""What --kv-bits saves and costs: the cache's bytes for a token, and perplexity on a text.

uv run scripts/perplexity.py FILE [-m MODEL]
"""

import argparse
import math
from pathlib import Path

from mlxserve.worker.device import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402
import mlx.nn as nn  # noqa: E402

from mlxserve.cli.resolve import resolve_model  # noqa: E402
from mlxserve.engine.runner import ModelRunner  # noqa: E402
from mlxserve.models.checkpoint import inspect  # noqa: E402
from mlxserve.models.text import TextModel  # noqa: E402
from mlxserve.models.tokenizer import Tokenizer  # noqa: E402
from mlxserve.settings.declared import Settings  # noqa: E402

CHUNK = 256


def perplexity(runner: ModelRunner, tokens: list[int]) -> float:
    (cache,), loss = runner.new_caches(), 0.0
    for start in range(0, len(tokens) - 1, CHUNK):
        chunk = mx.array([tokens[start : start + CHUNK + 1]])
        logits = runner.forward(cache, chunk[:, :-1]).logits.astype(mx.float32)
        loss += nn.losses.cross_entropy(logits, chunk[:, 1:], reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, metavar="N")
    arguments = parser.parse_args()

    folder = resolve_model(Settings(model=arguments.model)).path
    model = TextModel(inspect(folder, False), mx.default_device() == mx.cpu, False)
    tokens = Tokenizer(folder, False).encode(arguments.file.read_text())[: arguments.tokens]
    for bits in (None, 8, 4):
        runner = ModelRunner(model, bits)
        size, score = runner.traits.token_bytes, perplexity(runner, tokens)
        print(f"{bits or runner.traits.dtype}: {size} bytes a token, perplexity {score:.3f}")


if __name__ == "__main__":
    main()
