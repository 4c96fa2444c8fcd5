"""One repository in the Hugging Face cache, in the layout that other programs expect.

Files arrive in `blobs`, where nothing looks for a model. Only when all are there does a snapshot
link to them, weights last, and only then does a file in `refs` name it. So a pull may be killed
at any point.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from mlxserve.hub.checkpoint.files import matching
from mlxserve.hub.checkpoint.inspect import looks_downloaded
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.hub.names import HUB_PREFIX, MAIN

# A file that is in a repository from the start of a pull to its end. It holds the revision.
PULLING = ".mlxserve-pulling"
# A folder in a repository, with a file for each revision that a pull has completed.
_RECEIPTS = ".mlxserve-pulled"
_PARTIAL = ".mlxserve.incomplete"


def hub_cache() -> Path:
    """The folder where huggingface_hub keeps its downloads. Asking it would cost a slow import."""
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    if not folder:
        cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        hf_home = os.environ.get("HF_HOME") or f"{cache_home}/huggingface"
        folder = f"{hf_home}/hub"
    return Path(os.path.expandvars(Path(folder).expanduser()))


class Repository:
    """A repository's folder: its blobs, snapshots and references. Pulls and removals lock it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def named(cls, name: str, cache: Path) -> "Repository":
        return cls(cache / (HUB_PREFIX + name.replace("/", "--")))

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def partial(self, etag: str) -> Path:
        """Where a blob is written until it is complete."""
        return self.blob(etag + _PARTIAL)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def reference(self, revision: str) -> Path:
        """The file that holds the commit of a branch or a tag."""
        return self.folder / "refs" / revision

    def commits(self) -> dict[str, str]:
        """The commit of each revision in `refs`."""
        refs = self.folder / "refs"
        files = sorted(filter(Path.is_file, refs.glob("**/[!.]*")))
        return {
            str(file.relative_to(refs)): file.read_text(errors="replace").strip() for file in files
        }

    def unfinished_revision(self) -> str:
        """The revision whose pull was interrupted. Other programs do not record theirs."""
        with contextlib.suppress(OSError):
            return (self.folder / PULLING).read_text("utf-8", "replace") or MAIN
        return MAIN

    def begin(self, revision: str) -> None:
        """Mark a pull as unfinished, and create the folders that it writes to."""
        (self.folder / PULLING).write_text(revision, encoding="utf-8")
        for name in ("blobs", "snapshots", "refs"):
            (self.folder / name).mkdir(exist_ok=True)

    def publish(
        self, revision: str, commit: str, etags: Mapping[str, str], skipped_code: list[str]
    ) -> None:
        """Link a snapshot to its blobs, given each file's etag, and point `revision` at it."""
        snapshot = self.snapshot(commit)
        # The top-level weights are linked last, since a scan takes them as a finished download.
        weights = [name for name in matching(etags, "*.safetensors", "*.npz") if "/" not in name]
        for name in sorted(etags, key=lambda name: name in weights):
            link, blob = snapshot / name, self.blob(etags[name])
            # With no blob, the snapshot holds the file itself, as in a cache that was copied.
            if blob.exists() and not (link.exists() and link.samefile(blob)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))
        receipt(snapshot).parent.mkdir(exist_ok=True)
        receipt(snapshot).write_text("\n".join(skipped_code), encoding="utf-8")
        self.reference(revision).parent.mkdir(parents=True, exist_ok=True)
        # One rename both removes the mark of an unfinished pull and updates the reference.
        (self.folder / PULLING).write_text(commit)
        (self.folder / PULLING).replace(self.reference(revision))
        # These belong to a revision that was superseded before its pull was resumed.
        for stale in self.folder.glob(f"blobs/*{_PARTIAL}"):
            stale.unlink()

    def snapshots(self) -> dict[str, Path]:
        """The complete snapshot of each revision, with `main` first.

        If `refs/main` names none, the newest complete snapshot stands in for it.
        """
        complete = {
            path.name: path for path in self.folder.glob("snapshots/*") if _is_complete(path)
        }
        if not complete:
            return {}
        newest = max(complete.values(), key=lambda snapshot: snapshot.stat().st_mtime)
        snapshots = {MAIN: newest}
        for revision, commit in self.commits().items():
            if commit in complete:
                snapshots[revision] = complete[commit]
        return snapshots


def receipt(snapshot: Path) -> Path:
    """The file that marks a snapshot as pulled by us. It lists any Python files that we skipped."""
    return snapshot.parent.parent / _RECEIPTS / snapshot.name


def code_was_skipped(snapshot: Path) -> bool:
    """Whether a snapshot's pull left Python files out, since --trust-remote-code was not set."""
    return receipt(snapshot).is_file() and receipt(snapshot).stat().st_size > 0


def _is_complete(snapshot: Path) -> bool:
    """Whether a snapshot's download finished. Other programs leave no receipt to say so."""
    if receipt(snapshot).exists():
        return bool(find_weights(snapshot))
    return looks_downloaded(snapshot)
