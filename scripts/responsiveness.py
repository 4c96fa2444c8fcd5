"""Measure how quick and small the front process stays, whatever its workers are doing.

uv run scripts/responsiveness.py [-m MODEL]
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from mlxserve.bench.process import free_port, launch
from mlxserve.bench.report import machine
from mlxserve.cli.resolve import resolve_model
from mlxserve.settings.declared import Settings

COMMAND = str(Path(sys.executable).with_name("mlxserve"))
POLL_SECONDS = 0.02


def timed(action: Callable[[], object]) -> float:
    """How long the action takes, in milliseconds."""
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


@contextlib.contextmanager
def peak_megabytes(process: psutil.Process) -> Iterator[list[float]]:
    """Sample a process's resident memory 200 times a second, until the block ends."""
    sizes, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss / 2**20)

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()


def post(http: httpx.Client, path: str, body: bytes, status: int = 200) -> None:
    # In slices: given a large body whole, the client copies it over and over.
    slices = (body[start : start + 2**16] for start in range(0, len(body), 2**16))
    reply = http.post(path, content=slices, headers={"content-length": str(len(body))})
    assert reply.status_code == status, reply.text[:300]


def health_during(http: httpx.Client, path: str, body: bytes, status: int = 200) -> list[float]:
    """The latencies of /health, in milliseconds, while this request is in progress."""
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(post, http, path, body, status)
        times = []
        while not work.done():
            times.append(timed(lambda: http.get("/health").raise_for_status()))
            time.sleep(POLL_SECONDS)
        work.result()
    return times


def one_launch(folder: Path) -> dict[str, list[float]]:
    """Start a server, and take one round of every measurement."""
    port = free_port()
    command = [COMMAND, "serve", "--models-dir", str(folder), "--port", str(port)]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http:
        began = time.perf_counter()
        with launch(command, port, {"MLXSERVE_CONFIG": os.devnull}) as pid:
            http.get("/health").raise_for_status()
            figures = {"launch to /health (ms)": [(time.perf_counter() - began) * 1000]}
            figures["/health during a load (ms)"] = health_during(http, "/models/load", b"{}")
            long = json.dumps({"prompt": "river " * 1000, "max_tokens": 1}).encode()
            figures["/health during a prefill (ms)"] = health_during(http, "/v1/completions", long)
            figures["front process, idle (MB)"] = [psutil.Process(pid).memory_info().rss / 2**20]
    figures["mlxserve --help (ms)"] = [timed(lambda: subprocess.check_output([COMMAND, "--help"]))]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    arguments = parser.parse_args()
    entry = resolve_model(Settings(model=arguments.model))
    runs = [one_launch(entry.path) for _ in range(arguments.repeats)]
    print(f"{entry.id}\n{machine()}\n\n{'':32}{'median':>8}{'99%':>8}{'worst':>8}{'samples':>9}")
    for name in runs[0]:
        values = [value for run in runs for value in run[name]]
        ranks = statistics.median(values), sorted(values)[len(values) * 99 // 100], max(values)
        print(f"{name:32}{''.join(f'{figure:8.1f}' for figure in ranks)}{len(values):9}")


if __name__ == "__main__":
    main()
