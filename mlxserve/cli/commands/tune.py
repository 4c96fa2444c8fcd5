"""`mlxserve tune`: find the fastest way to run a model on this machine, and keep it."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, print_json, print_table
from mlxserve.protocol.tuning import DEFAULT_SECONDS, Float16, Gain, Progress, Tuning
from mlxserve.settings.sources import Config
from mlxserve.settings.types import POSITIVE_DURATION
from mlxserve.settings.units import format_size

if TYPE_CHECKING:
    from mlxserve.router.tuning.run import TuningRun

_SETTINGS = ("models_dir", "cache_dir", "memory_limit", "dtype", "kv_bits", "trust_remote_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--time",
        type=flags.parsed_as(POSITIVE_DURATION),
        default=DEFAULT_SECONDS,
        metavar="DURATION",
        help=f"about how long to measure; more finds smaller gains (default: {DEFAULT_SECONDS}s)",
    )
    flags.add_json(parser)
    flags.add_settings(parser, _SETTINGS, hidden=flags.LOCAL)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.local_server import own_router
    from mlxserve.router.tuning.run import TuningRun
    from mlxserve.system.machine import chip

    router, entry = own_router(config, "chat")
    settings = entry.settings(router.config)
    run = TuningRun(entry, settings)
    note(f"Tuning {entry.id} on {chip()}. Leave the machine idle, and other models unloaded")
    try:
        tuning, file = _run_with_a_bar(run, arguments.time)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("interrupted: any earlier tuning is still in place") from None
    if arguments.json:
        print_json(
            {"model": entry.id, "chip": chip(), "file": str(file)} | msgspec.to_builtins(tuning)
        )
        return
    _print_trials(tuning)
    _print_result(tuning)
    if tuning.float16:
        _print_float16(tuning.float16)
    if tuning.choices and not settings.optimizations:
        print("\nIt is stored, but is not used while `optimizations` is off.")
    elif tuning.choices:
        print("\nThe server uses this from the next time that it loads the model.")


def _run_with_a_bar(run: "TuningRun", seconds: float) -> tuple[Tuning, Path]:
    from rich import progress
    from rich.console import Console

    on_terminal = sys.stderr.isatty()
    columns = progress.BarColumn(), progress.TimeElapsedColumn(), "{task.description}"
    console = Console(stderr=True)
    bar = progress.Progress(*columns, console=console, transient=True, disable=not on_terminal)
    task = bar.add_task("", total=1)

    def report(now: Progress) -> None:
        if not on_terminal and now.stage != bar.tasks[0].description:
            note(f"{now.fraction:.0%}: {now.stage}")
        bar.update(task, completed=now.fraction, description=now.stage)

    with bar:
        return run.run(seconds, report)


def _print_trials(tuning: Tuning) -> None:
    """A row for each candidate, with its change of speed on each workload that it affects."""
    labels = [gain.workload for gain in tuning.gains]
    rows: list[list[str | None]] = [["TRIED", *map(str.upper, labels), "KEPT"]]
    for trial in tuning.trials:
        changes = {gain.workload: _change(gain) for gain in trial.gains}
        verdict = "yes" if trial.kept else f"no: {trial.reason}"
        rows.append([trial.description, *map(changes.get, labels), verdict])
    if tuning.trials:
        print_table(rows)
        print()
    if tuning.skipped:
        print_table([("NOT TRIED", "WHY"), *tuning.skipped.items()])
        print()


def _print_result(tuning: Tuning) -> None:
    _print_gains(("TOKENS/S", "BEFORE", "AFTER", "CHANGE"), tuning.gains)
    print()
    if not tuning.choices:
        print("Nothing helped: on this machine, no choice is measurably faster than the defaults.")
    print(f"In use: {tuning.summary}.")
    if tuning.extra_bytes:
        print(f"That takes {format_size(tuning.extra_bytes)} more memory.")


def _print_float16(trial: Float16) -> None:
    print()
    if trial.gains:
        _print_gains(("TOKENS/S", "BFLOAT16", "FLOAT16", "CHANGE"), trial.gains)
        print()
    if trial.verify_passed:
        print("--dtype float16 is faster, and `verify` passes with it.")
        print("It changes rounding and can overflow, so it is used only if you set it.")
    elif trial.is_faster:
        print(f"--dtype float16 is faster, but `verify` fails with it: {trial.fault}.")
    elif trial.fault:
        print(f"--dtype float16 does not work with this model: {trial.fault}.")
    else:
        print("--dtype float16 is no gain here, so `verify` was not run with it.")


def _print_gains(heading: tuple[str, ...], gains: list[Gain]) -> None:
    rows = [
        (gain.workload, f"{gain.before:,.1f}", f"{gain.after:,.1f}", _change(gain))
        for gain in gains
    ]
    print_table([heading, *rows])


def _change(gain: Gain) -> str | None:
    if not gain.noise:
        return None
    ratio = gain.after / gain.before
    if ratio >= 2:
        return f"{ratio:.1f} times"
    # The noise is a share of the ratio, and is shown in the same points as the change.
    return f"{ratio - 1:+.0%} ±{ratio * gain.noise:.0%}"
