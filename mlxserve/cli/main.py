"""Parses the command line. A command's module is imported only to run it, so --help is quick."""

import argparse
import functools
import importlib
import logging
import os
import sys
from collections.abc import Iterable
from typing import NoReturn

from mlxserve import __version__
from mlxserve.core.config import DEFAULT_FILE, load_config
from mlxserve.core.errors import ServeError, describe
from mlxserve.core.options import integer
from mlxserve.core.settings import OPTIONS, Settings, flag_name
from mlxserve.core.units import format_size
from mlxserve.router import spawn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mlxserve", description="An inference server for Apple Silicon, on MLX.")
    parser.add_argument("--version", action="version", version=f"mlxserve {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation that works today could become ambiguous in a later release.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "Serve one model, or folders of them, over HTTP.")

    run = command("run", "Answer one prompt.")
    run.add_argument("-p", "--prompt", help="the question (default: standard input)")
    for kind in ("image", "video", "audio"):
        run.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            type=functools.partial(_tagged, kind),
            metavar="FILE",
            help="a file or URL to put ahead of the question; may be repeated",
        )
    run.add_argument("--system", metavar="TEXT", help="a system prompt")
    run.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    run.add_argument("-n", "--max-tokens", type=int, metavar="N", help="the longest reply")
    run.add_argument("--temp", type=float, metavar="T", help="the temperature; 0 is greedy")
    run.add_argument("--seed", type=int, metavar="N", help="makes a sampled reply repeatable")
    run.add_argument("--json", action="store_true", help="print the completion object")

    transcribe = command("transcribe", "Turn recordings, or live sound, into text.")
    transcribe.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a file or URL; - is raw 16 kHz PCM on standard input",
    )
    formats = ("text", "json", "verbose_json", "srt", "vtt")
    transcribe.add_argument("--format", choices=formats, default="text", help="(default: text)")
    transcribe.add_argument("-o", "--output-dir", metavar="DIR", help="write a file for each, here")
    transcribe.add_argument("--language", metavar="CODE", help="(default: detect it)")
    transcribe.add_argument("-p", "--prompt", help="words to expect, or a style to follow")
    transcribe.add_argument("--temp", type=float, metavar="T", help="the temperature")
    transcribe.add_argument("--translate", action="store_true", help="translate into English")
    transcribe.add_argument("--words", action="store_true", help="time each word, in verbose_json")

    launch = command("launch", "Start a coding agent on a local model.")
    launch.add_argument("agent", choices=("claude", "codex"))
    launch.epilog = "Whatever follows `--` is passed on to the agent."

    cache = command("cache", "Show or empty the prompts that are cached on disk.")
    cache.add_argument("action", choices=("info", "clear"))
    _add_settings(cache, ("cache_dir", "disk_cache_size"))

    bench = command("bench", "Measure a server as its clients see it.")
    bench.add_argument("--url", help="an OpenAI-compatible server (default: start our own)")
    bench.add_argument("--pid", type=_count, help="that server's process, to measure its memory")
    bench.add_argument(
        "--streams", type=_counts, default="1,4,16", metavar="N,N", help="(default: %(default)s)"
    )
    for flag, default, meaning in [
        ("--prompt-tokens", 1000, "the long prompt's rough length"),
        ("--reply-tokens", 128, "each reply's length"),
        ("--repeats", 3, "how many runs each median is taken from"),
    ]:
        text = f"{meaning} (default: {default})"
        bench.add_argument(flag, type=_count, default=default, metavar="N", help=text)
    bench.add_argument(
        "--pictures", type=_count, default=0, metavar="N", help="also time a prompt of N pictures"
    )
    bench.add_argument(
        "--workloads",
        default="prompt,streams,copy,pause",
        metavar="NAME,NAME",
        help="also: sampled, start, grammar, grpc, embed (default: %(default)s)",
    )
    bench.add_argument("--peers", action="store_true", help="race mlx_lm.server and mlx_vlm.server")
    bench.add_argument(
        "--agents", choices=("short", "long"), help="measure only how agents' turns are cached"
    )
    bench.add_argument("--json", action="store_true", help="print JSON, not a table")

    for each in (serve, run, transcribe, launch, bench):
        _add_settings(
            each,
            [name for name, option in OPTIONS.items() if each is serve or not option.server_only],
        )
    return parser


def _tagged(kind: str, location: str) -> tuple[str, str]:
    return kind, location


def _count(text: str) -> int:
    try:
        return integer(1)(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None


def _counts(text: str) -> list[int]:
    return [_count(each) for each in text.split(",")]


def _add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also an MLXSERVE_* variable, and a key of the settings file."
    )
    group.add_argument("--config", metavar="FILE", help=f"the settings file ({DEFAULT_FILE})")
    for name in names:
        option = OPTIONS[name]
        flags = [*filter(None, [option.short]), flag_name(name)]
        default = getattr(Settings(), name)
        default = format_size(default) if default and option.metavar == "SIZE" else default
        text = option.help.replace("%", "%%") + (f" (default: {default})" if default else "")
        if option.metavar is None:
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        else:
            action = "append" if option.repeatable else "store"
            group.add_argument(*flags, action=action, metavar=option.metavar, help=text)


def main() -> NoReturn:
    try:
        words = sys.argv[1:]
        end = words.index("--") if words[:1] == ["launch"] and "--" in words else len(words)
        arguments = build_parser().parse_args(words[:end])
        arguments.passed_on = words[end + 1 :]
        config = load_config(vars(arguments), os.environ)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("mlxserve").setLevel(config.settings().log_level.upper())
        if arguments.command in ("serve", "run", "transcribe", "launch"):
            spawn.start_early(config.settings().log_level)
        importlib.import_module(f"mlxserve.cli.{arguments.command}").main(arguments, config)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not flush again at exit.
        os._exit(141)
    except Exception as error:
        if not isinstance(error, ServeError):
            logging.getLogger(__name__).debug("the command failed", exc_info=True)
        _fail(describe(error), 1)
    spawn.end_unused()
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"mlxserve: {message}", file=sys.stderr, flush=True)
    spawn.end_unused()
    # Not sys.exit, which would wait for the threads of an interrupted download.
    os._exit(status)
