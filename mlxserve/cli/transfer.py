"""Brings files into a repository's blobs, from wherever an earlier attempt stopped.

huggingface_hub's own downloads discard an unfinished file, and a shard can be 5 GB.
"""

import contextlib
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from rich import progress
from rich.console import Console

from mlxserve.cli.repository import Repository
from mlxserve.core.errors import ServeError

_AT_ONCE = 8
_REDRAW_SECONDS = 0.2


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    etag: str
    size: int


@contextlib.contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """Unlike the pool's own `with`, it does not make Ctrl-C wait for the network."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def received(repository: Repository, files: list[RemoteFile]) -> int:
    def count(file: RemoteFile) -> int:
        whole = size_of(repository.blob(file.etag)) == file.size
        return file.size if whole else min(size_of(repository.partial(file.etag)) or 0, file.size)

    return sum(map(count, files))


def fetch_all(repository: Repository, files: list[RemoteFile]) -> None:
    total = sum(file.size for file in files)
    with _bar(total, received(repository, files)) as show, threads() as pool:
        pending = {pool.submit(_fetch, repository, file) for file in files}
        while pending:
            done, pending = wait(pending, _REDRAW_SECONDS, FIRST_EXCEPTION)
            for each in done:
                each.result()
            show(received(repository, files))


def _fetch(repository: Repository, file: RemoteFile) -> None:
    partial = repository.partial(file.etag)
    # A range counts the bytes as they are sent, so they must not be compressed.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    with partial.open("ab") as stream:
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
    """A large file's tag is its SHA-256. A small one has only had its size checked."""
    if not re.fullmatch(r"[0-9a-f]{64}", etag):
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == etag


@contextlib.contextmanager
def _bar(total: int, start: int) -> Iterator[Callable[[int], None]]:
    columns = (
        progress.TaskProgressColumn(),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console, hidden = Console(stderr=True), not sys.stderr.isatty()
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=total, completed=start)
        yield lambda count: bar.update(task, completed=count)
