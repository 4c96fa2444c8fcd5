"""One model's entries on disk. There is no index, so any number of servers can share them.

A span is named by where it starts and by a hash of the model and of every token up to and including
its first. So the names form a radix tree: a prompt follows a span as long as their tokens agree,
and looks up the next by its own hash there. A snapshot is named by the hash of all before it.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.disk_cache import SNAPSHOT, SPAN, DiskCacheFolder
from mlxserve.worker.generate.kv_cache.disk import record
from mlxserve.worker.generate.kv_cache.disk.record import Arrays, Bytes, DamagedError

log = logging.getLogger(__name__)

Keys = NDArray[np.int64]
# Arrays for the tokens from this position on.
Piece = tuple[int, Arrays]

_FILE_TOKENS = 1024


class Link(NamedTuple):
    """A span, of which the prompt shares this much."""

    path: Path
    start: int
    end: int


class DiskStore:
    def __init__(self, folder: DiskCacheFolder, identity: str) -> None:
        self._folder = folder
        self._identity = identity.encode()
        self._path = folder.path / identity

    def chain(self, keys: Keys) -> list[Link]:
        """The spans that hold the longest start of these keys."""
        links: list[Link] = []
        digest, at, hashed = hashlib.sha256(self._identity), 0, 0
        while at < len(keys):
            digest.update(keys[hashed : (hashed := at + 1)].data)
            path, shared = self._path / _file_name(at, digest.hexdigest(), SPAN), 0
            with self._missing_if_damaged(path):
                if not (shared := _shared(record.read_keys(path), keys[at:])):
                    raise DamagedError("it is damaged")
            if not shared:
                break
            links.append(Link(path, at, at := at + shared))
        return links

    def snapshots(self, keys: Keys) -> dict[int, Path]:
        """By position, in order."""
        names = {name for name in _listed(self._path) if name.endswith(SNAPSHOT)}
        numbers = {int(n) for name in names if (n := name.partition("-")[0]).isdecimal()}
        digest, hashed, found = hashlib.sha256(self._identity), 0, {}
        for at in sorted(number for number in numbers if number <= len(keys)):
            digest.update(keys[hashed : (hashed := at)].data)
            if (name := _file_name(at, digest.hexdigest(), SNAPSHOT)) in names:
                found[at] = self._path / name
        return found

    def read_span(self, link: Link, keys: Keys) -> Piece | None:
        with self._missing_if_damaged(link.path):
            stored, arrays = record.read(link.path)
            # Another server may have put a different span under this name since it was found.
            if _shared(stored, keys[link.start : link.end]) == link.end - link.start:
                return link.start, cut(arrays, 0, link.end - link.start)
        return None

    def read_snapshot(self, path: Path) -> Arrays | None:
        with self._missing_if_damaged(path):
            return record.read(path)[1]
        return None

    def write_spans(self, keys: Keys, pieces: list[Piece]) -> None:
        """Only the tokens that are not there yet."""
        links = self.chain(keys)
        paths = [link.path for link in links]
        for start in range(links[-1].end if links else 0, len(keys), _FILE_TOKENS):
            end = min(start + _FILE_TOKENS, len(keys))
            paths.append(self._name(keys[: start + 1], start, SPAN))
            self._write(paths[-1], keys[start:end].tobytes(), joined(pieces, start, end))
        self.touch(paths)

    def write_snapshot(self, keys: Keys, arrays: Arrays) -> None:
        self._write(self._name(keys, len(keys), SNAPSHOT), b"", arrays)

    def touch(self, paths: list[Path]) -> None:
        """The last first, so that a prompt is evicted from its end."""
        for path in reversed(paths):
            with contextlib.suppress(OSError):
                os.utime(path)

    def _name(self, keys: Keys, position: int, suffix: str) -> Path:
        digest = hashlib.sha256(self._identity + keys.tobytes()).hexdigest()
        return self._path / _file_name(position, digest, suffix)

    def _write(self, path: Path, keys: bytes, arrays: Arrays) -> None:
        self._folder.make_room(size_of(arrays) + len(keys))
        self._path.mkdir(mode=0o700, exist_ok=True)
        record.write(path, keys, arrays)

    @contextlib.contextmanager
    def _missing_if_damaged(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (DamagedError, OSError) as error:
            log.warning("The disk cache dropped %s: %s", path, error)
            with contextlib.suppress(OSError):
                path.unlink()


def size_of(arrays: Arrays) -> int:
    return sum(each.data.nbytes for each in arrays if each)


def cut(arrays: Arrays, start: int, end: int) -> Arrays:
    return [each and Bytes(each.dtype, each.data[:, :, start:end]) for each in arrays]


def joined(pieces: list[Piece], start: int, end: int) -> Arrays:
    """These positions, out of pieces that follow one another."""
    ends = [*(at for at, _ in pieces[1:]), end]
    parts = [
        cut(arrays, max(start - at, 0), end - at)
        for (at, arrays), until in zip(pieces, ends, strict=True)
        if at < end and until > start
    ]
    if len(parts) == 1:
        return parts[0]
    return [
        column[0] and Bytes(column[0].dtype, np.concatenate([each.data for each in column], axis=2))
        for column in zip(*parts, strict=True)
    ]


def _file_name(position: int, digest: str, suffix: str) -> str:
    return f"{position}-{digest[:32]}{suffix}"


def _shared(stored: bytes, keys: Keys) -> int:
    count = min(len(stored) // keys.itemsize, len(keys))
    differing = np.flatnonzero(np.frombuffer(stored, keys.dtype, count) != keys[:count])
    return int(differing[0]) if len(differing) else count


def _listed(folder: Path) -> list[str]:
    return [each.name for each in folder.iterdir()] if folder.is_dir() else []
