"""`mlxserve search`: list the Hub's MLX models, and whether each fits this machine."""

import argparse
from dataclasses import asdict

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, print_json, print_table
from mlxserve.hub.catalog.catalog import scan_known
from mlxserve.hub.search.found import DEFAULT_LIMIT, MAX_LIMIT, Found
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_HEADINGS = ("NAME", "TASK", "SIZE", "QUANTIZATION", "DOWNLOADS", "VERDICT", "NOTE")
_FIELDS = {"limit": "--limit", "query": "the search"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "query",
        nargs="+",
        metavar="WORD",
        help="parts of a model's id, or an Ollama name or a GGUF repository to find conversions of",
    )
    parser.add_argument(
        "-n",
        "--limit",
        type=int,
        default=DEFAULT_LIMIT,
        metavar="N",
        help=f"the most models to list, up to {MAX_LIMIT} (default: {DEFAULT_LIMIT})",
    )
    flags.add_json(parser)
    flags.add_settings(parser, ("memory_limit", "models_dir", "trust_remote_code", "log_level"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.hub.search.search import search

    settings, query = config.settings(), " ".join(arguments.query)
    try:
        results = search(query, arguments.limit, settings, settings.memory_bytes)
    except ServeError as error:
        raise ServeError(error.naming(_FIELDS.get(error.field or ""))) from error
    catalog = scan_known(config)
    on_disk = {found.id: catalog.find(found.id) is not None for found in results.models}
    if arguments.json:
        print_json([asdict(found) | {"on_disk": on_disk[found.id]} for found in results.models])
    elif results.models:
        print_table([_HEADINGS, *(_row(found, on_disk[found.id]) for found in results.models)])
        if results.has_more:
            note("There are more: add a word, or raise --limit")
    else:
        note(f"Hugging Face lists no MLX model for {query!r}: try fewer or shorter words")
    if results.warning:
        note(f"Warning: {results.warning}")


def _row(found: Found, is_on_disk: bool) -> list[object]:
    return [
        found.id,
        found.task,
        found.size_bytes and format_size(found.size_bytes),
        found.precision,
        f"{found.downloads:,}",
        f"{found.verdict}, on disk" if is_on_disk else found.verdict,
        found.problem.message if found.problem else found.unchecked,
    ]
