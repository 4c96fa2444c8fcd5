"""`mlxserve bench`: measure our server, its peers, or a server that is already running."""

import argparse
import asyncio
import contextlib
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from mlxserve.bench import report, servers
from mlxserve.bench.agents import AGENT_PLANS
from mlxserve.bench.client import Client
from mlxserve.bench.contexts import LONG_TOKENS
from mlxserve.bench.process import MemoryWatch, free_port
from mlxserve.bench.workloads import WORKLOADS, BenchPlan, Workloads
from mlxserve.cli.arguments import CHAT_WORKLOADS, typed_flags
from mlxserve.cli.commands.serve import require_grpc
from mlxserve.cli.resolve import resolve_model
from mlxserve.cli.terminal import one_line, print_json, print_table
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.checkpoint.drafters import TRAINED
from mlxserve.protocol.errors import ServeError
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config

Summaries = dict[str, dict[str, Any]]


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings, plan = config.settings(), _plan(arguments, CHAT_WORKLOADS)
    title = settings.model or arguments.url
    with contextlib.ExitStack() as stack:
        if arguments.url:
            client = Client(arguments.url, settings.model)
            runners = {arguments.url: (Workloads(client, plan), MemoryWatch(lambda: arguments.pid))}
        else:
            # Resolved here rather than in the server, so that a download shows its progress.
            entry = resolve_model(settings)
            if entry.task == "embedding":
                plan = _plan(arguments, "embed")
            require(entry, "embedding" if "embed" in plan.workloads else "chat")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            title, weights, runners = entry.id, entry.path, {}
            peers = [peer for peer in servers.PEERS if arguments.peers]
            peers = peers[1:] if plan.pictures else peers
            if peers and sys.platform != "darwin":
                weights = servers.for_a_cpu(peers[0], weights, scratch / "float32")
            flags = typed_flags(arguments, "model") + ["--dtype=checkpoint"] * bool(peers)
            drafters = find_drafters(entry.path, entry.settings(config))
            if drafters and drafters[0].kind == TRAINED:
                # These servers have a cache folder of their own, in which they would not find it.
                flags.append(f"--draft-model={drafters[0].folder}")
            own = servers.ours([*flags, f"--model={weights}"], scratch)
            rivals = [servers.peer(peer, weights, scratch) for peer in peers]
            if arguments.against:
                changed = [*flags, f"--model={weights}", *shlex.split(arguments.against)]
                rivals.insert(0, servers.ours(changed, scratch / "against"))
                rivals[0].name += f" {arguments.against}"
            own.grpc_port = free_port() if "grpc" in plan.workloads else None
            seed = 0 if rivals else None
            for server in (own, *rivals):
                stack.enter_context(server)
                workloads = Workloads(Client(server.url, str(weights)), plan, seed, server)
                runners[server.name] = workloads, MemoryWatch(server.process)
            runners[own.name][0].router = servers.ours([*flags, f"--models-dir={weights}"], scratch)
        summaries = asyncio.run(_measure(runners, arguments.repeats))
    if not arguments.json:
        print(f"{one_line(title)}\n{report.machine()}\n")
        print_table(report.table(summaries))
        return
    first, *others = summaries
    about = {"model": title, "url": arguments.url, "machine": report.machine()}
    compared = {"peers": {name: summaries[name] for name in others}} if others else {}
    print_json(about | summaries[first] | compared)


def _plan(arguments: argparse.Namespace, default_workloads: str) -> BenchPlan:
    """Check the flags against each other, and turn them into the workloads to run."""
    names, long_tokens = (arguments.workloads or default_workloads).split(","), LONG_TOKENS
    for index, name in enumerate(names):
        if sized := re.fullmatch(r"long:([1-9][0-9]*)", name):
            names[index], long_tokens = "long", int(sized[1])
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ServeError(f"--workloads: {unknown[0]!r} is none of {', '.join(WORKLOADS)}")
    races = arguments.peers or arguments.against
    if arguments.url and (races or {"start", "grpc"} & set(names)):
        raise ServeError("--peers, --against, `start` and `grpc` start servers, and take no --url")
    if races and {"grpc", "embed"} & set(names):
        raise ServeError("--peers and --against cannot race `grpc` or `embed`")
    if "embed" in names and (names[1:] or arguments.pictures or arguments.agents):
        raise ServeError("--workloads: `embed` needs an embedding model, so it runs alone")
    if "grpc" in names:
        require_grpc("the `grpc` workload")
    return BenchPlan(
        workloads=[] if arguments.agents else names,
        streams=arguments.streams,
        prompt_tokens=arguments.prompt_tokens,
        reply_tokens=arguments.reply_tokens,
        pictures=arguments.pictures,
        agents=AGENT_PLANS.get(arguments.agents),
        long_tokens=long_tokens,
    )


async def _measure(runners: dict[str, tuple[Workloads, MemoryWatch]], repeats: int) -> Summaries:
    """Warm every server up, run the workloads `repeats` times, and summarise each server."""
    async with contextlib.AsyncExitStack() as stack:
        for workloads, memory in runners.values():
            await stack.enter_async_context(workloads.client.http)
            stack.enter_context(memory)
            await workloads.warm_up()
        # The first server's context length holds for its peers too, so that all get one prompt.
        first, _ = next(iter(runners.values()))
        context_length = await first.client.context_length()
        turns = [workloads.steps(context_length) for workloads, _ in runners.values()]
        for number in range(repeats):
            print(f"run {number + 1} of {repeats}", file=sys.stderr)
            # Servers alternate at each workload, and in going first, since machine speed drifts.
            for steps in zip(*turns[:: -1 if number % 2 else 1], strict=True):
                for step in steps:
                    await step()
        return {
            name: report.summarise(
                workloads,
                {
                    "peak memory": memory.peak,
                    "peak MLX memory": await workloads.client.mlx_peak_memory(),
                },
            )
            for name, (workloads, memory) in runners.items()
        }
