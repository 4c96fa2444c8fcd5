"""Downloads files into a repository's blobs, resuming where an earlier attempt stopped.

huggingface_hub's own downloads discard an unfinished file, and a shard can be 5 GB.
"""

import contextlib
import hashlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mlxserve.core.errors import ServeError
from mlxserve.hub.repository import Repository

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PARALLEL_FILES = 8
_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class RemoteFile:
    """A file on the Hub. Its etag names its blob in the cache."""

    name: str
    url: str
    etag: str
    size: int


@contextlib.contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """A pool that does not wait for its threads on exit, so the network cannot delay Ctrl-C."""
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def received_bytes(repository: Repository, files: list[RemoteFile]) -> int:
    """How much of these files is on disk, counting partial ones."""

    def count(file: RemoteFile) -> int:
        whole = size_of(repository.blob(file.etag)) == file.size
        return file.size if whole else min(size_of(repository.partial(file.etag)) or 0, file.size)

    return sum(map(count, files))


def fetch_all(
    repository: Repository, files: list[RemoteFile], on_progress: Callable[[int], None]
) -> None:
    """Download the files in parallel. An error in one, or in `on_progress`, stops them all."""
    stopped = threading.Event()
    with thread_pool() as pool:
        try:
            pending = {pool.submit(_fetch, repository, file, stopped) for file in files}
            while pending:
                done, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                on_progress(received_bytes(repository, files))
        finally:
            stopped.set()


class _StoppableFile(io.BufferedWriter):
    """A file to append to, whose writes fail once `stopped` is set. That ends `http_get`."""

    def __init__(self, path: Path, stopped: threading.Event) -> None:
        super().__init__(io.FileIO(os.fspath(path), "ab"))
        self._stopped = stopped

    def write(self, content: "ReadableBuffer", /) -> int:
        if self._stopped.is_set():
            raise CancelledError
        return super().write(content)


def _fetch(repository: Repository, file: RemoteFile, stopped: threading.Event) -> None:
    """Download one file from where it left off, check it, and move it into place."""
    partial = repository.partial(file.etag)
    # A range counts the bytes as they are sent, so they must not be compressed.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    with _StoppableFile(partial, stopped) as stream:
        if stream.tell() > file.size:
            stream.truncate(stream.seek(0))
        http_get(
            file.url, stream, resume_size=stream.tell(), headers=headers, expected_size=file.size
        )
    if not _is_intact(partial, file.etag):
        partial.unlink()
        raise ServeError(f"{file.name} arrived damaged: run the command again to fetch it afresh")
    partial.replace(repository.blob(file.etag))


def _is_intact(path: Path, etag: str) -> bool:
    """Whether a file matches its etag.

    Only a large file's etag is its SHA-256. A small one has had only its size checked.
    """
    if not re.fullmatch(r"[0-9a-f]{64}", etag):
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == etag
