"""Offers the MLX conversions of an Ollama name or a GGUF repository, and asks which to download."""

import sys

from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.catalog import known_folders, scan
from mlxserve.hub.names import ForeignNameError
from mlxserve.hub.search.found import offers_error
from mlxserve.hub.search.search import offers
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings


def choose_conversion(refusal: ForeignNameError, settings: Settings) -> str:
    """The id that the user picks. With no terminal, the error lists the ids instead."""
    offered = offers(refusal, settings, settings.memory_bytes)
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise offers_error(refusal, offered)
    catalog = scan(known_folders(settings))
    note(f"{refusal.cause}. These MLX models match it:")
    choices = {}
    for number, found in enumerate(offered, 1):
        note(f"  {number}. {found.summary}{', on disk' if catalog.find(found.id) else ''}")
        choices[str(number)] = found.id
    choices["y"] = choices["yes"] = offered[0].id
    question = "Download it? [y/N] "
    if len(offered) > 1:
        question = f"Download which? [1-{len(offered)}, or Enter for none] "
    while True:
        print(question, end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline().strip().lower()
        if answer in choices:
            return choices[answer]
        if answer in ("", "n", "no", "q"):
            raise ServeError("nothing was downloaded")
