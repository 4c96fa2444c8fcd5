"""`mlxserve launch`: run a coding agent, with a server that lasts as long as it does."""

import argparse

from mlxserve.cli import flags
from mlxserve.router.process import spawn
from mlxserve.settings.sources import Config

_SHOWN_SETTINGS = (
    "models_dir",
    "context_length",
    "reasoning_effort",
    "kv_bits",
    "draft_model",
    "memory_limit",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows `--` is passed on to the agent."
    parser.add_argument("agent", choices=("claude", "codex"))
    flags.add_model(parser)
    flags.add_settings(parser, _SHOWN_SETTINGS, hidden=flags.LOCAL)


def main(arguments: argparse.Namespace, config: Config) -> None:
    spawn.start_early(config.settings().log_level)
    from mlxserve.cli.commands.launch import command

    command.main(arguments, config)
