"""Time and memory at ten times the streams, and at ten times the prompt.

uv run scripts/scaling.py MODEL

Each figure has a server of its own, with no caches of prompts, so that its peak is its own.
"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

from mlxserve.bench import servers
from mlxserve.bench.client import Client
from mlxserve.bench.prompts import words

CASES = [(3, 300), (30, 300), (3, 3000)]
REPLY_TOKENS = 64


async def measure(url: str, streams: int, prompt_tokens: int) -> str:
    client, chance = Client(url, None), random.Random(0)
    async with client.http:
        await client.until_ready()
        idle, seconds = await client.mlx_peak_memory(), []
        for _ in range(3):
            began = time.perf_counter()
            prompts = [words(chance, prompt_tokens) for _ in range(streams)]
            await asyncio.gather(*(client.chat(prompt, REPLY_TOKENS) for prompt in prompts))
            seconds.append(time.perf_counter() - began)
        more = (await client.mlx_peak_memory() - idle) / 2**20
    return f"{sorted(seconds)[1]:.2f} s, {more:.1f} MB over the weights"


if __name__ == "__main__":
    flags = [f"--model={sys.argv[1]}", "--prefix-cache-size=0", "--no-speculation"]
    for streams, length in CASES:
        with tempfile.TemporaryDirectory() as scratch, servers.ours(flags, Path(scratch)) as server:
            result = asyncio.run(measure(server.url, streams, length))
        print(f"{streams} streams, prompts of {length}: {result}")
