"""Downloads a model for a command, and shows the progress on standard error."""

import sys

from rich import progress
from rich.console import Console

from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.download import pull_events as events
from mlxserve.hub.download.with_drafter import download_with_drafter
from mlxserve.protocol.capabilities import modalities
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size


def pull(
    name: str, settings: Settings, force: bool = False, wants_drafter: bool | None = None
) -> Entry:
    """Download one model and its drafter, for `pull` or for a command that names it."""
    display = _PullDisplay()
    try:
        return download_with_drafter(name, settings, display.show, force, None, wants_drafter)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("interrupted: run the command again to resume") from None
    finally:
        display.hide_bar()


def _summary(entry: Entry, memory_bytes: int) -> str:
    """What a model is, what it takes, and the memory that it needs."""
    facts = entry.task, entry.checkpoint.family, entry.checkpoint.precision
    kind = ", ".join(fact for fact in facts if fact)
    inputs = ", ".join(modalities(entry.task, entry.unsupported_inputs))
    return f"{kind}; takes {inputs}; needs about {format_size(memory_bytes)} of memory"


class _PullDisplay:
    """Prints a download's events, with a progress bar if standard error is a terminal."""

    def __init__(self) -> None:
        # By name. A drafter has none, since its offer has described it.
        self._summaries: dict[str, str] = {}
        self._drafter: str | None = None
        self._has_waited = False
        self._bar = progress.Progress(
            progress.TaskProgressColumn(),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )

    def show(self, event: events.PullEvent) -> None:
        match event:
            case events.DrafterOffered(name, kind, size, download_size, memory):
                self._drafter = name
                if download_size:
                    note(
                        f"The model comes with the drafter {name} ({kind}, {format_size(size)}), "
                        f"and the two need about {format_size(memory)} of memory. "
                        "`pull --no-drafter` declines it"
                    )
            case events.DrafterSkipped(_, reason):
                self.hide_bar()
                note(f"Warning: the model comes without the drafter that speeds it up: {reason}")
            case events.PullJudged(name, entry, problem) if name != self._drafter:
                self._summaries[name] = f" ({_summary(entry, event.memory_bytes)})"
                if problem:
                    note(f"Warning: {name} will not run as things are: {problem.message}")
                for kind, reason in entry.lost_inputs.items():
                    note(f"Warning: {name} will take no {kind}: {reason}")
            case events.PullWaiting(name) if not self._has_waited:
                self._has_waited = True
                note(f"Waiting for another pull of {name}")
            case events.PullStarted(name, count, total, received):
                resumed = f", of which {format_size(received)} is here" if received else ""
                summary = self._summaries.get(name, "")
                note(f"Pulling {name}{summary}: {count} file(s), {format_size(total)}{resumed}")
                self._bar.start()
                self._bar.add_task("", total=total, completed=received)
            case events.PullProgress(_, received):
                self._bar.update(self._bar.task_ids[0], completed=received)
            case events.PullFinished(name, was_up_to_date, kept_older_revision):
                self.hide_bar()
                note(f"{name} is up to date" if was_up_to_date else f"Pulled {name}")
                if kept_older_revision:
                    note(
                        "Its earlier revision is kept, since a program may be using it: "
                        "see `hf cache prune`"
                    )

    def hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
