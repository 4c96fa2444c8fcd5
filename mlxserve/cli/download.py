"""The one way that a model is downloaded, for `pull` and for -m."""

import errno
import logging
import re
import shutil
from dataclasses import dataclass

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.cli import transfer, wanted
from mlxserve.cli.repository import Repository
from mlxserve.cli.terminal import note
from mlxserve.cli.transfer import RemoteFile, size_of
from mlxserve.core.errors import ServeError, describe
from mlxserve.core.footprint import footprint
from mlxserve.core.settings import Settings
from mlxserve.core.units import format_size
from mlxserve.hub.catalog import hub_cache
from mlxserve.hub.entry import Entry

_RESUME = "run the command again to resume"
_MAKE_ROOM = "free some with `mlxserve rm`, or set HF_HOME to another disk"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class _Plan:
    name: str
    commit: str
    files: list[RemoteFile]
    weight_bytes: int
    code_left_out: list[str]


def download(name: str, settings: Settings) -> Entry:
    """Bring the cache up to the repository's latest revision."""
    if settings.log_level != "debug":
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        disable_progress_bars()
    try:
        plan = _plan(name, settings.trust_remote_code)
        _warn_if_too_large(plan, settings)
        return _carry_out(plan)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted: {_RESUME}") from None
    except ServeError:
        raise
    except Exception as error:
        logging.getLogger(__name__).debug("the download failed", exc_info=True)
        raise ServeError(f"cannot download {name}: {_explain(error, name)}") from error


def _plan(name: str, with_code: bool) -> _Plan:
    info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    # The hub ignores case, and one model must not get two folders. A renamed one keeps the name
    # that was typed, so that the same command finds it next time.
    name = info.id if info.id.casefold() == name.casefold() else name
    commit = _checked(info.sha)
    names = [each.rfilename for each in info.siblings or []]
    weights, others = wanted.needed_files(name, names, with_code)

    def look_up(file: str) -> RemoteFile:
        url = hf_hub_url(name, file, revision=commit)
        found = get_hf_file_metadata(url)
        if found.size is None:
            raise errors.FileMetadataError(f"no size was given for {file}")
        return RemoteFile(file, url, _checked(found.etag), found.size)

    with transfer.threads() as pool:
        files = list(pool.map(look_up, [*others, *weights]))
    weight_bytes = sum(file.size for file in files if file.name in weights)
    return _Plan(name, commit, files, weight_bytes, [] if with_code else wanted.code_files(names))


def _checked(digest: str | None) -> str:
    """It comes from the network, and will be a file's name."""
    if not digest or not re.fullmatch(r"[\w-]{1,128}", digest):
        raise errors.FileMetadataError(f"{digest!r} is not a hash")
    return digest


def _warn_if_too_large(plan: _Plan, settings: Settings) -> None:
    if (needed := footprint(plan.weight_bytes)) > settings.memory_bytes:
        note(
            f"Warning: {plan.name} needs about {format_size(needed)} of memory, and models may use "
            f"{format_size(settings.memory_bytes)} here (--memory-limit). A smaller or more "
            "quantized one may fit"
        )


def _carry_out(plan: _Plan) -> Entry:
    repository = Repository.named(plan.name)
    snapshot = repository.snapshot(plan.commit)
    hub_cache().mkdir(parents=True, exist_ok=True)
    _require_room(plan.name, repository, _missing(plan, repository))
    repository.folder.mkdir(exist_ok=True)
    with repository.locked(lambda: note(f"Waiting for another pull of {plan.name}")):
        is_new, missing = not snapshot.exists(), _missing(plan, repository)
        repository.begin()
        if missing:
            total, have = sum(each.size for each in missing), transfer.received(repository, missing)
            resumed = f", of which {format_size(have)} is here" if have else ""
            note(f"Pulling {plan.name}: {len(missing)} file(s), {format_size(total)}{resumed}")
            transfer.fetch_all(repository, missing)
        etags = {file.name: file.etag for file in plan.files}
        left_out = [name for name in plan.code_left_out if not (snapshot / name).exists()]
        repository.publish(plan.commit, etags, left_out)
    note(f"Pulled {plan.name}" if missing or is_new else f"{plan.name} is up to date")
    if is_new and len(list(snapshot.parent.glob("[!.]*"))) > 1:
        note("Its earlier revision is kept, since a program may be using it: see `hf cache prune`")
    return Entry.at(plan.name, snapshot)


def _missing(plan: _Plan, repository: Repository) -> list[RemoteFile]:
    def is_here(file: RemoteFile) -> bool:
        blob = size_of(repository.blob(file.etag))
        linked = size_of(repository.snapshot(plan.commit) / file.name)
        return file.size == (linked if blob is None else blob)

    # Files with the same content share a blob.
    return list({file.etag: file for file in plan.files if not is_here(file)}.values())


def _require_room(name: str, repository: Repository, files: list[RemoteFile]) -> None:
    needed = sum(file.size for file in files) - transfer.received(repository, files)
    if needed > (free := shutil.disk_usage(hub_cache()).free):
        raise ServeError(
            f"{name} needs {format_size(needed)} of disk space, and {hub_cache()} has "
            f"{format_size(free)}: {_MAKE_ROOM}"
        )


def _explain(error: Exception, name: str) -> str:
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
            return f"the disk has no space left: {_MAKE_ROOM}; then {_RESUME}"
        case OSError(filename=str(file)):
            return f"{file} cannot be written ({error.strerror}): mend that, or set HF_HOME"
        case ValueError() | errors.FileMetadataError():
            return f"{describe(error, 200)}: check the name, and HF_ENDPOINT if you set it"
    cause = describe(error, 120)
    return f"no answer from {constants.ENDPOINT} ({cause}): check the network, and {_RESUME}"
