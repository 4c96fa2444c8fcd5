"""`mlxserve train-drafter`: distil a small head from a model's own answers, and report its gain."""

import argparse
import datetime
import sys
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, print_json, print_table
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.checkpoint.drafters import TRAINED, trained_folder
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.training import WORK_FOLDER, Progress, Train, TrainingReport
from mlxserve.router.process.job import run_job
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.types import POSITIVE_DURATION

# A smaller gain is within the noise of one measurement.
_REAL_GAIN = 1.05
# Where there is no terminal for a bar, progress takes this many lines.
_LINES = 20
_SETTINGS = (
    "models_dir",
    "cache_dir",
    "memory_limit",
    "wired_limit",
    "dtype",
    "kv_bits",
    "trust_remote_code",
    "log_level",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--time",
        type=flags.parsed_as(POSITIVE_DURATION),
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
    flags.add_json(parser)
    flags.add_settings(parser, _SETTINGS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.local_server import own_router

    prompts = _read_prompts(Path(arguments.prompts).expanduser()) if arguments.prompts else {}
    router, entry = own_router(config, "chat")
    if entry.task != "chat":
        raise ServeError(
            f"only a chat model takes a drafter, and {entry.id}'s task is {entry.task}"
        )
    settings = entry.settings(router.config)
    if settings.hostfile:
        raise ServeError("a model that is sharded by --hostfile takes no drafter")
    output = trained_folder(entry.path, settings)
    # The server prefers any other kind.
    preferred = [found for found in find_drafters(entry.path, Settings()) if found.kind != TRAINED]
    if arguments.output:
        output = Path(arguments.output).expanduser().absolute()
    elif preferred:
        name = "an MTP head of its own" if preferred[0].embedded else f"the {preferred[0].name}"
        note(f"{entry.id} has {name}, which the server prefers to a trained head")
    if (output / WORK_FOLDER / "state.json").exists():
        note("Resuming the training that was interrupted")
    elif arguments.output and output.exists() and (output.is_file() or any(output.iterdir())):
        raise ServeError(f"--output: {output} exists, and is not an empty folder")
    report = _train(
        Train(str(entry.path), entry.id, settings, str(output), arguments.time, prompts)
    )
    if arguments.json:
        print_json({"folder": str(output), **msgspec.structs.asdict(report)})
    else:
        _print(report, output, server_finds_it=not (arguments.output or preferred))


def _read_prompts(file: Path) -> dict[int, str]:
    """A prompt on each line. In JSON Lines, each is an object with a `prompt` or `messages`."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ServeError(f"--prompts: {file} cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise ServeError(f"--prompts: {file} is not UTF-8 text: save it as that") from None
    if any("\0" in line for line in lines):
        raise ServeError(f"--prompts: {file} is not UTF-8 text: save it as that")
    prompts = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        for number, line in prompts.items():
            try:
                prompts[number] = msgspec.json.decode(line, type=_Line).text()
            except (msgspec.DecodeError, ValueError) as error:
                raise ServeError(f"--prompts, line {number}: {error}") from None
    if not prompts:
        raise ServeError(f"--prompts: {file} holds no prompt")
    return prompts


class _Line(msgspec.Struct):
    """A line of a prompts file in JSON Lines."""

    prompt: str = ""
    messages: list[dict[str, Any]] = []

    def text(self) -> str:
        asked = (
            message.get("content") for message in self.messages if message.get("role") == "user"
        )
        text = self.prompt or next(asked, None)
        if isinstance(text, str):
            return text
        raise ValueError("it has no `prompt`, and no user's text in `messages`")


def _train(command: Train) -> TrainingReport:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
    on_terminal = sys.stderr.isatty()
    last_line, report = None, None
    console = Console(stderr=True)
    try:
        with progress.Progress(
            *columns, console=console, transient=True, disable=not on_terminal
        ) as bar:
            task = bar.add_task("loading the model", total=command.seconds)
            for message in run_job("train", command, command.settings, Progress | TrainingReport):
                if isinstance(message, TrainingReport):
                    report = message
                    continue
                text = _describe(message, command.seconds)
                bar.update(task, completed=message.seconds, description=text)
                line = message.stage, int(message.seconds / command.seconds * _LINES)
                if not on_terminal and line != last_line:
                    note(text)
                last_line = line
    except KeyboardInterrupt:
        raise KeyboardInterrupt("interrupted: the same command resumes the training") from None
    assert report
    return report


def _describe(now: Progress, seconds: float) -> str:
    if now.stage == "measuring":
        return "measuring the gain on held-out prompts"
    remaining = datetime.timedelta(seconds=max(round(seconds - now.seconds), 0))
    if now.agreement is None:
        return f"answering prompts: {now.tokens:,} tokens saved, {remaining} left"
    return f"training on {now.tokens:,} tokens: {now.agreement:.0%} agreement, {remaining} left"


def _print(report: TrainingReport, output: Path, server_finds_it: bool) -> None:
    gain = report.speed / report.plain_speed if report.plain_speed else 1.0
    accepted = "too few to be worth drafting"
    if report.drafted:
        accepted = f"{report.accepted / report.drafted:.0%} of {report.drafted} draft tokens"
    print_table(
        [
            ("head", f"{report.parameters / 1e6:.1f}M parameters, in {output}"),
            ("trained on", f"{report.tokens:,} tokens, {report.epochs:.1f} times over"),
            ("accepted", f"{accepted}, on held-out prompts"),
            ("tokens a pass", f"{report.tokens_per_pass:.2f}"),
            ("tokens/s", f"{report.speed:.1f} with it, and {report.plain_speed:.1f} without"),
        ]
    )
    if gain < _REAL_GAIN:
        print(
            "\nThere is no gain on this machine. More --time may give one; else remove the folder."
        )
    else:
        print(f"\nThe head makes this model {gain:.2f} times as fast on this machine.")
    if server_finds_it:
        print("The server finds it when the model next loads.")
    else:
        print("Use it with --draft-model.")
