"""Copy the pins of constraints.txt, or of the file given, into pyproject.toml.

uv run --no-project scripts/copy_pins.py [FILE]

`uv run` reads constraints only from pyproject.toml. With this copy it installs the versions that
CI tests, and we need not commit a lock file, which would name one package index.
"""

import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
ARRAY = re.compile(r"^constraint-dependencies = \[\n.*?^\]", re.DOTALL | re.MULTILINE)


def toml_array(constraints: str) -> str:
    """The pins as TOML. Only a package with several pins keeps its environment markers."""
    pins = [line.partition(" ; ")[::2] for line in constraints.splitlines()]
    counts = Counter(pin.partition("==")[0] for pin, _ in pins)
    plain, conditional = [], []
    for pin, marker in pins:
        if counts[pin.partition("==")[0]] == 1:
            plain.append(f'"{pin}",')
        else:
            conditional.append(f'"{pin}; {marker}",')
    lines = textwrap.wrap(" ".join(plain), 96, break_on_hyphens=False) + conditional
    return "constraint-dependencies = [\n" + "".join(f"    {line}\n" for line in lines) + "]"


if __name__ == "__main__":
    source = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "constraints.txt"
    project = ROOT / "pyproject.toml"
    text, count = ARRAY.subn(toml_array(source.read_text()), project.read_text())
    if count != 1:
        sys.exit(f"{project} has no constraint-dependencies array to replace")
    project.write_text(text)
