"""The arguments that several commands share. It imports no library, so that --help is quick."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlxserve.settings.declared import OPTIONS, describe_default, flag_name
from mlxserve.settings.sources import DEFAULT_FILE
from mlxserve.settings.types import SWITCH, ValueType

# The settings that find a running server.
ADDRESS = ("host", "port", "api_key")
# The settings that decide which models are found, and whether each can run.
CATALOG = ("models_dir", "memory_limit", "cache_dir", "task", "trust_remote_code")
# The settings that a command accepts if it loads a model itself.
LOCAL = tuple(name for name, option in OPTIONS.items() if not option.server_only)

_SETTINGS_HELP = "Each is also an MLXSERVE_* variable, and a key of the settings file."


def add_subcommand(
    commands: Any, name: str, summary: str, aliases: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Add a parser to the result of `add_subparsers`."""
    # An abbreviation that works today could become ambiguous in a later release.
    parser: argparse.ArgumentParser = commands.add_parser(
        name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
    )
    return parser


def add_model(parser: argparse.ArgumentParser, default: str = "the only one that fits") -> None:
    """Let a command name its model, as an argument or with -m.

    Any positional arguments after it must be called `words`.
    """
    meaning = f"a folder, a name that `list` shows, or a Hugging Face id (default: {default})"
    parser.add_argument("name", nargs="?", metavar="MODEL", help=meaning)
    parser.add_argument("-m", "--model", metavar="MODEL", help="another way to name the model")


def add_models(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Let a command name several models, as `names`. The `model` setting is never one of them."""
    parser.add_argument("names", nargs="*", action="extend", metavar="MODEL", help=meaning)
    parser.add_argument(
        "-m",
        "--model",
        dest="names",
        action="append",
        metavar="MODEL",
        help="another way to name one",
    )


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def add_no_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-server",
        dest="server",
        action="store_false",
        help="load a copy of the model, even if your server at --port has it",
    )


def add_settings(
    parser: argparse.ArgumentParser, shown: Iterable[str], hidden: Iterable[str] = ()
) -> None:
    """Give a command --config, and a flag for each of these settings. Call it last.

    Its --help leaves out the `hidden` ones. Where the command has a flag of its own with a
    setting's name, that flag stays.
    """
    shown, hidden = list(shown), list(hidden)
    description = _SETTINGS_HELP
    if hidden:
        description += " A model's other settings work too: `mlxserve serve --help` lists them."
    group = parser.add_argument_group("settings", description)
    group.add_argument("--config", metavar="FILE", help=f"the settings file ({DEFAULT_FILE})")
    for name in [*shown, *hidden]:
        if flag_name(name) not in parser._option_string_actions:
            _add_setting(group, name, is_shown=name in shown)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    """Give a command that starts a server its model and every setting."""
    add_model(parser, default="every model on disk")
    add_settings(parser, [name for name, option in OPTIONS.items() if not option.per_model])
    group = parser.add_argument_group(
        "model settings", "These apply to every model. In the settings file, each can have its own."
    )
    for name, option in OPTIONS.items():
        if option.per_model:
            _add_setting(group, name, is_shown=True)


def _add_setting(group: argparse._ActionsContainer, name: str, is_shown: bool) -> None:
    """Add a setting's flag. Its value is left as text, for `load_config` to parse."""
    option, flag = OPTIONS[name], flag_name(name)
    meaning = _help_for(name) if is_shown else argparse.SUPPRESS
    if option.type is SWITCH:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    else:
        action = "append" if option.repeatable else "store"
        group.add_argument(flag, action=action, metavar=option.type.placeholder, help=meaning)


def _help_for(name: str) -> str:
    meaning, default = OPTIONS[name].help, describe_default(name)
    if default:
        meaning += f" (default: {default})"
    return meaning.replace("%", "%%")


def parsed_as(value_type: ValueType) -> Callable[[str], Any]:
    """An argparse `type` whose error says which values are valid."""

    def parse(text: str) -> Any:
        try:
            return value_type.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return parse


def typed_flags(
    arguments: argparse.Namespace,
    omit: str,
    rewrite: Callable[[str, str], str] = lambda name, value: value,
) -> list[str]:
    """Turn the settings that were typed back into flags, for a server that a command starts.

    The setting `omit` is left out, and `rewrite` may change each value.
    """
    flags = []
    for name in ("config", *OPTIONS):
        value = getattr(arguments, name, None)
        if value is None or name == omit:
            continue
        if isinstance(value, bool):
            flags.append(flag_name(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else [value]
            flags += [f"{flag_name(name)}={rewrite(name, item)}" for item in values]
    return flags
