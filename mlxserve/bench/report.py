"""Results as JSON, or as a table."""

import os
import platform
import statistics
from importlib.metadata import version
from typing import Any

import psutil

from mlxserve.bench.trial import Contestant
from mlxserve.system.machine import chip

_LESS_IS_BETTER = ("s", "ms", "MB", "ppl")


def summarise(contestant: Contestant) -> dict[str, Any]:
    """Return one server's token counts and figures, as JSON."""
    summary: dict[str, Any] = {}
    if contestant.prompt_tokens:
        summary["prompt_tokens"] = round(statistics.mean(contestant.prompt_tokens))
    if contestant.reply_tokens:
        summary["reply_tokens"] = round(statistics.mean(contestant.reply_tokens))
    summary["figures"] = {
        name: {"unit": figure.unit, "median": statistics.median(figure.runs), "runs": figure.runs}
        for name, figure in contestant.figures.items()
    }
    return summary


def machine() -> str:
    """Describe the hardware, the system and MLX's version in one line."""
    return (
        f"{chip()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, "
        f"{platform.system()} {platform.mac_ver()[0] or platform.machine()}, mlx {version('mlx')}"
    )


def table(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """The headings and rows: a column for each server, and our lead over the best peer."""
    summaries = list(results.values())
    has_peers = len(summaries) > 1
    headings = ["", *results]
    if has_peers:
        headings.append("lead")
    rows = [headings]
    for name, figure in summaries[0]["figures"].items():
        figures = [summary["figures"].get(name) for summary in summaries]
        row = [f"{name} ({figure['unit']})", *map(_cell, figures)]
        if has_peers and all(figures) and figure["unit"] not in ("tokens", "% of replies"):
            row.append(_lead(figures))
        rows.append(row)
    for key, label in (("prompt_tokens", "long prompt"), ("reply_tokens", "mean reply")):
        if key in summaries[0]:
            rows.append([f"{label} (tokens)", *(str(summary[key]) for summary in summaries)])
    return [row + [""] * (len(headings) - len(row)) for row in rows]


def _lead(row: list[dict[str, Any]]) -> str:
    """Return how many times better our median is than the best peer's."""
    own, *peers = (figure["median"] for figure in row)
    if row[0]["unit"] in _LESS_IS_BETTER:
        dividend, divisor = min(peers), own
    else:
        dividend, divisor = own, max(peers)
    if divisor == 0:
        return ""
    return f"{dividend / divisor:.2f}"


def _cell(figure: dict[str, Any] | None) -> str:
    """Format a figure's median, and its range if there were several runs."""
    if figure is None:
        return ""
    runs = figure["runs"]
    median = _number(figure["median"])
    if len(runs) == 1:
        return median
    return f"{median} ({_number(min(runs))} to {_number(max(runs))})"


def _number(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.3g}"
