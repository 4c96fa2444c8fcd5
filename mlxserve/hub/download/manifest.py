"""Decides what a pull fetches: a revision's commit, and the files that its model needs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import ModelInfo

from mlxserve.hub.catalog.repository import Repository
from mlxserve.hub.checkpoint.contents import supporting_files
from mlxserve.hub.checkpoint.files import matching, read_json
from mlxserve.hub.checkpoint.inspect import check_listing, tokenizer_source
from mlxserve.hub.checkpoint.weights import DECIDING_FILES, Listing
from mlxserve.hub.download.asking import retried
from mlxserve.hub.download.transfer import RemoteFile, fetch_all, size_of, thread_pool
from mlxserve.hub.names import MAIN, at_revision
from mlxserve.hub.published import is_published_drafter
from mlxserve.protocol.errors import ServeError

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]


@dataclass(frozen=True)
class Manifest:
    """The files to pull from one commit of a repository."""

    repository: str
    revision: str
    commit: str
    files: list[RemoteFile]
    # The names of those that are its weights.
    weights: list[str]
    # Its Python files, unless they are trusted and so among `files`.
    skipped_code: list[str]
    # Where they go.
    cached: Repository

    @property
    def name(self) -> str:
        return at_revision(self.repository, self.revision)


def fetch_manifest(name: str, with_code: bool, cache: Path, scratch: Repository) -> Manifest:
    """Ask the Hub for a repository's file names, sizes and hashes.

    Only the config and the index are downloaded, into `scratch`, since they decide the rest.
    """
    name, _, revision = name.partition("@")
    info = _model_info(name, revision)
    # The Hub ignores case, and one model must not get two folders. A renamed repository keeps the
    # name that was typed, so that the same command finds it next time.
    name = info.id if info.id.casefold() == name.casefold() else name
    commit, cached = _checked_hash(info.sha), Repository.named(name, cache)
    names = [sibling.rfilename for sibling in info.siblings or []]

    deciding = _look_up(name, commit, [file for file in DECIDING_FILES if file in names])
    scratch.begin(revision or MAIN)
    link_copies(deciding, commit, cached, scratch, lambda _: None)
    listing = Listing.of_names(names, scratch.snapshot(commit))
    check_listing(name, listing)

    code = matching([file for file in names if "/" not in file], "*.py")
    if is_published_drafter(name):
        # Trust in a model does not reach the drafter that comes with it, whose code is never run.
        code = []
    trusted_code, skipped_code = (code, []) if with_code else ([], code)
    wanted = [*supporting_files(names), *trusted_code, *listing.tensor_files()]
    others = [file for file in dict.fromkeys(wanted) if file not in DECIDING_FILES]
    borrowed = _borrowed_tokenizer(scratch.snapshot(commit), names)
    borrowed_names = {file.name for file in borrowed}
    own = [file for file in others if file not in borrowed_names]
    files = [*deciding, *borrowed, *_look_up(name, commit, own)]
    return Manifest(name, revision or MAIN, commit, files, listing.weights(), skipped_code, cached)


def link_copies(
    files: list[RemoteFile],
    commit: str,
    cached: Repository,
    scratch: Repository,
    on_progress: Callable[[int], None],
) -> None:
    """Make small files readable in `scratch`'s snapshot. Those with no copy on disk are fetched."""

    def copy_of(file: RemoteFile) -> Path | None:
        places = (
            scratch.blob(file.etag),
            cached.blob(file.etag),
            cached.snapshot(commit) / file.name,
        )
        return next((place for place in places if size_of(place) == file.size), None)

    # Files with the same content share a blob.
    absent = {file.etag: file for file in files if copy_of(file) is None}
    fetch_all(scratch, list(absent.values()), on_progress)
    for file in files:
        link, copy = scratch.snapshot(commit) / file.name, copy_of(file)
        if copy and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(copy.absolute())


def _model_info(name: str, revision: str) -> ModelInfo:
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    return retried(lambda: HfApi().model_info(name, revision=revision or None, timeout=timeout))


def _look_up(repository: str, commit: str, names: list[str]) -> list[RemoteFile]:
    def look_up(name: str) -> RemoteFile:
        url = hf_hub_url(repository, name, revision=commit)
        found = get_hf_file_metadata(url, retry_on_errors=True)
        if found.size is None:
            raise errors.FileMetadataError(f"no size was given for {name}")
        return RemoteFile(name, url, _checked_hash(found.etag), found.size, found.xet_file_data)

    with thread_pool() as pool:
        return list(pool.map(look_up, names))


def _borrowed_tokenizer(configs: Path, names: list[str]) -> list[RemoteFile]:
    """OpenAI's own tokenizer files, for a conversion of Whisper that has none."""
    try:
        source = tokenizer_source(read_json(configs / "config.json"), names)
    except ServeError:
        # The verdict names this fault.
        return []
    if source is None:
        return []
    try:
        return _look_up(source, _checked_hash(_model_info(source, "").sha), _TOKENIZER_FILES)
    except errors.RepositoryNotFoundError:
        # A mirror may lack it. The verdict then says that the tokenizer is missing.
        return []


def _checked_hash(digest: str | None) -> str:
    """Validate a hash from the network, since it will become a file's name."""
    if not digest or not re.fullmatch(r"[\w-]{1,128}", digest):
        raise errors.FileMetadataError(f"{digest!r} is not a hash")
    return digest
