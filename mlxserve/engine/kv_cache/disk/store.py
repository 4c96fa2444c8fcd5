"""One model's entries on disk. There is no index, so any number of servers can share them.

A span is named by where it starts and by a hash of the model and of every token up to and including
its first. So the names form a radix tree: a prompt follows a span as long as their tokens agree,
and looks up the next by its own hash there. A snapshot is named by the hash of all before it.
"""

import contextlib
import hashlib
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxserve.engine.kv_cache.disk import record
from mlxserve.engine.kv_cache.disk.record import DamagedError, RawArray, RawArrays
from mlxserve.system.disk_cache import SNAPSHOT, SOURCE, SPAN, DiskCacheFolder

log = logging.getLogger(__name__)

Keys = NDArray[np.int64]

FILE_TOKENS = 1024
# A shorter prompt is soon computed again, and is not worth the disk's wear.
MIN_TOKENS = 128
# To find what follows a span, the keys of at most this many files are read.
_MAX_CANDIDATES = 64


class Piece(NamedTuple):
    """A span's arrays, for the tokens from `start` on."""

    start: int
    arrays: RawArrays


class SpanFile(NamedTuple):
    """A span's file, and the positions that a prompt shares with it."""

    path: Path
    start: int
    end: int
    # The file's keys after those, if the prompt parts from it.
    branch: list[int]


@dataclass(frozen=True)
class SpanLayout:
    """The arrays of a span: the model's own, and then those of its drafter."""

    # With None, spans are taken as they are stored.
    num_model_arrays: int | None = None
    # The drafter's arrays for one token, filled with zeros.
    drafter: RawArrays = field(default_factory=list)

    def conform(self, arrays: RawArrays, tokens: int) -> RawArrays:
        """Adapt a span that was stored with another drafter, or none. This drafter gets zeros.

        That lowers its acceptance a little, where computing the prompt again would cost minutes.
        """
        count = self.num_model_arrays
        if count is None or _kinds(arrays[count:]) == _kinds(self.drafter):
            return arrays
        zeros = [raw and raw._replace(data=raw.data.repeat(tokens, 2)) for raw in self.drafter]
        return arrays[:count] + zeros


class DiskStore:
    """The spans and snapshots in one subfolder of the disk cache."""

    def __init__(
        self,
        folder: DiskCacheFolder,
        name: str,
        label: str = "",
        media_salt: str = "",
        layout: SpanLayout | None = None,
    ) -> None:
        """For `label`, see `identity.py`. Another `media_salt` makes all pictures miss."""
        self._folder = folder
        self.name = name
        self.layout = layout or SpanLayout()
        self._identity = name.encode()
        self._path = folder.path / name
        self._label = self._path / label
        self._media_salt = int(media_salt[:15] or "0", 16)
        self._checkpoint: Path | None = None

    @property
    def exists(self) -> bool:
        return any(name.endswith(SPAN) for name in _listed(self._path))

    @property
    def is_labelled(self) -> bool:
        return self._label.exists()

    def add_label(self) -> None:
        with contextlib.suppress(OSError):
            self._label.touch(0o600)

    def belongs_to(self, checkpoint: Path) -> None:
        """Say whose prompts these are, so that they go when that model is deleted."""
        self._checkpoint = checkpoint.resolve()
        with contextlib.suppress(OSError):
            self._add_source()

    def keys(self, keys: list[int]) -> Keys:
        """The prefix cache's keys, as this store's files are named by them."""
        salted = np.array(keys, np.int64)
        # A negative key stands for media, except for a first one that holds a request's salt.
        salted[1:][salted[1:] < 0] ^= self._media_salt
        return salted

    def length(self, keys: Keys) -> int:
        """How many of these keys it has spans for."""
        return max((file.end for file in self.chain(keys)), default=0)

    def first_spans(self) -> Iterator[tuple[list[int], RawArrays]]:
        """The keys and arrays of each span that starts a prompt."""
        for path in self._path.glob(f"0-*{SPAN}"):
            with self._missing_if_damaged(path):
                keys, arrays = record.read(path)
                yield np.frombuffer(keys, np.int64).tolist(), arrays

    def any_snapshot(self) -> RawArrays | None:
        for path in self._path.glob(f"*{SNAPSHOT}"):
            snapshot = self.read_snapshot(path)
            if snapshot:
                return snapshot
        return None

    def chain(self, keys: Keys) -> list[SpanFile]:
        """The spans that hold the longest start of these keys."""
        files: list[SpanFile] = []
        digest = hashlib.sha256(self._identity)
        start = num_hashed = 0
        while start < len(keys):
            digest.update(keys[num_hashed : start + 1].data)
            num_hashed = start + 1
            path = self._path / _file_name(start, digest.hexdigest(), SPAN)
            num_shared = 0
            with self._missing_if_damaged(path):
                stored = record.read_keys(path)
                num_shared = _shared(stored, keys[start:])
                if not num_shared:
                    # Its name says that its first key matches.
                    raise DamagedError("it is damaged")
            if not num_shared:
                break
            branch = np.frombuffer(stored, keys.dtype, len(stored) // keys.itemsize)[num_shared:]
            files.append(SpanFile(path, start, start + num_shared, branch.tolist()))
            start += num_shared
        return files

    def keys_after(self, keys: Keys) -> list[int]:
        """The keys of a span that begins where these keys end, if one is found.

        Its name depends on its own first key, so each span that starts at that position is tried.
        """
        digest = hashlib.sha256(self._identity + keys.tobytes())
        for path in itertools.islice(self._path.glob(f"{len(keys)}-*{SPAN}"), _MAX_CANDIDATES):
            with self._missing_if_damaged(path):
                stored = record.read_keys(path)
                named = digest.copy()
                named.update(stored[: keys.itemsize])
                if path.name == _file_name(len(keys), named.hexdigest(), SPAN):
                    following: list[int] = np.frombuffer(stored, keys.dtype).tolist()
                    return following
        return []

    def snapshots(self, keys: Keys) -> dict[int, Path]:
        """The files of the snapshots along these keys, by position, in order."""
        names = {name for name in _listed(self._path) if name.endswith(SNAPSHOT)}
        prefixes = {name.partition("-")[0] for name in names}
        positions = {int(prefix) for prefix in prefixes if prefix.isdecimal()}
        found = {}
        digest = hashlib.sha256(self._identity)
        num_hashed = 0
        for position in sorted(positions):
            if position > len(keys):
                break
            digest.update(keys[num_hashed:position].data)
            num_hashed = position
            name = _file_name(position, digest.hexdigest(), SNAPSHOT)
            if name in names:
                found[position] = self._path / name
        return found

    def read_span(self, file: SpanFile, keys: Keys) -> Piece | None:
        with self._missing_if_damaged(file.path):
            stored, arrays = record.read(file.path)
            # Another server may have put a different span under this name since it was found.
            if _shared(stored, keys[file.start : file.end]) == file.end - file.start:
                tokens = file.end - file.start
                return Piece(file.start, self.layout.conform(cut(arrays, 0, tokens), tokens))
        return None

    def read_snapshot(self, path: Path) -> RawArrays | None:
        with self._missing_if_damaged(path):
            return record.read(path)[1]
        return None

    def write_span(self, keys: Keys, start: int, arrays: RawArrays) -> None:
        """Write the span of these keys from `start` on."""
        self._write(self._name(keys[: start + 1], start, SPAN), keys[start:].tobytes(), arrays)

    def write_snapshot(self, keys: Keys, arrays: RawArrays) -> None:
        self._write(self._name(keys, len(keys), SNAPSHOT), b"", arrays)

    def touch(self, paths: list[Path]) -> None:
        """Count files as just used: the last first, so that a prompt is evicted from its end."""
        for path in reversed(paths):
            with contextlib.suppress(OSError):
                os.utime(path)

    def _name(self, keys: Keys, position: int, suffix: str) -> Path:
        digest = hashlib.sha256(self._identity + keys.tobytes()).hexdigest()
        return self._path / _file_name(position, digest, suffix)

    def _write(self, path: Path, keys: bytes, arrays: RawArrays) -> None:
        # A worker may outlive its model's files, and must not bring the prompts back.
        if self._checkpoint and not self._checkpoint.exists():
            return
        self._folder.make_room(size_of(arrays) + len(keys))
        self._path.mkdir(mode=0o700, exist_ok=True)
        self._add_source()
        record.write(path, keys, arrays)
        self.add_label()

    def _add_source(self) -> None:
        if self._checkpoint is None:
            return
        content = os.fsencode(self._checkpoint)
        source = self._path / f"{hashlib.sha256(content).hexdigest()[:32]}{SOURCE}"
        if not source.exists() or source.read_bytes() != content:
            source.touch(0o600)
            source.write_bytes(content)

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


def size_of(arrays: RawArrays) -> int:
    return sum(raw.data.nbytes for raw in arrays if raw)


def cut(arrays: RawArrays, start: int, end: int) -> RawArrays:
    return [raw and RawArray(raw.dtype, raw.data[:, :, start:end]) for raw in arrays]


def joined(pieces: list[Piece], start: int, end: int) -> RawArrays:
    """The arrays for these positions, out of pieces that follow one another."""
    ends = [*(piece.start for piece in pieces[1:]), end]
    parts = []
    for piece, piece_end in zip(pieces, ends, strict=True):
        if piece.start < end and piece_end > start:
            parts.append(cut(piece.arrays, max(start - piece.start, 0), end - piece.start))
    if len(parts) == 1:
        return parts[0]
    arrays: RawArrays = []
    for column in zip(*parts, strict=True):
        if column[0] is None:
            arrays.append(None)
        else:
            data = np.concatenate([raw.data for raw in column], axis=2)
            arrays.append(RawArray(column[0].dtype, data))
    return arrays


def _kinds(arrays: RawArrays) -> list[object]:
    return [raw and (raw.dtype, raw.data.shape[1], raw.data.shape[3]) for raw in arrays]


def _file_name(position: int, digest: str, suffix: str) -> str:
    return f"{position}-{digest[:32]}{suffix}"


def _shared(stored: bytes, keys: Keys) -> int:
    count = min(len(stored) // keys.itemsize, len(keys))
    differing = np.flatnonzero(np.frombuffer(stored, keys.dtype, count) != keys[:count])
    return int(differing[0]) if len(differing) else count


def _listed(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []
