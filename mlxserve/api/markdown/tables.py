"""Keeps a table's cells whole where a model writes a pipe inside one, as in `$|x|$`.

GitHub's tables end a cell at every pipe, and drop the cells that are then too many. So before the
blocks are parsed, the pipes that would overfill a row are masked, and afterwards they are put back.
"""

import re

from markdown_it.rules_core import StateCore

# The parser has replaced every one of these in the text by then.
_MASK = "\0"
_RULE = re.compile(r"[> ]*+\|?(?: *+:?-++:? *+\|)*+ *+(?::?-++:?)? *")
_PIPE = re.compile(r"(?<!\\)\|")
_SPAN = re.compile(
    r"""
      (?<!`) (?P<ticks> `+ ) (?!`) .{1,500}? (?<!`) (?P=ticks) (?!`)
    | \\\( .{1,500}? \\\)
    | \$\$ [^$]{1,500} \$\$
    | (?<![\w$]) \$ (?!\s) [^$]{1,500} (?<!\s) \$ (?![\w$])
    | (?<![\w$]) \$\ (?!\|\ ) [^$]{1,500} \ \$ (?![\w$])
    """,
    re.VERBOSE,
)


def mask_pipes(state: StateCore) -> None:
    """Mask the pipes that would give a table's row more cells than the rule under its head has."""
    lines = state.src.split("\n")
    width = 0
    for number, line in enumerate(lines):
        if not line.strip("> \t"):
            width = 0
        elif width:
            lines[number] = _with_surplus_masked(_with_spans_masked(line, width), width)
        elif number and "|" in line and "-" in line and _RULE.fullmatch(line):
            width = len(_separators(line)) + 1
            lines[number - 1] = _with_spans_masked(lines[number - 1], width)
    state.src = "\n".join(lines)


def unmask_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content = unmasked(token.content)
        token.markup = unmasked(token.markup)
        token.info = unmasked(token.info)


def unmasked(text: str) -> str:
    return text.replace(_MASK, "|")


def _separators(row: str) -> list[int]:
    """The positions of the pipes between a row's cells, without those that enclose the row."""
    first, last = len(row) - len(row.lstrip("> \t")), len(row.rstrip()) - 1
    return [pipe.start() for pipe in _PIPE.finditer(row) if first < pipe.start() < last]


def _with_spans_masked(row: str, width: int) -> str:
    """Mask the pipes in code and formulas, until the row has no cells too many."""
    surplus = len(_separators(row)) + 1 - width

    def masked(span: re.Match[str]) -> str:
        nonlocal surplus
        text, count = _PIPE.subn(_MASK, span[0])
        if count > surplus:
            return span[0]
        surplus -= count
        return text

    return _SPAN.sub(masked, row) if surplus > 0 else row


def _with_surplus_masked(row: str, width: int) -> str:
    """Join the cells that are still too many to the last one, so that none is dropped."""
    characters = list(row)
    for position in _separators(row)[width - 1 :]:
        characters[position] = _MASK
    return "".join(characters)
