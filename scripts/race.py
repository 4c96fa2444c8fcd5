"""Race mlxserve against mlx_lm.server or mlx_vlm.server, on the same weights and BLAS.

uv run scripts/race.py [--peer mlx_vlm] [-m MODEL]
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from mlxserve.bench import report
from mlxserve.bench.client import Client
from mlxserve.bench.process import MemoryWatch, free_port, launch
from mlxserve.bench.workloads import Plan, Workloads
from mlxserve.cli.resolve import resolve_model
from mlxserve.core.errors import ServeError
from mlxserve.core.settings import Settings

MODELS = {
    "mlx_lm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "mlx_vlm": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
}
# Our settings file is left out, and mlx-vlm's prefix cache is turned on.
ENVIRONMENT = {"MLXSERVE_CONFIG": os.devnull, "APC_ENABLED": "1"}


def library(name: str, *arguments: str) -> list[str]:
    """Its own command line, after the same choice of BLAS that our workers make."""
    code = (
        "from mlxserve.worker.platform import load_fast_blas; load_fast_blas(); "
        f"import runpy; runpy.run_module('{name}', run_name='__main__')"
    )
    return [sys.executable, "-c", code, *arguments]


def for_a_cpu(peer: str, source: Path, target: Path) -> Path:
    """A copy in float32, which does not cut each picture into tiles."""
    command = library(peer, "convert", "--hf-path", str(source), "--mlx-path", str(target))
    subprocess.run([*command, "--dtype", "float32", "--dequantize"], check=True, stdout=sys.stderr)
    for file in target.glob("*processor_config.json"):
        file.write_text(file.read_text().replace('splitting": true', 'splitting": false'))
    return target


async def race(peer: str, weights: Path, plan: Plan, repeats: int) -> dict[str, dict[str, Any]]:
    commands = {
        "mlxserve": [sys.executable, "-m", "mlxserve", "serve", "--dtype", "checkpoint"],
        f"{peer}.server": library(peer, "server"),
    }
    runners: dict[str, tuple[Workloads, MemoryWatch]] = {}
    async with contextlib.AsyncExitStack() as stack:
        for name, command in commands.items():
            port = free_port()
            command = [
                *command,
                "--model",
                str(weights),
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ]
            pid = stack.enter_context(launch(command, port, ENVIRONMENT))
            client = Client(f"http://127.0.0.1:{port}", model=str(weights))
            await stack.enter_async_context(client.http)
            runners[name] = Workloads(client, plan, seed=0), stack.enter_context(MemoryWatch(pid))
            await runners[name][0].warm_up()
        for number in range(repeats):
            # They take turns to go first, so that a machine whose speed drifts favours neither.
            for name in list(runners)[:: -1 if number % 2 else 1]:
                print(f"run {number + 1} of {repeats}: {name}", file=sys.stderr)
                await runners[name][0].run_once()
    return {
        name: report.summarise(workloads, {"peak memory": memory.peak})
        for name, (workloads, memory) in runners.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", choices=MODELS, default="mlx_lm")
    parser.add_argument("-m", "--model")
    parser.add_argument(
        "--as-stored", action="store_true", help="do not convert the model for a CPU"
    )
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8], metavar="N")
    parser.add_argument("--prompt-tokens", type=int, default=1000, metavar="N")
    parser.add_argument("--reply-tokens", type=int, default=128, metavar="N")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    entry = resolve_model(Settings(model=arguments.model or MODELS[arguments.peer]))
    pictures = 2 if arguments.peer == "mlx_vlm" else 0
    plan = Plan(arguments.streams, arguments.prompt_tokens, arguments.reply_tokens, pictures)
    with tempfile.TemporaryDirectory() as scratch:
        weights = entry.path
        if not arguments.as_stored:
            weights = for_a_cpu(arguments.peer, weights, Path(scratch) / "float32")
        results = asyncio.run(race(arguments.peer, weights, plan, arguments.repeats))
    if arguments.json:
        print(json.dumps({"model": entry.id, "machine": report.machine()} | results, indent=2))
    else:
        report.print_table(entry.id, results)


if __name__ == "__main__":
    try:
        main()
    except ServeError as error:
        sys.exit(f"race: {error}")
