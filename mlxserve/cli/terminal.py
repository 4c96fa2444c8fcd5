"""Prints the commands' output. Names and answers are untrusted, so escape codes are defused."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spell out control characters, apart from newlines and tabs."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Spell out every control character, including newlines and tabs."""
    return escape_controls(text).replace("\n", r"\n").replace("\t", r"\t")


def note(text: str) -> None:
    """Print a line on standard error, for anything that is not a command's result."""
    print(one_line(text), file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns, with None as a dash.

    A row never wraps or is cut, however narrow the terminal, so that a name can be copied whole.
    """
    from rich.cells import cell_len, set_cell_size

    cells = [["-" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
