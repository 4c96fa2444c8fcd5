"""Writes the tables of docs/settings.md from the declarations. --check only compares them."""

import re
import sys
from pathlib import Path

from mlxserve.settings.declared import OPTIONS, describe_default, flag_name
from mlxserve.settings.options import Edit
from mlxserve.settings.types import SWITCH

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
TABLE = re.compile(r"(<!-- generated: (server|model) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADER = "| Flag | Default | Meaning | An edit needs |\n|---|---|---|---|\n"
EDITS = {Edit.NOTHING: "", Edit.RELOAD: "reload", Edit.RESTART: "restart"}


def row(name):
    """One setting's table row."""
    option = OPTIONS[name]
    if option.type is SWITCH:
        flags, unset = f"`{flag_name(name)}`", "off"
    else:
        flags, unset = f"`{flag_name(name)} {option.type.placeholder}`", "none"
    if name == "model":
        flags = f"`-m`, {flags}"
    cells = flags, describe_default(name) or unset, option.help, EDITS[option.edit]
    return f"| {' | '.join(cells)} |\n"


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
