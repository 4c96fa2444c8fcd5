"""What a workload is given: the sizes to use, one server to measure, and a place for figures."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.bench.client import Client
from mlxserve.bench.servers import ServerProcess

LONG_TOKENS = 16_000
VIDEO_SECONDS = 600


@dataclass(frozen=True)
class BenchPlan:
    """Which workloads to run, and at what sizes."""

    workloads: list[str]
    streams: list[int]
    prompt_tokens: int
    reply_tokens: int
    repeats: int = 1
    pictures: int = 1
    agents: str = "short"
    long_tokens: int = LONG_TOKENS
    video_seconds: int = VIDEO_SECONDS
    clips_folder: Path | None = None


@dataclass
class Figure:
    """One measured quantity, with its value in each run."""

    unit: str
    runs: list[float]


@dataclass
class Contestant:
    """A server under test, with what has been measured on it."""

    name: str
    client: Client
    # None for a server that was already running.
    server: ServerProcess | None = None
    # That one's process, if the user named it.
    given_pid: int | None = None
    # A second server, not yet started, which offers the model by --models-dir.
    router: ServerProcess | None = None
    figures: dict[str, Figure] = field(default_factory=dict)
    # The lengths as the server counted them: not every server honours `ignore_eos`.
    prompt_tokens: list[int] = field(default_factory=list)
    reply_tokens: list[int] = field(default_factory=list)
    # The texts of the replies that rivals should agree on.
    replies: list[str] = field(default_factory=list)

    def pid(self) -> int | None:
        if self.server:
            return self.server.pid
        return self.given_pid


@dataclass(frozen=True)
class Trial:
    """One run of one workload on one server. Rivals' trials differ only in `contestant`."""

    contestant: Contestant
    plan: BenchPlan
    # New for each run, so that only a request that is meant to hit the prefix cache does.
    rng: random.Random
    # Counted from 0.
    run: int = 0
    # One of the plan's numbers of streams, for a workload that runs once for each.
    streams: int = 1
    # The same for every run.
    seed: int = 0
    # The first server's, so that its rivals get the same prompts.
    context_length: int | None = None

    @property
    def client(self) -> Client:
        return self.contestant.client

    @property
    def server(self) -> ServerProcess:
        """The server's process, for a workload that `needs_own_server`."""
        assert self.contestant.server
        return self.contestant.server

    def record(self, name: str, unit: str, value: float) -> None:
        self.contestant.figures.setdefault(name, Figure(unit, [])).runs.append(value)

    def take(self, texts: Sequence[str], count: int = 1) -> list[str]:
        """Return this run's texts from a list, where each run goes on from the one before."""
        start = self.run * count
        return [texts[index % len(texts)] for index in range(start, start + count)]
