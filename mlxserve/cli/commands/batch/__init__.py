"""`mlxserve batch`: run a file in the format of OpenAI's Batch API."""

import argparse

from mlxserve.cli import flags
from mlxserve.settings.sources import Config

_SHOWN_SETTINGS = (
    "models_dir",
    "max_batch",
    "context_length",
    "temperature",
    "max_tokens",
    "system_prompt",
    "thinking",
    "video_dir_allowlist",
    "allow_private_urls",
    "port",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, default="the one that each request names")
    parser.add_argument(
        "words", nargs=1, metavar="FILE", help="a request on each line; - is standard input"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write the results here, and resume from them (default: NAME.results.jsonl)",
    )
    flags.add_no_server(parser)
    flags.add_settings(parser, _SHOWN_SETTINGS, hidden=(*flags.LOCAL, "api_key"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.commands.batch import command

    command.main(arguments, config)
