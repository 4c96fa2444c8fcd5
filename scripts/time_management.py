"""Time the management routes and commands, and print their table for docs/performance.md.

uv run python -m scripts.time_management

Each is timed on a small and a large input, against a server with a tiny model and a stand-in Hub.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.support import checkpoints
from tests.support.hub import Hub
from tests.support.server import Server, eventually, mlxserve

CALLS = 3
REPOSITORIES = 6000
# The number of presets, keys and requests in progress, and the number of search results.
SMALL, LARGE = (1, 1), (200, 50)
ENDLESS = {"model": "llama", "prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True}


def ms(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - began)


def median_ms(call):
    """The median time of `call(number)`, which raises if it fails."""
    return statistics.median(ms(call, number) for number in range(CALLS))


class Owner:
    """Calls a server's routes, and runs commands against it, as its owner."""

    def __init__(self, server, variables):
        self.server = server
        self._variables = variables | {"MLXSERVE_PORT": server.http.base_url.port}
        server.http.headers["x-api-key"] = self.run("open", "--token").strip()

    def call(self, method, path, **body):
        return self.server.http.request(method, path, json=body or None).raise_for_status()

    def run(self, *arguments):
        result = mlxserve(*arguments, **self._variables)
        if result.returncode:
            raise RuntimeError(f"mlxserve {arguments[0]} failed: {result.stderr}")
        return result.stdout


@contextlib.contextmanager
def serving(folder, hub, settings):
    """Yield the owner of a new server with this settings file."""
    file = folder / "config.toml"
    file.write_text(settings)
    variables = {
        "MLXSERVE_CONFIG": file,
        "MLXSERVE_MODELS_DIR": folder / "models",
        "HF_ENDPOINT": hub.url,
    }
    with Server(**variables) as server:
        yield Owner(server, variables)


def presets_and_keys(count):
    lines = ["[keys]", *(f'person{n} = "a-long-enough-secret-{n}"' for n in range(count))]
    for n in range(count):
        lines += [f"[presets.old{n}]", 'model = "llama"', f'system_prompt = "{"Be brief. " * 45}"']
    return "\n".join(lines)


def time_presets_and_keys(owner):
    call, run = owner.call, owner.run
    create = {"from": "llama", "system": "Be brief."}
    calls = {
        "`POST /api/create`": lambda n: call("POST", "/api/create", model=f"new{n}", **create),
        "`POST /api/copy`": lambda n: call("POST", "/api/copy", source="old0", destination=f"c{n}"),
        "Renaming a preset": lambda n: call(
            "POST", "/models/presets", name=f"c{n}", new_name=f"copy{n}", edit=True
        ),
        "`DELETE /api/delete`": lambda n: call("DELETE", "/api/delete", model=f"new{n}"),
        "`rm`, of a preset": lambda n: run("rm", "--yes", f"copy{n}"),
        "`GET /v1/models`": lambda n: call("GET", "/v1/models"),
        "`list`": lambda n: run("list"),
        "`keys add`": lambda n: run("keys", "add", f"new{n}"),
        "`keys list`": lambda n: run("keys", "list"),
        "`keys revoke`": lambda n: run("keys", "revoke", f"new{n}"),
    }
    return {name: median_ms(timed) for name, timed in calls.items()}


def time_search(owner, limit):
    # Each call finds other repositories, since the server keeps what it has learned of one.
    def route(n):
        owner.call("POST", "/models/search", query=f"qwen3 {n + 21}b", limit=limit)

    return {
        "`POST /models/search`": median_ms(route),
        "`search`": median_ms(lambda n: owner.run("search", "qwen3", f"{n + 31}b", "-n", limit)),
    }


def time_requests(owner, count):
    """Time listing and cancelling, while `count` requests are in progress."""

    def ids():
        return [request["id"] for request in owner.call("GET", "/requests").json()["data"]]

    owner.call("POST", "/models/load", model="llama")
    times = {"`GET /requests`": [], "`ps`": [], "`cancel`, of them all": []}
    for _ in range(CALLS):
        with contextlib.ExitStack() as connections:
            eventually(lambda: not ids())
            for _ in range(count):
                connections.enter_context(owner.server.leaving("/v1/completions", **ENDLESS))
            eventually(lambda: len(ids()) == count)
            listed = ids()
            times["`GET /requests`"].append(ms(ids))
            times["`ps`"].append(ms(owner.run, "ps"))
            times["`cancel`, of them all"].append(ms(owner.run, "cancel", *listed))
    return {name: statistics.median(taken) for name, taken in times.items()}


def measure(folder, hub, count, results):
    """Each group of times, under what its size means."""
    with serving(folder, hub, presets_and_keys(count)) as owner:
        edits = time_presets_and_keys(owner)
    with serving(folder, hub, "") as owner:
        return {
            f"{count} presets and {count} keys": edits,
            f"{results} results": time_search(owner, results),
            f"{count} requests in progress": time_requests(owner, count),
        }


def main():
    with tempfile.TemporaryDirectory() as scratch, Hub() as hub:
        folder = Path(scratch)
        config = checkpoints.FAMILIES["llama"]
        checkpoints.save(folder / "models" / "llama", config, checkpoints.random_weights(config))
        for n in range(REPOSITORIES):
            billions = n % 40 + 1
            hub.publish(f"org{n}/Qwen3-{billions}B-4bit", REPOSITORIES - n, gigabytes=billions / 2)
        small, large = measure(folder, hub, *SMALL), measure(folder, hub, *LARGE)
    print("| | small | large | large means, where small is one |\n|---|---|---|---|")
    for small_times, (meaning, large_times) in zip(small.values(), large.items(), strict=True):
        for name, taken in large_times.items():
            print(f"| {name} | {small_times[name]:.0f} | {taken:.0f} | {meaning} |")


if __name__ == "__main__":
    main()
