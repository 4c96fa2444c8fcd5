"""`mlxserve transcribe`: turn recordings, or live audio on standard input, into text."""

import argparse

from mlxserve.cli import flags
from mlxserve.router.process import spawn
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "words",
        nargs="+",
        metavar="FILE",
        help="a file or URL; - is raw 16 kHz PCM on standard input",
    )
    formats = ("text", "json", "verbose_json", "diarized_json", "srt", "vtt")
    parser.add_argument("--format", choices=formats, default="text", help="(default: text)")
    parser.add_argument("-o", "--output-dir", metavar="DIR", help="write a file for each, here")
    parser.add_argument("--language", metavar="CODE", help="(default: detect it)")
    parser.add_argument("--languages", metavar="CODE,CODE", help="detect only among these")
    parser.add_argument(
        "--keyword", action="append", metavar="TEXT", help="a word or phrase to expect; repeatable"
    )
    parser.add_argument("--track", type=int, metavar="N", help="hear only this audio track")
    parser.add_argument("-p", "--prompt", help="words to expect, or a style to follow")
    parser.add_argument(
        "--temp", "--temperature", type=float, metavar="T", help="from 0 to 1 (default: 0)"
    )
    parser.add_argument("--translate", action="store_true", help="translate into English")
    parser.add_argument(
        "--words", dest="time_words", action="store_true", help="time each word, in verbose_json"
    )
    parser.add_argument("--diarize", action="store_true", help="say who spoke")
    parser.add_argument(
        "--speaker",
        action="append",
        metavar="NAME",
        help="say who spoke, with this name for the next channel or voice; repeatable",
    )
    parser.add_argument(
        "--diarization-model", metavar="MODEL", help="say who spoke by this model, not by channel"
    )
    flags.add_no_server(parser)
    flags.add_settings(parser, ("models_dir", "port"), hidden=(*flags.LOCAL, "api_key"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    spawn.start_early(config.settings().log_level)
    from mlxserve.cli.commands.transcribe import command

    command.main(arguments, config)
