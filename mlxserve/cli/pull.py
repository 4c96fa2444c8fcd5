"""`mlxserve pull`."""

import argparse

from mlxserve.cli import library, wanted
from mlxserve.cli.download import download
from mlxserve.cli.terminal import note
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.hub.catalog import hub_cache


def main(arguments: argparse.Namespace, config: Config) -> None:
    # A slip in the last name should not come to light an hour later.
    repositories = [_repository(name) for name in arguments.names]
    pulled = {download(name, config.settings([name])).path for name in repositories}
    if pulled - {entry.path for entry in library.served(config.settings()).entries}:
        note(f"-m finds it. For `list` and `serve` to see it, add {hub_cache()} to --models-dir")


def _repository(name: str) -> str:
    if (repository := wanted.hub_id(name)) is None or name.endswith(".gguf"):
        raise ServeError(wanted.not_an_id(name))
    return repository
