"""`mlxserve` with no arguments: the shortest way to a first answer, for this machine."""

import argparse
import shlex

from mlxserve.cli.terminal import one_line
from mlxserve.hub.catalog.catalog import scan_served
from mlxserve.hub.catalog.suggestions import suggestions
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def main(arguments: argparse.Namespace, config: Config) -> None:
    memory = config.settings().memory_bytes
    entries = scan_served(config).entries
    ready = [
        entry
        for entry in entries
        if entry.task == "chat" and not entry.problem(entry.settings(config), memory)
    ]
    suggested = [model for model in suggestions(memory) if model.task == "chat"]
    steps = {
        "Chat in your browser, and download models there": "serve --open",
        "Or, if the server is already running": "open",
    }
    if ready:
        newest = max(ready, key=lambda entry: entry.created)
        steps["Chat in this terminal"] = shlex.join(["run", newest.id])
    elif suggested:
        size = format_size(suggested[0].size_bytes)
        steps[f"Chat in this terminal, after a download of about {size}"] = f"run {suggested[0].id}"
    if entries:
        steps[f"List your {len(entries)} model(s)"] = "list"
    steps["See every command"] = "--help"
    greeting = "mlxserve runs language models on this computer."
    if not entries:
        greeting += " You have none yet."
    print(greeting)
    for purpose, words in steps.items():
        print(f"\n{purpose}:\n  mlxserve {one_line(words)}")
