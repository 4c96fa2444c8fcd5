"""Measure what one client's excess costs the others.

uv run python -m scripts.excess CHECKPOINT

CHECKPOINT is the `tiny` of scripts/tiny.py, whose own work is too short to hide the server's.
"""

import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mlxserve.bench.report import machine
from scripts.responsiveness import health_during, timed
from tests.support.server import Server

REPEATS = 5
MODELS = 500


def after_abandoned(server: Server, count: int) -> float:
    """The time to a short reply, once this many clients have sent 2 MB each and left."""
    with contextlib.ExitStack() as clients:
        for number in range(count):
            prompt = f"{number} " + "river " * 350_000
            clients.enter_context(server.leaving("/v1/completions", model="m0", prompt=prompt))
        time.sleep(1)
    return timed(lambda: server.complete("m0", "Hello", max_tokens=1))


def large_bodies() -> Iterator[tuple[str, str, bytes]]:
    """Each body's name, route and content. All are refused, the sooner or the later."""

    def chat(messages: str) -> bytes:
        return f'{{"model":"m0","messages":[{messages}]}}'.encode()

    message, path = '{"role":"user","content":"a"}', "/v1/chat/completions"
    yield "1.5 million messages", path, chat(",".join([message] * 1_500_000))
    yield "90,000 messages, just under the limit", path, chat(",".join([message] * 90_000))
    for name, count in (("50 MB of", 8_500_000), ("2.4 million", 2_400_000)):
        ids = json.dumps({"model": "m0", "prompt": [1234] * count}).encode()
        yield f"{name} token ids", "/v1/completions", ids
    data = "A" * 177 * 2**20
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    yield "a data URI of 177 MB", path, chat(json.dumps({"role": "user", "content": [part]}))
    yield "a text of 177 MB", path, chat(json.dumps({"role": "user", "content": data}))


def choice(server: Server, count: int, salt: int) -> float:
    labels = [f"{salt} {number * 7919}" for number in range(count)]
    return timed(lambda: server.complete("m0", "Which?", guided_choice=labels, max_tokens=20))


def figures(server: Server) -> Iterator[tuple[str, list[float]]]:
    repeats = range(REPEATS)
    for count in (0, 1, 20):
        times = [after_abandoned(server, count) for _ in repeats]
        yield f"a reply after {count} abandoned prompts", times
    for name, path, body in large_bodies():
        times = [max(health_during(server.http, path, body, 400)) for _ in repeats]
        yield f"worst /health during {name}", times
    for count in (5_000, 20_000, 100_000):
        yield f"a choice of {count} labels", [choice(server, count, salt) for salt in repeats]
    listing = functools.partial(server.http.get, "/models")
    yield f"GET /models, with {MODELS}", [timed(listing) for _ in range(20 * REPEATS)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(MODELS):
            Path(folder, f"m{number}").mkdir()
            for file in Path(sys.argv[1]).resolve().iterdir():
                Path(folder, f"m{number}", file.name).symlink_to(file)
        with Server("--models-dir", folder) as server:
            choice(server, 1, 0)
            # Until the spare worker has done its imports.
            time.sleep(10)
            print(f"{machine()}\n\n{'ms':60}{'median':>8}{'worst':>8}")
            for name, times in figures(server):
                print(f"{name:60}{statistics.median(times):8.1f}{max(times):8.1f}", flush=True)


if __name__ == "__main__":
    main()
