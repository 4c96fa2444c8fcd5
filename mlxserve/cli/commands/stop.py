"""`mlxserve stop`: unload models from a running server's memory."""

import argparse
from pathlib import Path

from mlxserve.cli import flags
from mlxserve.cli.terminal import one_line
from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_models(parser, "a name that `ps` shows")
    parser.add_argument("--all", action="store_true", help="unload every model")
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer, in_memory

    if bool(arguments.names) == arguments.all:
        raise ServeError("either name the models to unload, or pass --all")
    server = RunningServer(config.settings())
    models = server.models()
    loaded = [model["id"] for model in in_memory(models)]
    # Names are looked up here, since a server of one model answers to any name, even a typo.
    catalog = Catalog(
        [
            Entry(model["id"], Checkpoint(Path(), task=model["task"]), model["aliases"])
            for model in models
        ]
    )
    served_by = {model["id"]: model.get("served_by") or model["id"] for model in models}
    names = [served_by[catalog.require(name).id] for name in arguments.names] or loaded
    for name in dict.fromkeys(names):
        if name in loaded:
            server.unload(name)
            print(one_line(f"Unloaded {name}"))
        else:
            print(one_line(f"{name} was not loaded"))
    if not names:
        print("No model was loaded")
