"""Soak test: many clients send mixed requests, while workers are killed.

uv run python -m scripts.soak [--requests 2000] [--clients 32] [--faults 20] [--excesses 20]

It starts a server of its own on tiny checkpoints, with too little memory for them all, and signals
only that server's workers. Careless clients act meanwhile, and the owner cancels requests and edits
the settings. It exits with 1 unless every client that stayed got its right answer, after no errors
but well-formed ones, and nothing leaked.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import random
import signal
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import tomlkit
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.system.exhaustion import raise_file_limit
from scripts.soak import careless, owner
from scripts.soak.clients import (
    API_KEY,
    HANG_SECONDS,
    KINDS,
    NUMBER_FOR_EACH_KEY,
    PEOPLE,
    VARIANTS,
    VARIANTS_OF_LLAMA,
    Clients,
    RefusedError,
    bearer,
    random_job,
)
from tests.support import adapters, checkpoints, drafters, speech, vision
from tests.support.server import Server, eventually, mlxserve

DISCONNECT_SHARE = 0.2
# In a shorter run, the front is still warming up, so its memory is reported and not judged.
REQUESTS_TO_JUDGE_MEMORY = 1000
# A child process that is starting or ending has a file or two more, or fewer.
FILES_IN_FLUX = 2
GAUGES = ("leases", "media_reserved_bytes", "requests_in_progress", "sockets", "waiting_for_room")
FLAGS = {
    # Two workers fit, with a few megabytes for their caches.
    "memory-limit": "520MB",
    "models-max": 2,
    "stall-timeout": 5,
    "client-timeout": 10,
    "realtime-sample-rate": 16000,
    "disk-cache-size": "20MB",
}
# glibc would otherwise keep what large bodies have freed, which looks like a leak.
VARIABLES = {"OPENBLAS_NUM_THREADS": 1, "MALLOC_MMAP_THRESHOLD_": 2**17}


async def at_intervals(jobs, count):
    """Yield `count` times, evenly through the jobs."""
    total = len(jobs)
    for number in range(1, count + 1):
        while len(jobs) > total * (1 - number / (count + 1)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        yield number


async def inject_faults(clients, jobs, count, rng):
    """Kill or freeze random workers."""
    async for number in at_intervals(jobs, count):
        fault = signal.SIGKILL if number % 2 else signal.SIGSTOP
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice(psutil.Process(clients.server.process.pid).children()).send_signal(fault)
            clients.outcomes[fault.name] += 1


async def disturb(clients, jobs, count):
    """Have the owner and a careless client act by turns."""
    pairs = zip(itertools.cycle(owner.ACTS), itertools.cycle(careless.ACTS))
    async for _ in at_intervals(jobs, count):
        by_owner, by_client = next(pairs)
        await perform(clients, "acts of the owner", by_owner, clients, clients.server.owner)
        await perform(clients, "excesses", by_client, clients.http)


async def perform(clients, outcome, act, *arguments):
    try:
        with contextlib.suppress(RefusedError):
            await asyncio.wait_for(act(*arguments), HANG_SECONDS)
        clients.outcomes[outcome] += 1
    except Exception as error:
        clients.problems.append(f"{act.__name__}: {error!r}")


async def poll_models(clients, running):
    """Poll GET /models as a page does, and add up what each worker has drafted and preempted."""
    counts = {}
    while not running.done():
        await asyncio.sleep(0.25)
        for model in (await clients.http.get("/models")).json().get("data", []):
            if "preemptions" in (worker := model.get("worker", {})):
                counts["preemptions", worker["pid"]] = worker["preemptions"]
                counts["tokens from a drafter", worker["pid"]] = worker["drafted_tokens"]
    for (name, _), count in counts.items():
        clients.outcomes[name] += count


async def phase(clients, jobs, concurrency, faults, excesses, rng):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    options = {"base_url": clients.server.url, "timeout": None, "trust_env": False}
    async with httpx.AsyncClient(**options, headers=bearer(API_KEY), limits=limits) as clients.http:
        running = asyncio.gather(
            inject_faults(clients, jobs, faults, rng),
            disturb(clients, jobs, excesses),
            clients.run(jobs, concurrency),
        )
        await asyncio.gather(running, poll_models(clients, running))


def read_metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {family.name: family.samples[0].value for family in families if family.samples}


def busy_gauges(server):
    """The gauges that are not zero, and any request that is still listed."""
    values = read_metrics(server)
    held = {name: values[f"mlxserve_{name}"] for name in GAUGES}
    held["requests"] = server.http.get("/requests").json()["data"]
    return {name: value for name, value in held.items() if value}


def open_files(front):
    # Each worker has a socket, and how many there are depends on who was killed last.
    return front.num_fds() - len(front.children())


def allocated_bytes(front):
    memory = front.memory_info()
    # Linux tells the libraries' code apart, which it pages in and out as it likes.
    return memory.rss - getattr(memory, "shared", 0)


def settle(server, front, most_files=math.inf):
    """Wait until the front is idle, and has closed its files. The caller reports it if not."""
    eventually(lambda: server.http.get("/health").is_success)
    with contextlib.suppress(AssertionError):
        eventually(lambda: not busy_gauges(server) and open_files(front) <= most_files, 30)


def write_settings(folders, scratch):
    """Write two adapters, and a settings file with them, a preset and people's keys."""
    (base,) = [folder / "llama" for folder in folders if (folder / "llama").exists()]
    first, second = Path(scratch, "first"), Path(scratch, "second")
    adapters.write_mlx_lm(base, first, seed=1)
    adapters.write_mlx_lm(base, second, seed=2, rank=8, kind="dora")
    pirate = {"model": "llama", "adapter": str(second), "system_prompt": "Talk like a pirate."}
    settings = {
        "dtype": "float32",
        "api_key": API_KEY,
        "keys": PEOPLE,
        "models": {"llama": {"adapter": [str(first), str(second)]}},
        "presets": {"pirate": pirate},
    }
    file = Path(scratch, "config.toml")
    file.write_text(tomlkit.dumps(settings))
    return file


def warm_up_jobs(count, rng):
    """Random requests, one of each kind for each model, and all that the media cache will hold."""
    jobs = [random_job(number, rng, 0) for number in range(count)]
    jobs += [(1, kind, model, 0, None) for kind in KINDS for model in KINDS[kind][1]]
    # Each key has a copy of its own in that cache.
    for kind in ("pdf", "clip"):
        cases = itertools.product(KINDS[kind][1], range(VARIANTS), NUMBER_FOR_EACH_KEY)
        jobs += [(number, kind, model, variant, None) for model, variant, number in cases]
    return sorted(jobs, key=lambda job: job[2])


def run_soak(folders, arguments, scratch):
    """Warm the server up, run the soak, and return the problems found."""
    rng = random.Random(arguments.seed)
    flags = [f"--models-dir={folder}" for folder in folders] + [f"--cache-dir={scratch}"]
    flags += [f"--{name}={value}" for name, value in FLAGS.items()]
    settings_file = write_settings(folders, scratch)
    variables = VARIABLES | {"MLXSERVE_CONFIG": settings_file}
    with Server(*flags, open_files=careless.OPEN_FILES, **variables) as server:
        server.owner = bearer(mlxserve("open", "--token").stdout.strip())
        server.http.headers.update(server.owner)
        clients = Clients(server, settings_file)
        warm_up = warm_up_jobs(arguments.requests // 8, rng)
        excesses = min(arguments.excesses, len(careless.ACTS))
        asyncio.run(phase(clients, warm_up, arguments.clients, 0, excesses, rng))
        front = psutil.Process(server.process.pid)
        settle(server, front)
        bytes_before, files_before = allocated_bytes(front), open_files(front)
        cached_before = read_metrics(server)["mlxserve_media_cache_bytes"]
        clients.outcomes.clear()
        jobs = [random_job(number, rng, DISCONNECT_SHARE) for number in range(arguments.requests)]
        asyncio.run(
            phase(clients, jobs, arguments.clients, arguments.faults, arguments.excesses, rng)
        )
        settle(server, front, files_before + FILES_IN_FLUX)
        bytes_after, files_after = allocated_bytes(front), open_files(front)
        cached_after = read_metrics(server)["mlxserve_media_cache_bytes"]
        still_held = busy_gauges(server)
    print(f"the front's memory: {bytes_before} warmed up, {bytes_after} at the end")
    print(f"of that, cached media: {cached_before:.0f} warmed up, {cached_after:.0f} at the end")
    print(f"the front's open files: {files_before} warmed up, {files_after} at the end")
    names = ["llama", *VARIANTS_OF_LLAMA]
    if len({clients.answers["text", name, 0] for name in names}) < len(names):
        clients.problems.append("an adapter or a preset made no difference to an answer")
    if still_held:
        clients.problems.append(f"still held: {still_held}")
    if files_after > files_before + FILES_IN_FLUX:
        clients.problems.append("the front has leaked files")
    if arguments.requests >= REQUESTS_TO_JUDGE_MEMORY and bytes_after > 1.1 * bytes_before:
        clients.problems.append("the front's memory grew by over 10%")
    print(dict(clients.outcomes))
    return clients.problems


def build_drafted(folder):
    config = drafters.TARGETS["qwen3.5"]
    checkpoints.save(folder, config, checkpoints.random_weights(config))
    head = drafters.module_for(drafters.DRAFTERS["mtp"][1])
    drafters.embed_head(folder, head, "mtp.safetensors", "mtp.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"requests": 2000, "clients": 32, "faults": 20, "excesses": 20, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    parser.add_argument("--models-dir", type=Path, help="the tests' checkpoints, if already built")
    arguments = parser.parse_args()
    raise_file_limit()
    with tempfile.TemporaryDirectory() as scratch:
        own = Path(scratch, "models")
        build_drafted(own / "drafted")
        for kind in () if arguments.models_dir else (checkpoints, vision, speech):
            kind.build_all(own)
        folders = [folder for folder in (own, arguments.models_dir) if folder]
        problems = run_soak(folders, arguments, scratch)
    sys.exit("\n".join(problems) or None)


main()
