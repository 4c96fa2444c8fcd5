"""Measure whether memory stays flat, over one very long reply and over very many requests.

uv run python -m scripts.endurance CHECKPOINT [--tokens 50000] [--requests 20000]

CHECKPOINT is one of those that scripts/tiny.py writes.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.server import Server

SAMPLES = 10
CLIENTS = 8
# Each route, with its way to ask for two tokens.
DIALECTS = (
    ("/v1/chat/completions", {"max_tokens": 2}),
    ("/v1/messages", {"max_tokens": 2}),
    ("/api/chat", {"options": {"num_predict": 2}}),
)


def report(server: Server, progress: str) -> None:
    (model,) = server.models().values()
    worker = model["worker"]
    front, total = (
        psutil.Process(pid).memory_info().rss for pid in (server.process.pid, worker["pid"])
    )
    caches = worker["sequence_bytes"] + worker["prefix_cache_bytes"]
    sizes = "".join(f"{size / 2**20:10.1f}" for size in (front, total, caches, total - caches))
    print(f"{progress:16}{sizes}", flush=True)


def long_reply(server: Server, tokens: int) -> None:
    # The last sample is taken while the reply still holds its KV cache.
    options = {"max_tokens": tokens + 500, "ignore_eos": True, "temperature": 1, "logprobs": True}
    count = 0
    with server.chat("any", stream=True, **options) as stream:
        for chunk in stream:
            for _ in chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else ():
                if (count := count + 1) % (tokens // SAMPLES) == 0:
                    report(server, f"{count} tokens")


def many_requests(server: Server, requests: int) -> None:
    def ask(number: int) -> None:
        messages = [{"role": "user", "content": f"Question {number}"}]
        path, limit = DIALECTS[number % len(DIALECTS)]
        body = {"messages": messages, "stream": bool(number % 2), **limit}
        server.http.post(path, json=body).raise_for_status()

    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, requests, step := requests // SAMPLES):
            list(pool.map(ask, range(start, start + step)))
            report(server, f"{start + step} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=50_000, metavar="N")
    parser.add_argument("--requests", type=int, default=20_000, metavar="N")
    arguments = parser.parse_args()
    print(
        f"{'MB':16}" + "".join(f"{name:>10}" for name in ("front", "worker", "caches", "the rest"))
    )
    for run, count in ((long_reply, arguments.tokens), (many_requests, arguments.requests)):
        if count:
            with Server("-m", arguments.checkpoint, "--prefix-cache-size", "8MB") as server:
                run(server, count)


if __name__ == "__main__":
    main()
