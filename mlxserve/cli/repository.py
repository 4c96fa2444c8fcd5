"""One repository in the Hugging Face cache, in the layout that other programs expect.

Files arrive in `blobs`, where nothing looks for a model. Only when all are there does a snapshot
link to them, weights last, and then `refs/main` name it. So a pull can die at any point.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mlxserve.cli.library import PULLING
from mlxserve.hub.catalog import HUB_PREFIX, hub_cache, receipt
from mlxserve.hub.files import WEIGHT_PATTERNS

_PARTIAL = ".mlxserve.incomplete"


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def named(cls, name: str) -> "Repository":
        return cls(hub_cache() / (HUB_PREFIX + name.replace("/", "--")))

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def partial(self, etag: str) -> Path:
        return self.blob(etag + _PARTIAL)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    @contextlib.contextmanager
    def locked(self, if_held: Callable[[], None]) -> Iterator[None]:
        """Against other pulls and removals. The lock is waited for, unless `if_held` raises."""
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
        (self.folder / PULLING).touch()
        for name in ("blobs", "snapshots", "refs"):
            (self.folder / name).mkdir(exist_ok=True)

    def publish(self, commit: str, etags: Mapping[str, str], code_left_out: list[str]) -> None:
        snapshot = self.snapshot(commit)
        for name in sorted(etags, key=_is_weights):
            link, blob = snapshot / name, self.blob(etags[name])
            # No blob means that the file itself is there, as in a cache that was copied.
            if blob.exists() and not (link.exists() and link.samefile(blob)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))
        receipt(snapshot).parent.mkdir(exist_ok=True)
        receipt(snapshot).write_text("\n".join(code_left_out), encoding="utf-8")
        # The mark of an unfinished pull becomes the reference, so both change in one step.
        (self.folder / PULLING).write_text(commit)
        (self.folder / PULLING).replace(self.folder / "refs" / "main")
        # These are of a revision that was superseded before its pull was resumed.
        for stale in self.folder.glob(f"blobs/*{_PARTIAL}"):
            stale.unlink()


def lacks_code(snapshot: Path) -> bool:
    """Whether its pull left Python files out, for want of --trust-remote-code."""
    return receipt(snapshot).is_file() and receipt(snapshot).stat().st_size > 0


def _is_weights(name: str) -> bool:
    return "/" not in name and any(Path(name).match(pattern) for pattern in WEIGHT_PATTERNS)
