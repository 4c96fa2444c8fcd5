"""`mlxserve speak`: turn text into speech, and play it or write it to a file."""

import argparse

from mlxserve.cli import flags
from mlxserve.router.process import spawn
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("words", nargs="*", metavar="TEXT", help="(default: standard input)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write it here; - is standard output (default: play)"
    )
    formats = ("mp3", "opus", "aac", "flac", "wav", "pcm")
    parser.add_argument("--format", choices=formats, help="(default: by FILE's suffix; wav for -)")
    parser.add_argument("--voice", metavar="NAME", help="(default: the model's own)")
    parser.add_argument("--list-voices", action="store_true", help="print the model's voices")
    parser.add_argument("--speed", type=float, metavar="X", help="from 0.25 to 4 (default: 1)")
    parser.add_argument("--instructions", metavar="TEXT", help="how to speak, for Qwen3-TTS")
    # Not the `seed` setting, which is for chat models.
    parser.add_argument(
        "--seed", dest="sound_seed", type=int, metavar="N", help="makes the sound repeatable"
    )
    flags.add_no_server(parser)
    flags.add_settings(parser, ("models_dir", "port"), hidden=(*flags.LOCAL, "api_key"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    spawn.start_early(config.settings().log_level)
    from mlxserve.cli.commands.speak import command

    command.main(arguments, config)
