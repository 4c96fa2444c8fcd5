"""One repository in the Hugging Face cache, in the layout that other programs expect.

Files arrive in `blobs`, where nothing looks for a model. Only when all are there does a snapshot
link to them, weights last, and only then does `refs/main` name it. So a pull may be killed at any
point.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mlxserve.hub.files import find_weights, select_weights
from mlxserve.hub.inspect import looks_downloaded
from mlxserve.hub.names import HUB_PREFIX

# A file that is in a repository from the start of a pull to its end.
PULLING = ".mlxserve-pulling"
# A folder in a repository, with a file for each revision that a pull has completed.
_RECEIPTS = ".mlxserve-pulled"
_PARTIAL = ".mlxserve.incomplete"


def hub_cache() -> Path:
    """The folder where huggingface_hub keeps its downloads. Asking it would cost a slow import."""
    if folder := os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(folder).expanduser()
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("HF_HOME") or f"{caches}/huggingface").expanduser() / "hub"


class Repository:
    """A repository's folder: its blobs, its snapshots and its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def named(cls, name: str) -> "Repository":
        return cls(hub_cache() / (HUB_PREFIX + name.replace("/", "--")))

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def partial(self, etag: str) -> Path:
        """Where a blob is written until it is complete."""
        return self.blob(etag + _PARTIAL)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    @contextlib.contextmanager
    def locked(self, if_held: Callable[[], None]) -> Iterator[None]:
        """Hold the lock that excludes other pulls and removals.

        If another process holds it, `if_held` is called, and the lock is waited for unless that
        raises.
        """
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if_held()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                pass  # A network drive may have no locks.
            yield
        finally:
            os.close(descriptor)

    def begin(self) -> None:
        """Mark a pull as unfinished, and create the folders that it writes to."""
        (self.folder / PULLING).touch()
        for name in ("blobs", "snapshots", "refs"):
            (self.folder / name).mkdir(exist_ok=True)

    def publish(self, commit: str, etags: Mapping[str, str], skipped_code: list[str]) -> None:
        """Link a snapshot to its blobs, given each file's etag, and make it the current one."""
        snapshot = self.snapshot(commit)
        weights = select_weights(etags)
        for name in sorted(etags, key=lambda name: name in weights):
            link, blob = snapshot / name, self.blob(etags[name])
            # With no blob, the snapshot holds the file itself, as in a cache that was copied.
            if blob.exists() and not (link.exists() and link.samefile(blob)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))
        receipt(snapshot).parent.mkdir(exist_ok=True)
        receipt(snapshot).write_text("\n".join(skipped_code), encoding="utf-8")
        # One rename both removes the mark of an unfinished pull and updates the reference.
        (self.folder / PULLING).write_text(commit)
        (self.folder / PULLING).replace(self.folder / "refs" / "main")
        # These belong to a revision that was superseded before its pull was resumed.
        for stale in self.folder.glob(f"blobs/*{_PARTIAL}"):
            stale.unlink()

    def current_snapshot(self) -> Path | None:
        """The complete snapshot that `refs/main` names, or else the newest complete one."""
        snapshots = filter(_is_complete, self.folder.glob("snapshots/*"))
        main = self.folder / "refs" / "main"
        revision = main.read_text(errors="replace").strip() if main.is_file() else None
        return max(
            snapshots,
            key=lambda snapshot: (snapshot.name == revision, snapshot.stat().st_mtime),
            default=None,
        )


def receipt(snapshot: Path) -> Path:
    """The file that marks a snapshot as pulled by us. It lists any Python files that we skipped."""
    return snapshot.parent.parent / _RECEIPTS / snapshot.name


def code_was_skipped(snapshot: Path) -> bool:
    """Whether a snapshot's pull left Python files out, for want of --trust-remote-code."""
    return receipt(snapshot).is_file() and receipt(snapshot).stat().st_size > 0


def _is_complete(snapshot: Path) -> bool:
    """Whether a snapshot's download finished. Other programs leave no receipt to say so."""
    if receipt(snapshot).exists():
        return bool(find_weights(snapshot))
    return looks_downloaded(snapshot)
