"""Decides what a pull fetches: a repository's latest commit, and the files that a model needs."""

import re
from dataclasses import dataclass

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url

from mlxserve.hub.files import CODEC, FLOAT32_COPY, matching, select_weights
from mlxserve.hub.inspect import check_listing
from mlxserve.hub.transfer import RemoteFile, thread_pool
from mlxserve.hub.voices import VOICE_FILE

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

    name: str
    commit: str
    files: list[RemoteFile]
    weight_bytes: int
    # Its Python files, unless they are trusted and so among `files`.
    skipped_code: list[str]


def fetch_manifest(name: str, with_code: bool) -> Manifest:
    """Ask the Hub for a repository's file names, sizes and hashes. No file is downloaded."""
    info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    # The Hub ignores case, and one model must not get two folders. A renamed repository keeps the
    # name that was typed, so that the same command finds it next time.
    name = info.id if info.id.casefold() == name.casefold() else name
    commit = _checked_hash(info.sha)
    names = [sibling.rfilename for sibling in info.siblings or []]
    check_listing(name, names)
    top = [file for file in names if "/" not in file]
    weights, code = select_weights(top), matching(top, "*.py")
    small = [file for file in matching(top, *_SMALL) if not matching([file], *_UNUSED)]
    wanted = [*small, *filter(_NESTED.fullmatch, names), *(code if with_code else []), *weights]

    def look_up(file: str) -> RemoteFile:
        url = hf_hub_url(name, file, revision=commit)
        found = get_hf_file_metadata(url)
        if found.size is None:
            raise errors.FileMetadataError(f"no size was given for {file}")
        return RemoteFile(file, url, _checked_hash(found.etag), found.size)

    with thread_pool() as pool:
        files = list(pool.map(look_up, wanted))
    weight_bytes = sum(
        file.size for file in files if file.name.removeprefix(f"{CODEC}/") in weights
    )
    return Manifest(name, commit, files, weight_bytes, [] if with_code else code)


def _checked_hash(digest: str | None) -> str:
    """Validate a hash from the network, since it will become a file's name."""
    if not digest or not re.fullmatch(r"[\w-]{1,128}", digest):
        raise errors.FileMetadataError(f"{digest!r} is not a hash")
    return digest
