"""A short run of scripts/soak.py."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "soak.py"


def test_a_short_soak(models):
    flags = ["--requests=60", "--clients=32", "--faults=2", f"--models-dir={models}"]
    done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
