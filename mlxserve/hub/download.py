"""Downloads a model from the Hugging Face Hub into the cache."""

import errno
import logging
import shutil

from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.core.errors import ServeError, describe
from mlxserve.core.footprint import footprint
from mlxserve.core.settings import Settings
from mlxserve.core.units import format_size
from mlxserve.hub import pull_events as events
from mlxserve.hub.entry import Entry
from mlxserve.hub.manifest import Manifest, fetch_manifest
from mlxserve.hub.repository import Repository, hub_cache
from mlxserve.hub.transfer import RemoteFile, fetch_all, received_bytes, size_of

RESUME = "run the command again to resume"
_MAKE_ROOM = "free some with `mlxserve rm`, or set HF_HOME to another disk"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def download(name: str, settings: Settings, observe: events.PullObserver) -> Entry:
    """Bring the cache up to a repository's latest revision, and return its model.

    This blocks, and calls `observe` on the calling thread. To cancel, raise a ServeError from
    `observe`: the transfers stop, and the next download resumes them.
    """
    if settings.log_level != "debug":
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        disable_progress_bars()
    try:
        manifest = fetch_manifest(name, settings.trust_remote_code)
        if (needed := footprint(manifest.weight_bytes)) > settings.memory_bytes:
            observe(events.PullTooLarge(manifest.name, needed, settings.memory_bytes))
        return _pull(manifest, observe)
    except ServeError:
        raise
    except Exception as error:
        logging.getLogger(__name__).debug("the download failed", exc_info=True)
        raise ServeError(f"cannot download {name}: {_explain(error, name)}") from error


def _pull(manifest: Manifest, observe: events.PullObserver) -> Entry:
    """Fetch the missing files under the repository's lock, and publish their snapshot."""
    name, repository = manifest.name, Repository.named(manifest.name)
    snapshot = repository.snapshot(manifest.commit)
    hub_cache().mkdir(parents=True, exist_ok=True)
    _require_disk_space(name, repository, _missing(manifest, repository))
    repository.folder.mkdir(exist_ok=True)
    with repository.locked(lambda: observe(events.PullWaiting(name))):
        is_new, missing = not snapshot.exists(), _missing(manifest, repository)
        repository.begin()
        if missing:
            total, received = (
                sum(file.size for file in missing),
                received_bytes(repository, missing),
            )
            observe(events.PullStarted(name, len(missing), total, received))
            fetch_all(repository, missing, lambda count: observe(events.PullProgress(name, count)))
        etags = {file.name: file.etag for file in manifest.files}
        skipped = [file for file in manifest.skipped_code if not (snapshot / file).exists()]
        repository.publish(manifest.commit, etags, skipped)
    kept_older = is_new and len(list(snapshot.parent.glob("[!.]*"))) > 1
    observe(events.PullFinished(name, not (missing or is_new), kept_older))
    return Entry.at(name, snapshot)


def _missing(manifest: Manifest, repository: Repository) -> list[RemoteFile]:
    """The files that are not yet on disk at their full size."""

    def is_here(file: RemoteFile) -> bool:
        blob = size_of(repository.blob(file.etag))
        linked = size_of(repository.snapshot(manifest.commit) / file.name)
        return file.size == (linked if blob is None else blob)

    # Files with the same content share a blob.
    return list({file.etag: file for file in manifest.files if not is_here(file)}.values())


def _require_disk_space(name: str, repository: Repository, files: list[RemoteFile]) -> None:
    needed = sum(file.size for file in files) - received_bytes(repository, files)
    if needed > (free := shutil.disk_usage(hub_cache()).free):
        raise ServeError(
            f"{name} needs {format_size(needed)} of disk space, and {hub_cache()} has "
            f"{format_size(free)}: {_MAKE_ROOM}"
        )


def _explain(error: Exception, name: str) -> str:
    """Turn a failure into its cause and what to do about it."""
    match error:
        case errors.GatedRepoError():
            return f"it is gated: ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}"
        case errors.RepositoryNotFoundError():
            return f"Hugging Face has no such model: check the name or, if it is private, {_LOG_IN}"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set: unset it"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"access was refused ({error.response.status_code}): {_LOG_IN}"
        case errors.HfHubHTTPError():
            return f"{constants.ENDPOINT} answered {error.response.status_code}: try again later"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk has no space left: {_MAKE_ROOM}; then {RESUME}"
        case OSError(filename=str(file)):
            return f"{file} cannot be written ({error.strerror}): mend that, or set HF_HOME"
        case ValueError() | errors.FileMetadataError():
            return f"{describe(error, 200)}: check the name, and HF_ENDPOINT if you set it"
    cause = describe(error, 120)
    return f"no answer from {constants.ENDPOINT} ({cause}): check the network, and {RESUME}"
