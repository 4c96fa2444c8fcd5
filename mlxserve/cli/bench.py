"""`mlxserve bench`."""

import argparse
import asyncio
import contextlib
import json
import sys
from typing import Any

from mlxserve.bench import report
from mlxserve.bench.agents import AGENT_PLANS
from mlxserve.bench.client import Client
from mlxserve.bench.process import MemoryWatch, free_port, launch
from mlxserve.bench.workloads import Plan, Workloads
from mlxserve.cli.resolve import resolve_model
from mlxserve.core.config import Config
from mlxserve.core.settings import OPTIONS, flag_name


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    with contextlib.ExitStack() as stack:
        url, pid, model = arguments.url, arguments.pid, settings.model
        if url is None:
            # Here and not in the server, so that a download shows its progress.
            model = resolve_model(settings).id
            port = free_port()
            url = f"http://127.0.0.1:{port}"
            pid = stack.enter_context(launch(_server_command(arguments, port), port))
        summary = asyncio.run(_measure(Client(url, model), pid, arguments))
    if arguments.json:
        about = {"model": model, "url": arguments.url, "machine": report.machine()}
        print(json.dumps(about | summary, indent=2))
    else:
        report.print_table(model or url, {arguments.url or "mlxserve": summary})


def _server_command(arguments: argparse.Namespace, port: int) -> list[str]:
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlxserve",
        "serve",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    for name in ("config", *OPTIONS):
        value = getattr(arguments, name, None)
        if isinstance(value, bool):
            command.append(flag_name(name if value else f"no_{name}"))
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            command += [f"{flag_name(name)}={each}" for each in values]
    return command


async def _measure(
    client: Client, pid: int | None, arguments: argparse.Namespace
) -> dict[str, Any]:
    plan = Plan(
        arguments.streams,
        arguments.prompt_tokens,
        arguments.reply_tokens,
        arguments.pictures,
        arguments.grammar,
    )
    workloads = Workloads(client, plan)
    async with client.http:
        with MemoryWatch(pid) as memory:
            await workloads.warm_up()
            for number in range(1, arguments.repeats + 1):
                print(f"run {number} of {arguments.repeats}", file=sys.stderr)
                await (
                    workloads.run_agents(AGENT_PLANS[arguments.agents])
                    if arguments.agents
                    else workloads.run_once()
                )
        peaks = {"peak memory": memory.peak, "peak MLX memory": await client.mlx_peak_memory()}
    return report.summarise(workloads, peaks)
