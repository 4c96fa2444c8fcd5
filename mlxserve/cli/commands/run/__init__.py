"""`mlxserve run`: answer one prompt or start a chat."""

import argparse
import functools

from mlxserve.cli import flags
from mlxserve.protocol.clock import CLOCK_FORMS, parse_clock
from mlxserve.router.process import spawn
from mlxserve.settings.sources import Config

_SHOWN_SETTINGS = (
    "models_dir",
    "adapter",
    "context_length",
    "reasoning_effort",
    "fps",
    "video_max_frames",
    "kv_bits",
    "draft_model",
    "trust_remote_code",
    "port",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("words", nargs="*", metavar="PROMPT", help="the same as -p")
    parser.add_argument("-p", "--prompt", help="the question, after any piped text (default: chat)")
    for kind in ("image", "video", "audio"):
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            type=functools.partial(_tagged, kind),
            metavar="FILE",
            help="a file or URL to put ahead of the question; may be repeated",
        )
    parser.add_argument(
        "--file",
        dest="media",
        action="append",
        type=functools.partial(_tagged, "document"),
        metavar="FILE",
        help="the same, for a PDF or a text file",
    )
    for name, where in (("start", "from"), ("end", "up to")):
        parser.add_argument(
            f"--{name}",
            type=_time,
            metavar="TIME",
            help=f"take each --video and --audio {where} here, in seconds or as 10:05",
        )
    parser.add_argument(
        "--sound",
        action=argparse.BooleanOptionalAction,
        help="whether a clip's speech is transcribed (default: if a speech model is on disk)",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    # These three are the request's own, and not the settings, so a running server's may differ.
    parser.add_argument(
        "-n", "--max-tokens", dest="reply_limit", type=int, metavar="N", help="the longest reply"
    )
    parser.add_argument(
        "--temp", "--temperature", type=float, metavar="T", help="0 is greedy, and 100 the most"
    )
    parser.add_argument(
        "--seed", dest="reply_seed", type=int, metavar="N", help="makes a sampled reply repeatable"
    )
    parser.add_argument("--json", action="store_true", help="print the completion object")
    parser.add_argument(
        "--format", metavar="json|FILE", help="answer in JSON, or as the JSON schema in FILE says"
    )
    parser.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="whether a model that can reason does so first (default: its own choice)",
    )
    parser.add_argument(
        "--no-history",
        dest="history",
        action="store_false",
        help="do not keep the lines that are typed in this chat",
    )
    flags.add_no_server(parser)
    flags.add_settings(parser, _SHOWN_SETTINGS, hidden=(*flags.LOCAL, "api_key"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    spawn.start_early(config.settings().log_level)
    from mlxserve.cli.commands.run import command

    command.main(arguments, config)


def _time(text: str) -> float:
    seconds = parse_clock(text)
    if seconds is None:
        raise argparse.ArgumentTypeError(f"expected {CLOCK_FORMS}")
    return seconds


def _tagged(kind: str, location: str) -> tuple[str, str]:
    return kind, location
