"""`mlxserve keys`: make, list and revoke the keys in the settings file."""

import argparse
import secrets

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, print_json, print_table
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.keys import HASH_PREFIX, hash_secret
from mlxserve.settings.sources import Config

# So that people, and scanners for leaked secrets, can tell what it is.
_PREFIX = "mlxserve-key-"
_RANDOM_BYTES = 24
_CHANGES = {
    "add": "Make a key for a person, and print it. It is shown only once.",
    "rotate": "Replace a person's key with a new one. Their cached and stored data stays.",
    "revoke": "Remove a person's key, and end their requests.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for action, summary in _CHANGES.items():
        change = flags.add_subcommand(actions, action, summary)
        change.add_argument("person", metavar="NAME", help="its name in the log and the metrics")
        flags.add_settings(change, ("port",))
    listing = flags.add_subcommand(actions, "list", "List the names that have a key.")
    flags.add_json(listing)
    flags.add_settings(listing, ())


def main(arguments: argparse.Namespace, config: Config) -> None:
    if arguments.action == "list":
        _list(config, arguments.json)
    else:
        _change(config, arguments.action, arguments.person)


def _list(config: Config, as_json: bool) -> None:
    rows = [(key.name, "secret" if key.is_plain else "hash") for key in config.keys or ()]
    if as_json:
        print_json([{"name": name, "stored_as": form} for name, form in rows])
    elif rows:
        print_table([("NAME", "STORED AS"), *rows])
    else:
        note("There are no keys: make one with `mlxserve keys add NAME`")


def _change(config: Config, action: str, name: str) -> None:
    from mlxserve.cli.running_server import apply_settings_now
    from mlxserve.settings.writer import write_key

    assert config.path
    if action == "revoke":
        write_key(config.path, name, None, exists=True)
        note(f"Removed the key of {name} from {config.path}")
        if len(config.keys or ()) == 1:
            note("Requests still need a key. To change that, delete [keys] and restart the server")
    else:
        secret = _PREFIX + secrets.token_hex(_RANDOM_BYTES)
        stored = HASH_PREFIX + hash_secret(secret.encode()).hex()
        write_key(config.path, name, stored, exists=action == "rotate")
        print(secret, flush=True)
        note(f"That is the key of {name}. Copy it now: {config.path} keeps only its hash")
        if config.keys is None and not config.settings().api_key:
            note("From now on, every request to the server needs a key")
    if not config.settings().named_keys:
        note("No server uses these keys while `named_keys` is off")
    try:
        is_applied = apply_settings_now(config)
    except ServeError as error:
        raise ServeError(f"the running server has not applied the file: {error}") from None
    if not is_applied:
        note("A server that is running with this file applies it within two seconds")
