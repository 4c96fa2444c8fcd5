"""Downloads a model and then its published drafter. No failure of the drafter's fails the pull."""

import contextlib
from dataclasses import replace
from pathlib import Path

from mlxserve.hub.catalog.drafter_choice import takes_any_drafter, worth_having
from mlxserve.hub.catalog.drafter_use import BROUGHT, DECLINED
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.repository import Repository, hub_cache
from mlxserve.hub.checkpoint.drafter_memory import estimated_bytes
from mlxserve.hub.checkpoint.drafters import why_unfit
from mlxserve.hub.checkpoint.heads import has_mtp_head
from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.hub.download import pull_events as events
from mlxserve.hub.download.download import download, judge
from mlxserve.hub.published import drafters_for
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size


def download_with_drafter(
    name: str,
    settings: Settings,
    observe: events.PullObserver,
    force: bool = False,
    cache: Path | None = None,
    wants_drafter: bool | None = None,
) -> Entry:
    """Like `download`, but a model's drafter comes too, and sends its events under its own name.

    With `wants_drafter` None, it comes unless this model's last pull declined it.
    """
    cache = cache or hub_cache()
    if not drafters_for(name) or not takes_any_drafter(settings):
        return download(name, settings, observe, force, cache)

    verdict = judge(name, settings, cache, observe)
    declined = Repository.named(verdict.name.partition("@")[0], cache).folder / DECLINED
    if wants_drafter is None:
        wants_drafter = not declined.exists()
    offer = None
    if wants_drafter:
        offer = _offer(verdict, settings, cache, observe)

    def observe_model(event: events.PullEvent) -> None:
        # By now the repository exists. The choice must be there if this pull is interrupted.
        if isinstance(event, events.PullStarted | events.PullFinished):
            _mark(declined, not wants_drafter)
        observe(event)

    entry = download(name, settings, observe_model, force, cache)
    if offer:
        _bring(offer, entry, settings, cache, observe)
    return entry


def judge_with_drafter(name: str, settings: Settings, cache: Path) -> events.Verdicts:
    """The verdict on a model, and on the drafter that it has if one is published."""
    verdict = judge(name, settings, cache, lambda _: None)
    if not takes_any_drafter(settings):
        return verdict, None
    return verdict, _judge_drafters(verdict, settings, cache, lambda _: None)


def _offer(
    model: events.PullJudged, settings: Settings, cache: Path, observe: events.PullObserver
) -> events.DrafterOffered | None:
    """Announce the drafter that will come, or why none will."""
    outcome = _judge_drafters(model, settings, cache, observe)
    if outcome:
        observe(outcome)
    return outcome if isinstance(outcome, events.DrafterOffered) else None


def _judge_drafters(
    model: events.PullJudged, settings: Settings, cache: Path, observe: events.PullObserver
) -> events.DrafterOffered | events.DrafterSkipped | None:
    """The first of a model's drafters that can be had and fits, or else why the best does not."""
    if model.problem or model.entry.task != "chat":
        return None
    has_own_head = model.lists_mtp_head or _holds_head(model.entry)
    names = [published.repository for published in worth_having(model.name, has_own_head)]
    # One that is already here, even in part, comes first, so that no second one is fetched.
    names.sort(key=lambda name: not Repository.named(name, cache).folder.exists())
    failures = []
    for name in names:
        try:
            return _judge_drafter(name, model, settings, cache, observe)
        except events.PullCancelledError:
            raise
        except ServeError as error:
            failures.append(events.DrafterSkipped(name, error.message))
    return next(iter(failures), None)


def _judge_drafter(
    name: str,
    model: events.PullJudged,
    settings: Settings,
    cache: Path,
    observe: events.PullObserver,
) -> events.DrafterOffered:
    """Judge one drafter from its config. Raises if it is of no use to this model here."""
    drafter = judge(name, _drafter_settings(settings), cache, observe)
    target, checkpoint = model.entry.checkpoint, drafter.entry.checkpoint
    kind = checkpoint.drafter_kind
    if drafter.problem and drafter.problem.kind != "too_large":
        raise ServeError(f"{name} cannot run: {drafter.problem.message}")
    if kind is None:
        raise ServeError(f"{name} is not a drafter")
    try:
        misfit = why_unfit(kind, checkpoint.config, target.config)
    except (TypeError, ValueError, AttributeError):
        misfit = "has a config.json that cannot be understood"
    if misfit:
        raise ServeError(f"{name} {misfit}")
    added_bytes = estimated_bytes(checkpoint.stored_bytes, checkpoint.config, target.config)
    together = estimate_memory(target, settings).plus(added_bytes).load_bytes
    if together > settings.memory_bytes:
        raise ServeError(
            f"with {name} it would need about {format_size(together)} of memory, and models may "
            f"use {format_size(settings.memory_bytes)} here (--memory-limit)"
        )
    return events.DrafterOffered(
        drafter.name, kind, checkpoint.stored_bytes, drafter.download_bytes, together
    )


def _bring(
    offer: events.DrafterOffered,
    model: Entry,
    settings: Settings,
    cache: Path,
    observe: events.PullObserver,
) -> None:
    """Download a drafter for a model that is now on disk."""
    # Only its weights can show a head in a checkpoint that has no index.
    wanted = [found.repository.casefold() for found in worth_having(model.id, _holds_head(model))]
    if offer.name.casefold() not in wanted:
        observe(events.DrafterSkipped(offer.name, f"{model.id} has an MTP head of its own"))
        return
    folder = Repository.named(offer.name, cache).folder
    is_new = not folder.exists()

    def observe_drafter(event: events.PullEvent) -> None:
        if is_new and isinstance(event, events.PullStarted | events.PullFinished):
            _mark(folder / BROUGHT, True)
        observe(event)

    try:
        download(offer.name, _drafter_settings(settings), observe_drafter, cache=cache)
    except events.PullCancelledError:
        raise
    except ServeError as error:
        observe(events.DrafterSkipped(offer.name, error.message))


def _drafter_settings(settings: Settings) -> Settings:
    """A model's settings, without those that were not meant for its drafter."""
    return replace(settings, task="auto", trust_remote_code=False)


def _holds_head(model: Entry) -> bool:
    """Whether a model is on disk, with an MTP head of its own."""
    with contextlib.suppress(OSError, ServeError):
        return has_mtp_head(model.path)
    return False


def _mark(file: Path, is_present: bool) -> None:
    if is_present:
        file.touch()
    else:
        file.unlink(missing_ok=True)
