"""Where a model's name leads, which a pull or a changed link can move."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from mlxserve.hub.catalog.repository import Repository


@dataclass(frozen=True)
class Origin:
    """A model's folder with no link resolved, or a revision of a repository in a Hub cache."""

    folder: Path
    revision: str | None = None

    def checkpoint(self) -> Path | None:
        """The resolved folder that it stands for now, or None if there is none."""
        with contextlib.suppress(OSError, RuntimeError):
            if self.revision is None:
                return self.folder.resolve(strict=True)
            if snapshot := Repository(self.folder).snapshots().get(self.revision):
                return snapshot.resolve()
        return None
