"""Results as JSON, or as a table."""

import os
import platform
import statistics
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from mlxserve.bench.workloads import Figure, Workloads


def summarise(workloads: Workloads, memory: dict[str, int | None]) -> dict[str, Any]:
    """Return one server's figures and token counts, as JSON."""
    figures = list(workloads.figures.values())
    figures += [Figure(name, "MB", [size / 2**20]) for name, size in memory.items() if size]
    lengths = {"prompt_tokens": workloads.prompt_tokens, "reply_tokens": workloads.reply_tokens}
    return {key: round(statistics.mean(counts)) for key, counts in lengths.items() if counts} | {
        "figures": {
            figure.name: {"unit": figure.unit, "median": figure.median, "runs": figure.runs}
            for figure in figures
        },
    }


def machine() -> str:
    """Describe the hardware, the system and MLX's version in one line."""
    return (
        f"{_processor()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, "
        f"{platform.system()} {platform.mac_ver()[0] or platform.machine()}, mlx {version('mlx')}"
    )


def _processor() -> str:
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def table(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """The headings and rows: a column for each server, and our lead over the best peer."""
    summaries = list(results.values())
    has_peers = len(summaries) > 1
    headings = ["", *results, *["lead"] * has_peers]
    rows = [headings]
    for name, figure in summaries[0]["figures"].items():
        row = [summary["figures"].get(name) for summary in summaries]
        ratio = [_lead(row)] if has_peers and all(row) and figure["unit"] != "tokens" else []
        rows.append([f"{name} ({figure['unit']})", *map(_cell, row), *ratio])
    for key, label in (("prompt_tokens", "long prompt"), ("reply_tokens", "mean reply")):
        if key in summaries[0]:
            rows.append([f"{label} (tokens)", *(str(summary[key]) for summary in summaries)])
    return [row + [""] * (len(headings) - len(row)) for row in rows]


def _lead(row: list[dict[str, Any]]) -> str:
    """Return how many times better our median is than the best peer's."""
    own, *peers = (figure["median"] for figure in row)
    less_is_better = row[0]["unit"] in ("s", "MB")
    dividend, divisor = (min(peers), own) if less_is_better else (own, max(peers))
    return f"{dividend / divisor:.2f}" if divisor else ""


def _cell(figure: dict[str, Any] | None) -> str:
    """Format a figure's median, and its range if there were several runs."""
    if figure is None:
        return ""
    runs = figure["runs"]
    spread = f" ({_number(min(runs))} to {_number(max(runs))})" if len(runs) > 1 else ""
    return _number(figure["median"]) + spread


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
