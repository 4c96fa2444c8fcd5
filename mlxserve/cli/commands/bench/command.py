"""Starts the servers to measure, runs the workloads on each in turn, and prints the report."""

import argparse
import asyncio
import contextlib
import re
import shlex
import sys
import tempfile
from pathlib import Path

from mlxserve.bench import report, servers
from mlxserve.bench.client import Client
from mlxserve.bench.process import free_port
from mlxserve.bench.race import race
from mlxserve.bench.trial import LONG_TOKENS, VIDEO_SECONDS, BenchPlan, Contestant
from mlxserve.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
from mlxserve.cli.flags import typed_flags
from mlxserve.cli.resolve import choose_model
from mlxserve.cli.server_setup import require_grpc
from mlxserve.cli.terminal import one_line, print_json, print_table
from mlxserve.hub.catalog.catalog import known_folders
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.drafters import TRAINED
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    # Before any download, so that a mistake in the flags is reported at once.
    plan = _plan(arguments, "chat")
    with contextlib.ExitStack() as stack:
        if arguments.url:
            title = settings.model or arguments.url
            client = Client(arguments.url, settings.model)
            contestants = [Contestant(arguments.url, client, given_pid=arguments.pid)]
        else:
            # Resolved here rather than in the server, so that a download shows its progress.
            entry = choose_model(config, WORKLOADS[plan.workloads[0]].task)
            title = entry.id
            plan = _plan(arguments, entry.task)
            require(entry, WORKLOADS[plan.workloads[0]].task)
            contestants = _start_servers(arguments, config, entry, plan, stack)
        asyncio.run(race(contestants, plan))

    summaries = {contestant.name: report.summarise(contestant) for contestant in contestants}
    if not arguments.json:
        print(f"{one_line(title)}\n{report.machine()}\n")
        print_table(report.table(summaries))
        return
    result = {"model": title, "url": arguments.url, "machine": report.machine()}
    result |= summaries.pop(contestants[0].name)
    if summaries:
        result["peers"] = summaries
    print_json(result)


def _plan(arguments: argparse.Namespace, task: TaskName) -> BenchPlan:
    """Turn the flags into the workloads to run on a model of this kind."""
    listed = arguments.workloads or DEFAULT_WORKLOADS.get(task, DEFAULT_WORKLOADS["chat"])
    names = []
    sizes = {"long": LONG_TOKENS, "video": VIDEO_SECONDS}
    for name in listed.split(","):
        sized = re.fullmatch(r"(long|video):([1-9][0-9]*)", name)
        if sized:
            name = sized[1]
            sizes[name] = int(sized[2])
        if name not in WORKLOADS:
            raise ServeError(f"--workloads: {name!r} is none of {', '.join(WORKLOADS)}")
        names.append(name)
    if arguments.agents:
        names = ["agents"]
    if arguments.pictures and "pictures" not in names:
        names.append("pictures")
    _check_workloads(names, arguments)
    return BenchPlan(
        workloads=names,
        streams=arguments.streams,
        prompt_tokens=arguments.prompt_tokens,
        reply_tokens=arguments.reply_tokens,
        repeats=arguments.repeats,
        pictures=arguments.pictures or 1,
        agents=arguments.agents or "short",
        long_tokens=sizes["long"],
        video_seconds=sizes["video"],
        clips_folder=arguments.clips,
    )


def _check_workloads(names: list[str], arguments: argparse.Namespace) -> None:
    """Raise if these workloads cannot run together, or with the other flags."""
    is_race = arguments.peers or arguments.against
    if arguments.url and is_race:
        raise ServeError("--peers and --against start servers, and take no --url")
    for name in names:
        workload = WORKLOADS[name]
        if arguments.url and workload.needs_own_server:
            raise ServeError(f"`{name}` starts a server, and takes no --url")
        if is_race and not workload.can_race:
            raise ServeError(f"--peers and --against cannot race `{name}`")
        if workload.task != WORKLOADS[names[0]].task:
            problem = f"`{names[0]}` and `{name}` need different kinds of model"
            raise ServeError(f"--workloads: {problem}")
    if "grpc" in names:
        require_grpc("the `grpc` workload")


def _start_servers(
    arguments: argparse.Namespace,
    config: Config,
    entry: Entry,
    plan: BenchPlan,
    stack: contextlib.ExitStack,
) -> list[Contestant]:
    """Start our server and its rivals, on the same weights, until `stack` closes."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    weights = entry.path
    flags = typed_flags(arguments, "model")
    settings = entry.settings(config)
    drafters = find_drafters(entry.path, settings)
    if drafters and drafters[0].kind == TRAINED:
        # These servers have a cache folder of their own, in which they would not find it.
        flags.append(f"--draft-model={drafters[0].folder}")

    peers = []
    if arguments.peers:
        peers = ["mlx_vlm"] if "pictures" in plan.workloads else ["mlx_lm", "mlx_vlm"]
        flags.append("--dtype=checkpoint")
        if sys.platform != "darwin" and settings.dtype != "checkpoint":
            weights = servers.for_a_cpu(peers[0], weights, scratch / "float32")

    if any(WORKLOADS[name].needs_catalog for name in plan.workloads):
        folders = [f"--models-dir={folder}" for folder in known_folders(config.settings())]
        own = stack.enter_context(servers.ours([*flags, *folders], scratch, settings))
        return [Contestant(own.name, Client(own.url, entry.id), own)]

    own = servers.ours([*flags, f"--model={weights}"], scratch, settings)
    if "grpc" in plan.workloads:
        own.grpc_port = free_port()
    processes = [own]
    if arguments.against:
        changed = [*flags, f"--model={weights}", *shlex.split(arguments.against)]
        rival = servers.ours(changed, scratch / "against", settings)
        rival.name += f" {arguments.against}"
        processes.append(rival)
    processes += [servers.peer(peer, weights, scratch) for peer in peers]

    contestants = []
    for process in processes:
        stack.enter_context(process)
        contestants.append(Contestant(process.name, Client(process.url, str(weights)), process))
    contestants[0].router = servers.ours([*flags, f"--models-dir={weights}"], scratch, settings)
    return contestants
