"""The Markdown that models write: CommonMark, GitHub's additions and TeX, with HTML as text."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, list_block
from markdown_it.rules_inline import StateInline, emphasis

from mlxserve.api.markdown.tables import mask_pipes, unmask_pipes

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_INLINE_MATH = re.compile(
    r"""
      \\\( (?P<parentheses> .{1,2000}? ) \\\)
    | \\\[ (?P<brackets> .{1,2000}? ) \\\]
    | (?<!\$) \$\$ (?P<double> (?:\\.|[^\\$`])+ ) \$\$ (?![\d$])
    # A single $ has a space inside at both ends or at neither. A digit beside it means a price.
    | (?<![\w$]) \$ (?P<hugged> (?!\s) (?:\\.|[^\\$`\n])+ (?<!\s) ) \$ (?![\w${])
    | (?<![\w$]) \$ (?P<ordinal> [a-z] ) \$ (?=th\b)
    | (?<![\w$]) (?<!\d\ ) \$ (?P<spaced> \ (?:\\.|[^\\$`\n])+ \ ) \$ (?![\w$]|\ \d)
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_TEX_SIGN = re.compile(r"[\\^_{=]")
_PROSE = re.compile(
    r"\*\*|\s[a-z]{3}|[a-z]{3}\s|\s(?:or|to)\s|^[\d.,]+\s*[^\x00-\u2000\u2100-\u2bff]"
)
_DISPLAY_OPENER = re.compile(r"\$\$|\\\[|\\begin(\{[a-zA-Z]+\*?\})")
_MAX_DISPLAY_LINES = 200
_DUNDER = re.compile(r"__(?:[a-z][a-z\d_]{0,60}?|[A-Z][A-Z\d_]{0,60}?)__(?!\w)")
_YEAR = re.compile(r"\d{4,}[.)]")


def create_parser() -> MarkdownIt:
    options = {"html": False, "linkify": True, "tasklists": True, "inline_definitions": True}
    parser = MarkdownIt("js-default", options)
    parser.validateLink = lambda url: bool(_LINK.match(url))  # type: ignore[method-assign]
    # Otherwise a file's name, such as main.py, is a link.
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False})
    parser.inline.ruler.before("escape", "math", _inline_math)
    parser.inline.ruler.before("emphasis", "dunder", _dunder)
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.push("break", _line_break)
    parser.block.ruler.before("table", "math", _display_math, {"alt": ["paragraph"]})
    parser.block.ruler.at("list", _list, {"alt": ["paragraph", "reference", "blockquote"]})
    parser.core.ruler.before("block", "mask_pipes", mask_pipes)
    parser.core.ruler.after("block", "unmask_pipes", unmask_pipes)
    return parser


def _inline_math(state: StateInline, silent: bool) -> bool:
    """Parse a formula within a line. Prices, and brackets that are only escaped, stay text."""
    match = _INLINE_MATH.match(state.src, state.pos, state.posMax)
    if not match or not match.lastgroup:
        return False
    kind, tex = match.lastgroup, match[match.lastgroup]
    doubtful = kind == "brackets" or (kind != "parentheses" and _PROSE.search(tex))
    if doubtful and not _TEX_SIGN.search(tex):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content, token.markup = tex, match[0]
        token.info = "block" if kind in ("brackets", "double") else "inline"
    state.pos = match.end()
    return True


def _display_math(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a formula on lines of its own, which may look like a list, a table or a heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    opener = _DISPLAY_OPENER.match(line(start))
    if not opener or state.is_code_block(start):
        return False
    environment = opener[1]
    if environment:
        closer = rf"\end{environment}"
    else:
        closer = {"$$": "$$", r"\[": r"\]"}[opener[0]]
    stop = min(end, start + _MAX_DISPLAY_LINES)
    if state.src.find(closer, state.bMarks[start], state.eMarks[stop - 1]) < 0:
        return False
    source = ""
    for number in range(start, stop):
        source += line(number) + "\n"
        tex, closed, rest = source[opener.end() :].partition(closer)
        if closed:
            break
    if not closed or rest.strip() or not tex.strip():
        return False
    if number == start and _PROSE.search(tex) and not _TEX_SIGN.search(tex):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content = source if environment else tex
        token.markup = source.strip()
        token.info = "block"
        token.map = [start, number + 1]
        state.line = number + 1
    return True


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a list, unless it would start at a number that is more likely a year, as in `1969.`."""
    if _YEAR.match(state.src, state.bMarks[start] + state.tShift[start]):
        return False
    return list_block(state, start, end, silent)


def _dunder(state: StateInline, silent: bool) -> bool:
    """Parse a name such as `__init__` as text, where CommonMark would make it bold."""
    match = _DUNDER.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Parse emphasis as CommonMark does, but for the cases where models mean something else."""
    start, first = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    marks = state.src[start : state.pos]
    before = state.src[start - 1 : start] or " "
    after = state.src[state.pos : state.pos + 1] or " "
    sides = before + after
    for delimiter in state.delimiters[first:]:
        if marks == "*" and sides.isascii() and sides.isalnum():
            # A product, such as 2*3*4.
            delimiter.open = delimiter.close = False
        elif marks == "**" and sides.isascii() and before.isalnum() and after.isdigit():
            # A power, such as x**2.
            delimiter.open = False
        elif marks == "**" and any(unicodedata.east_asian_width(side) in "WF" for side in sides):
            # Chinese and Japanese put no space between punctuation and the next word.
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
    return True


def _line_break(state: StateInline, silent: bool) -> bool:
    """Parse `<br>`, the only way to break a line in a table's cell."""
    match = _BREAK.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = match.end()
    return True
