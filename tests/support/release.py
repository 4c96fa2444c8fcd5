"""The releases, run from the repository's history on the libraries that are installed now."""

import ast
import functools
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import declarations
from tests.support.server import environment

# Oldest first. .ci/run reads these commits.
RELEASES = [
    "e38d003563fb1ea64d462ac4c0a4a713165c9e76",
    "e2afd69cfdce88b1718c1fb52746ddf209fcfa29",
]
ROOT = Path(__file__).parents[2]


@functools.cache
def extract(commit, parent):
    """A folder with a release's files. Skips the test in a clone that lacks them."""
    folder = parent / f"release-{commit[:7]}"
    git = ["git", "-C", ROOT]
    present = [*git, "cat-file", "-e", commit]
    if not shutil.which("git") or subprocess.run(present, capture_output=True).returncode:
        pytest.skip(f"needs the release {commit[:7]}: run `git fetch --unshallow`")
    archive = subprocess.run([*git, "archive", commit], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    # If the installed package won over PYTHONPATH, the tests would compare it with itself.
    imported = python(folder, "-c", "import mlxserve; print(mlxserve.__file__)")
    assert Path(imported.strip()).is_relative_to(folder)
    return folder


@functools.cache
def declared_by(release):
    """A release's command line, settings, routes and gRPC contract."""
    return ast.literal_eval(python(release, declarations.__file__))


def python(package_root, *arguments):
    """What Python prints when it imports mlxserve from that folder."""
    command = [sys.executable, "-P", *arguments]
    env = environment(PYTHONPATH=package_root)
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout
