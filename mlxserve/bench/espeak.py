"""Makes speech for the workloads that need some."""

import shutil
import subprocess

from mlxserve.protocol.errors import ServeError


def spoken(text: str) -> bytes:
    """A WAV file of espeak-ng saying the text, in mono with 16 bits a sample."""
    program = shutil.which("espeak-ng")
    if program is None:
        raise ServeError("this workload makes its speech with espeak-ng: install it first")
    command = [program, "-v", "en-us", "-s", "150", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout
