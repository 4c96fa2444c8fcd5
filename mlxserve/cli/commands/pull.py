"""`mlxserve pull`: download models, or update them."""

import argparse
import contextlib

from mlxserve.cli import flags
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.catalog import scan_known, scan_served
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.repository import hub_cache
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.hub.names import SUGGESTED_MODEL, ForeignNameError, require_hub_id
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_models(parser, "an id, ID@REVISION, its page's address, or an Ollama name")
    parser.add_argument("--force", action="store_true", help="even if the model cannot run")
    parser.add_argument(
        "--no-drafter", action="store_true", help="without the drafter that would speed it up"
    )
    flags.add_settings(parser, (*flags.CATALOG, "log_level"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.download import pull

    if not arguments.names:
        raise ServeError(f"name a model to download, such as {SUGGESTED_MODEL}")
    # All are settled first, so that no typo or question in the last name shows an hour later.
    repositories = [_repository(name, config) for name in arguments.names]

    def fetch(name: str) -> Entry:
        return pull(name, config.settings([name]), arguments.force, not arguments.no_drafter)

    pulled = set()
    for name in repositories:
        try:
            entry = fetch(name)
        except ForeignNameError as refusal:
            # Only its files showed that it is GGUF.
            entry = fetch(_chosen(refusal, config))
        pulled.add(entry.path)
    if pulled - {entry.path for entry in scan_served(config).entries}:
        note(f"-m finds it. For `list` and `serve` to see it, add {hub_cache()} to --models-dir")


def _repository(name: str, config: Config) -> str:
    """The id to pull for a name. One that means a model here updates that, and offers no other."""
    from mlxserve.cli.resolve import follow_alias

    with contextlib.suppress(ForeignNameError):
        return require_hub_id(name)
    catalog = with_variants(scan_known(config), config)
    catalog.refuse_unserved_preset(name)
    target = follow_alias(name, config.settings())
    entry = catalog.find(name) or catalog.find(target) or catalog.guess(target)
    if entry:
        target = entry.base.id
        if not any(location.in_hub for location in catalog.locations_named(target)):
            raise ServeError(f"{name} is already here, in {entry.path}, which no pull updates")
    try:
        return require_hub_id(target)
    except ForeignNameError as refusal:
        return _chosen(refusal, config)


def _chosen(refusal: ForeignNameError, config: Config) -> str:
    from mlxserve.cli.offers import choose_conversion

    return choose_conversion(refusal, config.settings())
