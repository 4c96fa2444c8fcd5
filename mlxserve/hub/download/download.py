"""Downloads a model from the Hugging Face Hub into the cache."""

import contextlib
import errno
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.location import Origin
from mlxserve.hub.catalog.repository import Repository, hub_cache
from mlxserve.hub.download import pull_events as events
from mlxserve.hub.download.asking import explain, quiet_library
from mlxserve.hub.download.manifest import Manifest, fetch_manifest
from mlxserve.hub.download.preview import lists_mtp_head, preview
from mlxserve.hub.download.transfer import RemoteFile, fetch_all, received_bytes, size_of
from mlxserve.hub.names import command
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size
from mlxserve.system.files import locked

_RESUME = "try again to resume"
_MAKE_ROOM = "free some with `mlxserve rm`, or set HF_HOME to another disk"


def download(
    name: str,
    settings: Settings,
    observe: events.PullObserver,
    force: bool = False,
    cache: Path | None = None,
) -> Entry:
    """Bring the cache up to date with `org/name` or `org/name@revision`, and return its model.

    A model that no setting could make run is refused before its weights are fetched, unless
    `force` is given. `cache` is a folder to use in the place of the Hugging Face cache.

    This blocks, and calls `observe` on the calling thread. To cancel, raise PullCancelledError
    from `observe`: the transfers stop, and the next download resumes them.
    """
    with _prepared(name, settings, cache or hub_cache()) as (manifest, scratch):
        if _missing(manifest, manifest.cached):
            verdict = _judge(manifest, scratch, settings, observe)
            if verdict.problem and verdict.problem.is_fatal and not force:
                raise ServeError(
                    f"{verdict.name} cannot run: {verdict.problem.message}. "
                    f"To download it all the same: {command('pull', '--force', verdict.name)}",
                    Fault.UNSUPPORTED,
                )
            observe(verdict)
        return _pull(manifest, scratch, observe)


def judge(
    name: str, settings: Settings, cache: Path, observe: events.PullObserver
) -> events.PullJudged:
    """The verdict that a download would begin with. No model is written to the cache."""
    with _prepared(name, settings, cache) as (manifest, scratch):
        return _judge(manifest, scratch, settings, observe)


@contextlib.contextmanager
def _prepared(name: str, settings: Settings, cache: Path) -> Iterator[tuple[Manifest, Repository]]:
    """Yield a model's manifest and a scratch repository, and explain any failure in the block."""
    quiet_library(settings)
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory(
            prefix="mlxserve-pull-", ignore_cleanup_errors=True
        ) as folder:
            scratch = Repository(Path(folder))
            yield fetch_manifest(name, settings.trust_remote_code, cache, scratch), scratch
    except ServeError:
        raise
    except Exception as error:
        logging.getLogger(__name__).debug("the download failed", exc_info=True)
        raise ServeError(f"cannot download {name}: {_explain(error, name)}") from error


def _judge(
    manifest: Manifest, scratch: Repository, settings: Settings, observe: events.PullObserver
) -> events.PullJudged:
    """Return the verdict, or refuse a download that could not finish."""
    name, repository = manifest.name, manifest.cached
    missing = _missing(manifest, repository)
    needed = sum(file.size for file in missing) - received_bytes(repository, missing)
    _require_disk_space(name, needed, repository.folder.parent)
    for file in missing:
        if not file.over_http and not file.over_xet:
            remedy = f"{constants.ENDPOINT} lacks it"
            if file.xet_data:
                remedy = "unset HF_HUB_DISABLE_XET"
            raise ServeError(f"{name}: {file.name} is over 50 GB, and so needs Xet: {remedy}")
    entry = preview(manifest, scratch, settings, lambda _: observe(events.PullChecking(name)))
    problem = entry.problem(settings, settings.memory_bytes)
    memory_bytes = entry.memory(settings).load_bytes
    has_head = lists_mtp_head(manifest, scratch)
    return events.PullJudged(name, entry, problem, needed, memory_bytes, has_head)


def _pull(manifest: Manifest, scratch: Repository, observe: events.PullObserver) -> Entry:
    """Fetch the missing files under the repository's lock, and publish their snapshot."""
    name, repository = manifest.name, manifest.cached
    snapshot = repository.snapshot(manifest.commit)
    repository.folder.mkdir(exist_ok=True)
    with locked(repository.folder, lambda: observe(events.PullWaiting(name))):
        is_new = not snapshot.exists()
        missing_at_start = _missing(manifest, repository)
        repository.begin(manifest.revision)
        # The configs have been fetched already, for the verdict.
        for file in missing_at_start:
            if scratch.blob(file.etag).exists():
                # In two steps, since a copy from another disk could be cut short.
                shutil.copyfile(scratch.blob(file.etag), repository.partial(file.etag))
                repository.partial(file.etag).replace(repository.blob(file.etag))
        # Now, since a pull that is killed during its long download can remove nothing.
        shutil.rmtree(scratch.folder, ignore_errors=True)
        missing = _missing(manifest, repository)
        if missing:
            total = sum(file.size for file in missing)
            received = received_bytes(repository, missing)
            observe(events.PullStarted(name, len(missing), total, received))
            fetch_all(repository, missing, lambda count: observe(events.PullProgress(name, count)))
        etags = {file.name: file.etag for file in manifest.files}
        skipped = [file for file in manifest.skipped_code if not (snapshot / file).exists()]
        repository.publish(manifest.revision, manifest.commit, etags, skipped)
        commits = {path.name for path in snapshot.parent.glob("[!.]*")}
        has_old_commits = bool(commits - set(repository.commits().values()))
    was_up_to_date = not is_new and not missing_at_start
    kept_older_revision = is_new and has_old_commits
    observe(events.PullFinished(name, was_up_to_date, kept_older_revision))
    return replace(Entry.at(name, snapshot), origin=Origin(repository.folder, manifest.revision))


def _missing(manifest: Manifest, repository: Repository) -> list[RemoteFile]:
    """The files that are not yet on disk at their full size."""

    def is_here(file: RemoteFile) -> bool:
        size = size_of(repository.blob(file.etag))
        if size is None:
            # In a cache that was copied, the snapshot holds the file itself.
            size = size_of(repository.snapshot(manifest.commit) / file.name)
        return size == file.size

    # Files with the same content share a blob.
    return list({file.etag: file for file in manifest.files if not is_here(file)}.values())


def _require_disk_space(name: str, needed: int, cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise ServeError(
            f"{name} needs {format_size(needed)} of disk space, and {cache} has "
            f"{format_size(free)}: {_MAKE_ROOM}"
        )


def _explain(error: Exception, name: str) -> str:
    """Turn a failure into its cause and what to do about it."""
    match error:
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk has no space left: {_MAKE_ROOM}; then {_RESUME}"
        case OSError(filename=str(file)):
            return f"{file} cannot be written ({error.strerror}): fix that, or set HF_HOME"
    return explain(error, name, _RESUME)
