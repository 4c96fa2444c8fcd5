"""A short run of scripts/soak."""

import subprocess
import sys
from pathlib import Path


def test_a_short_soak(models):
    flags = ["--requests=40", "--faults=2", "--excesses=5", f"--models-dir={models}"]
    command = [sys.executable, "-m", "scripts.soak", *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
