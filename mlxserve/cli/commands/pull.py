"""`mlxserve pull`: download models, or update them."""

import argparse

from mlxserve.cli import flags
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.catalog import scan_served
from mlxserve.hub.catalog.repository import hub_cache
from mlxserve.hub.names import SUGGESTED_MODEL, require_hub_id
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_models(parser, "an id, ID@REVISION, or its page's address")
    parser.add_argument("--force", action="store_true", help="even if the model cannot run")
    parser.add_argument(
        "--no-drafter", action="store_true", help="without the drafter that would speed it up"
    )
    flags.add_settings(parser, (*flags.CATALOG, "log_level"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.download import pull

    if not arguments.names:
        raise ServeError(f"name a model to download, such as {SUGGESTED_MODEL}")
    # All are checked first, so that a typo in the last name does not show an hour later.
    repositories = [require_hub_id(name) for name in arguments.names]
    pulled = set()
    for name in repositories:
        entry = pull(name, config.settings([name]), arguments.force, not arguments.no_drafter)
        pulled.add(entry.path)
    if pulled - {entry.path for entry in scan_served(config).entries}:
        note(f"-m finds it. For `list` and `serve` to see it, add {hub_cache()} to --models-dir")
