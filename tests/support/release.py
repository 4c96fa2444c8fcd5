"""The last release, run from the repository's history on the libraries that are installed now."""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.server import environment

# .ci/run reads this line.
COMMIT = "e38d003563fb1ea64d462ac4c0a4a713165c9e76"
ROOT = Path(__file__).parents[2]


def extract(folder):
    """Write the release's files into the folder. Skips the test in a clone that lacks them."""
    git = ["git", "-C", ROOT]
    present = [*git, "cat-file", "-e", COMMIT]
    if not shutil.which("git") or subprocess.run(present, capture_output=True).returncode:
        pytest.skip(f"needs the last release, commit {COMMIT[:7]}: run `git fetch --unshallow`")
    archive = subprocess.run([*git, "archive", COMMIT], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    # If the installed package won over PYTHONPATH, the tests would compare it with itself.
    imported = python(folder, "-c", "import mlxserve; print(mlxserve.__file__)")
    assert Path(imported.strip()).is_relative_to(folder)
    return folder


def python(package_root, *arguments):
    """What Python prints when it imports mlxserve from that folder."""
    command = [sys.executable, "-P", *arguments]
    env = environment(PYTHONPATH=package_root)
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout
