"""Downloads files into a repository's blobs, resuming where an earlier attempt stopped.

The bytes come through huggingface_hub's own transports, Xet and HTTP. Its `hf_hub_download` is not
used, since it discards an unfinished file, and a shard can be 50 GB.
"""

import contextlib
import hashlib
import io
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import _xet as xet
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._runtime import is_xet_available

from mlxserve.hub.catalog.repository import Repository
from mlxserve.protocol.errors import ServeError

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
    xet_data: xet.XetFileData | None

    @property
    def over_xet(self) -> bool:
        """Whether the Hub offers it over Xet, and HF_HUB_DISABLE_XET allows that."""
        return self.xet_data is not None and is_xet_available()

    @property
    def over_http(self) -> bool:
        """Whether it is small enough for the Hub to send over plain HTTP."""
        return self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE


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
    total = 0
    for file in files:
        if size_of(repository.blob(file.etag)) == file.size:
            total += file.size
        else:
            total += min(size_of(repository.partial(file.etag)) or 0, file.size)
    return total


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
    """A file to append to, whose writes fail once `stopped` is set. That ends its transfer."""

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
    with _StoppableFile(partial, stopped) as stream:
        if stream.tell() > file.size:
            stream.truncate(stream.seek(0))
        try:
            if file.xet_data and file.over_xet and stream.tell() < file.size:
                _append_over_xet(file.xet_data, file.size, stream)
        except Exception:
            # Some firewalls and mirrors pass only plain HTTP, which goes on from the same byte.
            if stopped.is_set() or not file.over_http:
                raise
            logging.getLogger(__name__).debug("Xet failed for %s", file.name, exc_info=True)
        # A range counts the bytes as they are sent, so they must not be compressed.
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        http_get(
            file.url, stream, resume_size=stream.tell(), headers=headers, expected_size=file.size
        )
    if not _is_intact(partial, file.etag):
        partial.unlink()
        raise ServeError(f"{file.name} arrived damaged: try again to fetch it afresh")
    partial.replace(repository.blob(file.etag))


def _append_over_xet(file: xet.XetFileData, size: int, stream: _StoppableFile) -> None:
    """Append the rest of a file. Xet fetches in parallel, and hands the bytes over in order."""
    from hf_xet import XetFileInfo  # type: ignore[import-untyped]

    headers = build_hf_headers()
    access = xet.refresh_xet_connection_info(file_data=file, headers=headers)
    session = xet.get_xet_session()  # type: ignore[no-untyped-call]
    group = session.new_download_stream_group(
        endpoint=access.endpoint,
        token=access.access_token,
        token_expiry_unix_secs=access.expiration_unix_epoch,
        token_refresh_url=file.refresh_route,
        token_refresh_headers=headers,
        custom_headers=xet.xet_headers_without_auth(headers),
    )
    chunks = group.download_stream(XetFileInfo(file.file_hash, size), start=stream.tell())
    try:
        for chunk in chunks:
            stream.write(chunk)
    finally:
        chunks.cancel()


def _is_intact(path: Path, etag: str) -> bool:
    """Whether a file matches its etag.

    Only a large file's etag is its SHA-256. A small one has had only its size checked.
    """
    if not re.fullmatch(r"[0-9a-f]{64}", etag):
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == etag
