"""The report of `mlxserve verify`, which the process that holds the model sends to the command."""

from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    """The outcome of one check."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    # What shows that its path ran, or else why it was skipped or could not finish.
    detail: str
    # Differences in log-probability: the mean over its worst reply, and the largest of all.
    error: float | None = None
    largest: float | None = None


class Speed(Struct, frozen=True):
    """Tokens per second on one workload."""

    workload: str
    engine: float
    library: float | None = None


class Verification(Struct, kw_only=True, tag=True):
    """What was verified, and the results so far."""

    device: str
    on_gpu: bool
    # The library whose loop is the reference.
    library: str
    number_type: str
    # The engine's fast paths, each with None or the reason that it is not in use.
    fast_paths: dict[str, str | None]
    # The optimizations that the engine runs with, and the reference without.
    optimizations: dict[str, str] = {}
    # The library's error against itself, when it takes a prompt in chunks of another size.
    noise: float
    # The most that a check's `error` may be.
    tolerance: float
    checks: list[CheckResult] = []
    speeds: list[Speed] = []
    peak_memory_bytes: int = 0
