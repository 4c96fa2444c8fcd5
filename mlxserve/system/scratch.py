"""A worker's temporary folders, named after it so that another process can remove them."""

import os
import shutil
import tempfile
from pathlib import Path


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=_prefix(os.getpid()))


def remove_scratch_folders(pid: int) -> None:
    """Remove those that a process had no chance to."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix(pid)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(pid: int) -> str:
    return f"mlxserve-worker-{pid}-"
