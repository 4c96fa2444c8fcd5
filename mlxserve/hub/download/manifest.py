"""Decides what a pull fetches: a revision's commit, and the files that its model needs."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url

from mlxserve.hub.catalog.repository import Repository
from mlxserve.hub.checkpoint.drafters import MTP_FILE
from mlxserve.hub.checkpoint.files import CODEC, FLOAT32_COPY, matching, select_weights
from mlxserve.hub.checkpoint.inspect import check_listing
from mlxserve.hub.checkpoint.voices import VOICE_FILE
from mlxserve.hub.download.transfer import RemoteFile, thread_pool
from mlxserve.hub.names import MAIN, at_revision

_SMALL = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")
_UNUSED = (FLOAT32_COPY, "*.fp32.json", "*.bin.index*.json", "trainer_state.json", ".*")
# A sentence-transformers model's later modules, a tokenizer's extra chat templates, and a
# text-to-speech model's codec and voices.
_NESTED = re.compile(
    rf"(\d+_\w+|{CODEC})/(config\.json|model\.safetensors)"
    rf"|additional_chat_templates/[\w.-]+\.jinja|{VOICE_FILE.pattern}"
)


@dataclass(frozen=True)
class Manifest:
    """The files to pull from one commit of a repository."""

    repository: str
    revision: str
    commit: str
    files: list[RemoteFile]
    # Its Python files, unless they are trusted and so among `files`.
    skipped_code: list[str]
    # Where they go.
    cached: Repository

    @property
    def name(self) -> str:
        return at_revision(self.repository, self.revision)


def fetch_manifest(name: str, with_code: bool, cache: Path) -> Manifest:
    """Ask the Hub for a repository's file names, sizes and hashes. No file is downloaded."""
    name, _, revision = name.partition("@")
    info = HfApi().model_info(
        name, revision=revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT
    )
    # The Hub ignores case, and one model must not get two folders. A renamed repository keeps the
    # name that was typed, so that the same command finds it next time.
    name = info.id if info.id.casefold() == name.casefold() else name
    commit = _checked_hash(info.sha)
    names = [sibling.rfilename for sibling in info.siblings or []]
    check_listing(name, names)
    top = [file for file in names if "/" not in file]
    weights, code = select_weights(top) + matching(top, MTP_FILE), matching(top, "*.py")
    small = [file for file in matching(top, *_SMALL) if not matching([file], *_UNUSED)]
    wanted = [*small, *filter(_NESTED.fullmatch, names), *(code if with_code else []), *weights]

    def look_up(file: str) -> RemoteFile:
        url = hf_hub_url(name, file, revision=commit)
        found = get_hf_file_metadata(url)
        if found.size is None:
            raise errors.FileMetadataError(f"no size was given for {file}")
        return RemoteFile(file, url, _checked_hash(found.etag), found.size, found.xet_file_data)

    with thread_pool() as pool:
        files = list(pool.map(look_up, wanted))
    skipped = [] if with_code else code
    return Manifest(name, revision or MAIN, commit, files, skipped, Repository.named(name, cache))


def _checked_hash(digest: str | None) -> str:
    """Validate a hash from the network, since it will become a file's name."""
    if not digest or not re.fullmatch(r"[\w-]{1,128}", digest):
        raise errors.FileMetadataError(f"{digest!r} is not a hash")
    return digest
