"""Writes the tables of docs/settings.md from the declarations. --check only compares them."""

import re
import sys
from pathlib import Path

from mlxserve.settings.declared import OPTIONS, flag_name, help_for

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
TABLE = re.compile(r"(<!-- generated: (server|model) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADER = "| Flag | Default | Meaning |\n|---|---|---|\n"


def row(name):
    """One setting's table row, from its help text."""
    option = OPTIONS[name]
    meaning, _, default = help_for(name).partition(" (default")
    default = re.sub(r"^, or 0: (.*)", r"\1, or 0", default[:-1]).removeprefix(": ")
    flag = " ".join(filter(None, [flag_name(name), option.metavar]))
    flags = ", ".join(f"`{spelling}`" for spelling in (option.short, flag) if spelling)
    return (
        f"| {flags} | {default or 'none' if option.metavar else default or 'off'} | {meaning} |\n"
    )


def table(found):
    """The new text for a match of TABLE."""
    names = [name for name, option in OPTIONS.items() if option.per_model == (found[2] == "model")]
    return "".join([found[1], HEADER, *map(row, names), found[3]])


if __name__ == "__main__":
    text, count = TABLE.subn(table, PAGE.read_text())
    if count != 2:
        sys.exit(f"{PAGE} has lost a marker")
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(text)
    elif text != PAGE.read_text():
        sys.exit(f"{PAGE} is out of date: run scripts/settings_reference.py")
