"""`uv run` and CI install the same versions."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def pins(lines):
    return {(pin.name, str(pin.specifier)) for pin in map(Requirement, lines)}


def test_pyproject_has_the_pins_of_the_constraints_file():
    uv_settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    copied = pins(uv_settings["constraint-dependencies"])
    original = pins((ROOT / "constraints.txt").read_text().splitlines())
    assert copied == original, "run scripts/copy_pins.py"
