"""Parses a command line. Each command declares its own arguments: see `commands/`."""

import argparse
from collections.abc import Container
from typing import NoReturn

from mlxserve import __version__
from mlxserve.cli.commands import ALIASES, SUMMARIES, import_command
from mlxserve.cli.flags import add_subcommand


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def build_parser(only: Container[str] | None = None) -> argparse.ArgumentParser:
    """The parser of every command. With `only`, the others are listed but not imported."""
    parser = _Parser(prog="mlxserve", description="An inference server for Apple Silicon, on MLX.")
    parser.add_argument("--version", action="version", version=f"mlxserve {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    parser.set_defaults(command="start", command_parser=parser)
    for name, summary in SUMMARIES.items():
        aliases = ALIASES.get(name, [])
        command = add_subcommand(commands, name, summary, aliases)
        command.set_defaults(command=name, command_parser=command)
        if only is None or any(spelling in only for spelling in (name, *aliases)):
            import_command(name).add_arguments(command)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """Parse the words after `mlxserve`. A mistake prints one line and exits."""
    passed_on = []
    if words[:1] == ["launch"] and "--" in words:
        end = words.index("--")
        words, passed_on = words[:end], words[end + 1 :]
    arguments, left_over = build_parser(only=words[:1]).parse_known_args(words)
    arguments.passed_on = passed_on
    # argparse also leaves a positional argument over, if a flag separates it from the one before.
    has_unknown_flag = any(
        word.startswith("-") and word != "-" and " " not in word for word in left_over
    )
    if "name" in arguments and not has_unknown_flag:
        left_over = _take_positionals(arguments, left_over)
    if left_over:
        arguments.command_parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    return arguments


def _take_positionals(arguments: argparse.Namespace, left_over: list[str]) -> list[str]:
    """Read the positional arguments of a command that takes a model. Returns any too many."""
    named = [] if arguments.name is None else [arguments.name]
    if "words" in arguments:
        # Only the command can tell a model from a prompt or a file: see `resolve.split_model`.
        arguments.words = [*named, *arguments.words, *left_over]
        return []
    words = [*named, *left_over]
    if words and arguments.model is None:
        arguments.model = words.pop(0)
    return words
