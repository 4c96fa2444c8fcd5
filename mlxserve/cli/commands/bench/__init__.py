"""`mlxserve bench`: measure our server, its peers, or a server that is already running."""

import argparse
from pathlib import Path

from mlxserve.cli import flags
from mlxserve.settings.sources import Config
from mlxserve.settings.types import COUNT

_SHOWN_SETTINGS = ("models_dir", "speculation", "draft_model", "kv_bits", "max_batch", "dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--url", help="an OpenAI-compatible server (default: start our own)")
    parser.add_argument(
        "--pid", type=flags.parsed_as(COUNT), help="that server's process, to measure its memory"
    )
    parser.add_argument(
        "--streams", type=_counts, default="1,4,16", metavar="N,N", help="(default: %(default)s)"
    )
    for flag, default, meaning in [
        ("--prompt-tokens", 1000, "the long prompt's rough length"),
        ("--reply-tokens", 128, "each reply's length"),
        ("--repeats", 3, "how many runs each median is taken from"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(
            flag, type=flags.parsed_as(COUNT), default=default, metavar="N", help=text
        )
    parser.add_argument(
        "--pictures",
        type=flags.parsed_as(COUNT),
        default=0,
        metavar="N",
        help="also time a prompt of N pictures",
    )
    parser.add_argument(
        "--workloads",
        metavar="NAME,NAME",
        help="what to measure; an unknown name lists them all (default: the usual ones)",
    )
    parser.add_argument(
        "--clips", type=Path, metavar="DIR", help="keep the clips that `video` makes here"
    )
    parser.add_argument(
        "--peers", action="store_true", help="race mlx_lm.server and mlx_vlm.server"
    )
    parser.add_argument(
        "--against",
        metavar="FLAGS",
        help="race a second mlxserve with these flags too, as in --against=--no-speculation",
    )
    parser.add_argument(
        "--agents", choices=("short", "long"), help="measure only how agents' turns are cached"
    )
    flags.add_json(parser)
    flags.add_settings(parser, _SHOWN_SETTINGS, hidden=flags.LOCAL)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.commands.bench import command

    command.main(arguments, config)


def _counts(text: str) -> list[int]:
    return [flags.parsed_as(COUNT)(item) for item in text.split(",")]
