"""What commands print. Names and answers come from elsewhere, and must not steer the terminal."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """With its escape codes spelled out. Lines and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", r"\n").replace("\t", r"\t")


def note(text: str) -> None:
    """A line that is no part of a command's result."""
    print(one_line(text), file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """A row is one line however narrow the terminal, so that a name can be copied whole."""
    from rich.cells import cell_len, set_cell_size

    cells = [["-" if each is None else one_line(str(each)) for each in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
