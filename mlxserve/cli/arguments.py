"""Declares every command's arguments. It imports no library, so that --help is quick."""

import argparse
import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from mlxserve import __version__
from mlxserve.settings.declared import OPTIONS, describe_default, flag_name
from mlxserve.settings.sources import DEFAULT_FILE
from mlxserve.settings.types import COUNT, POSITIVE_DURATION, SWITCH

Parser = argparse.ArgumentParser

# The settings of the commands that load a model themselves, with no server.
_LOCAL_SETTINGS = [name for name, option in OPTIONS.items() if not option.server_only]
# What decides which models are found, and whether each can run.
_VERDICT_SETTINGS = ("models_dir", "memory_limit", "cache_dir", "task", "trust_remote_code")
_TRAINING_SETTINGS = (
    "model",
    "models_dir",
    "cache_dir",
    "memory_limit",
    "wired_limit",
    "dtype",
    "kv_bits",
    "trust_remote_code",
    "log_level",
)
_ADDRESS_SETTINGS = ("host", "port", "api_key")


class _Parser(Parser):
    """A parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def parse(words: list[str]) -> argparse.Namespace:
    """Parse a command line, including `launch`'s `--` and `run`'s positional arguments."""
    parser = build_parser()
    end = words.index("--") if words[:1] == ["launch"] and "--" in words else len(words)
    arguments, extra = parser.parse_known_args(words[:end])
    arguments.passed_on = words[end + 1 :]
    if arguments.command == "run":
        # argparse misses a second optional positional if a flag comes after the first.
        bare = [word for word in extra if not word.startswith("-") or " " in word]
        if bare == extra:
            extra = _take_words(arguments, [*filter(None, [arguments.name, arguments.text]), *bare])
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return arguments


def _take_words(arguments: argparse.Namespace, words: list[str]) -> list[str]:
    """Read `run MODEL PROMPT` as `run -m MODEL -p PROMPT`, and return the words left over."""
    if words and arguments.model is None:
        arguments.model, *words = words
    if words and arguments.prompt is None:
        arguments.prompt, words = " ".join(words), []
    return words


def typed_flags(
    arguments: argparse.Namespace,
    omit: str,
    rewrite: Callable[[str, str], str] = lambda name, value: value,
) -> list[str]:
    """Turn the settings that were typed back into flags, for a server that a command starts.

    The setting `omit` is left out, and `rewrite` may change each value.
    """
    flags = []
    for name in ("config", *(setting for setting in OPTIONS if setting != omit)):
        value = getattr(arguments, name, None)
        if isinstance(value, bool):
            flags.append(flag_name(name if value else f"no_{name}"))
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            flags += [f"{flag_name(name)}={rewrite(name, item)}" for item in values]
    return flags


def build_parser() -> Parser:
    parser = _Parser(prog="mlxserve", description="An inference server for Apple Silicon, on MLX.")
    parser.add_argument("--version", action="version", version=f"mlxserve {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    parser.set_defaults(command="start")
    command = functools.partial(_command, commands)

    serve = command("serve", "Serve one model, or folders of them, over HTTP.")
    serve.add_argument("--open", action="store_true", help="open the page too, as its owner")
    _add_settings(serve, OPTIONS)

    page = command("open", "Open a running server's page as its owner, to manage it.")
    printed = page.add_mutually_exclusive_group()
    printed.add_argument("--link", action="store_true", help="only print the link")
    printed.add_argument("--token", action="store_true", help="only print the owner's token")
    _add_settings(page, _ADDRESS_SETTINGS)

    _add_run_arguments(command("run", "Chat with a model, or answer one prompt."))
    _add_batch_arguments(command("batch", "Run a file of requests, in OpenAI's batch format."))
    _add_transcribe_arguments(command("transcribe", "Turn recordings, or live sound, into text."))
    _add_speak_arguments(command("speak", "Turn text into speech, and play it or save it."))

    launch = command("launch", "Start a coding agent on a local model.")
    launch.add_argument("agent", choices=("claude", "codex"))
    launch.epilog = "Whatever follows `--` is passed on to the agent."
    _add_settings(launch, _LOCAL_SETTINGS)

    pull = command("pull", "Download models from Hugging Face, or update them.")
    pull.add_argument(
        "names", nargs="+", metavar="MODEL", help="an id, ID@REVISION, or its page's address"
    )
    pull.add_argument("--force", action="store_true", help="even if the model cannot run")
    pull.add_argument(
        "--no-drafter", action="store_true", help="without the drafter that would speed it up"
    )
    _add_settings(pull, (*_VERDICT_SETTINGS, "log_level"))

    _add_convert_arguments(command("convert", "Write a quantized copy of a model."))

    listing = command("list", "List the models on disk.", "ls")
    listing.set_defaults(command="list")
    listing.add_argument("filter", nargs="?", metavar="TEXT", help="only names that hold this")
    form = listing.add_mutually_exclusive_group()
    form.add_argument("-q", "--quiet", action="store_true", help="print only the names")
    _add_json(form)
    _add_settings(listing, _VERDICT_SETTINGS)

    show = command("show", "Describe a model, and the memory that it needs.")
    show.add_argument("name", metavar="MODEL", help="a name that `list` shows")
    _add_json(show)
    _add_settings(show, (*_VERDICT_SETTINGS, "draft_model"))

    rm = command("rm", "Delete models from the disk.")
    rm.add_argument("names", nargs="+", metavar="MODEL", help="a name that `list` shows")
    rm.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    which = rm.add_mutually_exclusive_group()
    which.add_argument(
        "--unfinished",
        action="store_true",
        default=None,
        help="discard only an unfinished download or update, and keep the model",
    )
    which.add_argument(
        "--finished",
        action="store_false",
        default=None,
        dest="unfinished",
        help="delete the model, where a download in another folder has its name too",
    )
    _add_settings(rm, ("models_dir",))

    ps = command("ps", "List the models that a server has in memory.")
    _add_json(ps)
    _add_settings(ps, _ADDRESS_SETTINGS)

    stop = command("stop", "Unload models from a server's memory.")
    stop.add_argument("names", nargs="*", metavar="MODEL", help="a name that `ps` shows")
    stop.add_argument("--all", action="store_true", help="unload every model")
    _add_settings(stop, _ADDRESS_SETTINGS)

    _add_service_arguments(command("service", "Keep a server running in the background, on macOS."))

    doctor = command("doctor", "Check this computer and its models, and say what to mend.")
    _add_json(doctor)
    _add_settings(doctor, _VERDICT_SETTINGS)

    verify = command("verify", "Check that the engine computes what the model's library does.")
    _add_json(verify)
    _add_settings(verify, _LOCAL_SETTINGS)

    _add_training_arguments(command("train-drafter", "Train a small head that speeds a model up."))

    cache = command("cache", "Show or empty the prompts that are cached on disk.")
    cache.add_argument("action", choices=("info", "clear"))
    _add_settings(cache, ("cache_dir", "disk_cache_size"))

    _add_bench_arguments(command("bench", "Measure a server as its clients see it."))

    completion = command("completion", "Print a shell's completion script.")
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    return parser


def _command(commands: Any, name: str, summary: str, *aliases: str) -> Parser:
    # An abbreviation that works today could become ambiguous in a later release.
    parser: Parser = commands.add_parser(
        name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
    )
    return parser


def _add_run_arguments(run: Parser) -> None:
    run.add_argument("name", nargs="?", metavar="MODEL", help="the same as -m")
    run.add_argument("text", nargs="?", metavar="PROMPT", help="the same as -p")
    run.add_argument("-p", "--prompt", help="the question, after any piped text (default: chat)")
    for kind in ("image", "video", "audio"):
        run.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            type=functools.partial(_tagged, kind),
            metavar="FILE",
            help="a file or URL to put ahead of the question; may be repeated",
        )
    run.add_argument(
        "--file",
        dest="media",
        action="append",
        type=functools.partial(_tagged, "document"),
        metavar="FILE",
        help="the same, for a PDF or a text file",
    )
    run.add_argument("--system", metavar="TEXT", help="a system prompt")
    run.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    # Not the setting of this name: it is the request's own limit, which may be -1.
    run.add_argument(
        "-n", "--max-tokens", dest="reply_limit", type=int, metavar="N", help="the longest reply"
    )
    run.add_argument("--temp", type=float, metavar="T", help="the temperature; 0 is greedy")
    run.add_argument("--seed", type=int, metavar="N", help="makes a sampled reply repeatable")
    run.add_argument("--json", action="store_true", help="print the completion object")
    run.add_argument(
        "--format", metavar="json|FILE", help="answer in JSON, or as the JSON schema in FILE says"
    )
    run.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="whether a model that can reason does so first (default: its own choice)",
    )
    run.add_argument(
        "--no-history",
        dest="history",
        action="store_false",
        help="do not keep the lines that are typed in this chat",
    )
    _add_no_server(run)
    _add_settings(run, (*_LOCAL_SETTINGS, "port", "api_key"))


def _add_batch_arguments(batch: Parser) -> None:
    batch.add_argument("file", metavar="FILE", help="a request on each line; - is standard input")
    batch.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write the results here, and resume from them (default: NAME.results.jsonl)",
    )
    _add_no_server(batch)
    defaults = ("max_tokens", "system_prompt", "thinking")
    media = ("video_dir_allowlist", "allow_private_urls")
    _add_settings(batch, (*_LOCAL_SETTINGS, *defaults, *media, "port", "api_key"))


def _add_no_server(parser: Parser) -> None:
    parser.add_argument(
        "--no-server",
        dest="server",
        action="store_false",
        help="load a copy of the model, even if your server at --port has it",
    )


def _add_transcribe_arguments(transcribe: Parser) -> None:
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
    transcribe.add_argument("--languages", metavar="CODE,CODE", help="detect only among these")
    transcribe.add_argument(
        "--keyword", action="append", metavar="TEXT", help="a word or phrase to expect; repeatable"
    )
    transcribe.add_argument("--track", type=int, metavar="N", help="hear only this audio track")
    transcribe.add_argument("-p", "--prompt", help="words to expect, or a style to follow")
    transcribe.add_argument("--temp", type=float, metavar="T", help="the temperature")
    transcribe.add_argument("--translate", action="store_true", help="translate into English")
    transcribe.add_argument("--words", action="store_true", help="time each word, in verbose_json")
    _add_settings(transcribe, _LOCAL_SETTINGS)


def _add_speak_arguments(speak: Parser) -> None:
    speak.add_argument("words", nargs="*", metavar="TEXT", help="(default: standard input)")
    speak.add_argument(
        "-o", "--output", metavar="FILE", help="write it here; - is standard output (default: play)"
    )
    formats = ("mp3", "opus", "aac", "flac", "wav", "pcm")
    speak.add_argument("--format", choices=formats, help="(default: by FILE's suffix; wav for -)")
    speak.add_argument("--voice", metavar="NAME", help="(default: the model's own)")
    speak.add_argument("--list-voices", action="store_true", help="print the model's voices")
    speak.add_argument("--speed", type=float, metavar="X", help="from 0.25 to 4 (default: 1)")
    speak.add_argument("--instructions", metavar="TEXT", help="how to speak, for Qwen3-TTS")
    speak.add_argument("--seed", type=int, metavar="N", help="makes the sound repeatable")
    _add_settings(speak, _LOCAL_SETTINGS)


def _add_convert_arguments(convert: Parser) -> None:
    convert.add_argument("name", metavar="MODEL", help="a folder, a name or a Hugging Face id")
    for flag, choices, default, meaning in [
        ("--bits", (2, 3, 4, 5, 6, 8), 4, "the bits for each weight"),
        ("--group-size", (32, 64, 128), 64, "how many weights share a scale"),
    ]:
        text = f"{meaning} (default: {default})"
        convert.add_argument(flag, type=int, choices=choices, default=default, help=text)
    convert.add_argument(
        "-o", "--output", metavar="DIR", help="a new folder (default: where `list` finds it)"
    )
    _add_settings(convert, ("models_dir", "task", "trust_remote_code", "log_level"))


def _add_service_arguments(service: Parser) -> None:
    actions = service.add_subparsers(dest="action", metavar="ACTION", required=True)
    action = functools.partial(_command, actions)
    _add_settings(
        action("install", "Start `serve` with these settings, now and at login."), OPTIONS
    )
    action("uninstall", "Stop the service, and remove it.")
    _add_json(action("status", "Say whether it is running."))
    action("restart", "Restart it, as after an upgrade or a change to the settings file.")
    logs = action("logs", "Print the end of its log.")
    logs.add_argument("-f", "--follow", action="store_true", help="and what is added to it")
    logs.add_argument(
        "-n", "--lines", type=_count, default=50, metavar="N", help="(default: %(default)s)"
    )


def _add_training_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--time",
        type=_duration,
        default="45m",
        metavar="DURATION",
        help="how long to train (default: 45m)",
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="a new folder for the head (default: where the server looks)",
    )
    parser.add_argument(
        "--prompts", metavar="FILE", help="your own prompts too: one on each line, or JSON Lines"
    )
    _add_json(parser)
    _add_settings(parser, _TRAINING_SETTINGS)


def _add_bench_arguments(bench: Parser) -> None:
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
        metavar="NAME,NAME",
        help="what to measure; an unknown name lists them all (default: the usual ones)",
    )
    bench.add_argument("--peers", action="store_true", help="race mlx_lm.server and mlx_vlm.server")
    bench.add_argument(
        "--against",
        metavar="FLAGS",
        help="race a second mlxserve with these flags too, as in --against=--no-speculation",
    )
    bench.add_argument(
        "--agents", choices=("short", "long"), help="measure only how agents' turns are cached"
    )
    _add_json(bench)
    _add_settings(bench, _LOCAL_SETTINGS)


def _add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def _tagged(kind: str, location: str) -> tuple[str, str]:
    return kind, location


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None


_count = functools.partial(_parsed, COUNT.parse)
_duration = functools.partial(_parsed, POSITIVE_DURATION.parse)


def _counts(text: str) -> list[int]:
    return [_count(item) for item in text.split(",")]


def _add_settings(parser: Parser, names: Iterable[str]) -> None:
    """Give a command --config, and a flag for each of these settings."""
    group = parser.add_argument_group(
        "settings", "Each is also an MLXSERVE_* variable, and a key of the settings file."
    )
    group.add_argument("--config", metavar="FILE", help=f"the settings file ({DEFAULT_FILE})")
    for name in names:
        option = OPTIONS[name]
        flags = [*filter(None, [option.short_flag]), flag_name(name)]
        text = option.help.replace("%", "%%")
        if describe_default(name):
            text += f" (default: {describe_default(name)})"
        if option.type is SWITCH:
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        else:
            action = "append" if option.repeatable else "store"
            group.add_argument(*flags, action=action, metavar=option.type.placeholder, help=text)
