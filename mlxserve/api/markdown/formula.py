"""TeX as MathML, by latex2mathml, fitted to MathML Core, which is all that Chromium draws."""

import html
import re
import unicodedata
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element

# TeX that the library misreads, and the same in TeX that it reads.
_REWRITES = [
    (r"(\\(?:begin|end))\{(?:aligned|align|eqnarray)\*?\}", r"\1{align*}"),
    (r"(\\(?:begin|end))\{(?:gathered|gather|multline)\*?\}", r"\1{matrix}"),
    (r"(\\(?:begin|end))\{dcases\}", r"\1{cases}"),
    # A matrix's brackets would grow with whatever stands beside it.
    (r"\\begin\{[pbBvV]matrix\}", r"{\g<0>"),
    (r"\\end\{[pbBvV]matrix\}", r"\g<0>}"),
    (r"\\\\\[[\d.]+[a-z]{2}\]", r"\\\\"),
    (r"\\label\{[^{}]*\}", ""),
    # A model means per cent, and not that the rest of the line is a comment.
    (r"(?<!\\)%", r"\\%"),
]
# Not `href`, `style`, `class` or `id`, which TeX can set too.
_ATTRIBUTES = re.compile(
    r"display(style)?|scriptlevel|math(color|size)|stretchy|fence|form|accent(under)?|largeop"
    r"|movablelimits|(min|max)size|[lr]space|width|height|depth|voffset|linethickness|notation"
    r"|column(align|lines|spacing)|rowlines"
)
_ARITY = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
_OPERATORS = set("±:;⟹⟸⟺⟶⟵⟷⟼")
_LIMITS = {"lim", "max", "min", "sup", "inf"}
_FUNCTIONS = {name.removeprefix("\\") for name in FUNCTIONS}
_THIN_SPACES = {"lspace": "0.17em", "rspace": "0.17em"}


def formula(tex: str, display: str) -> list[Any] | None:
    """Return a `math` element, or None if this is not TeX. `display` is "inline" or "block"."""
    if tex.count(r"\begin{") != tex.count(r"\end{"):
        return None
    for pattern, replacement in _REWRITES:
        tex = re.sub(pattern, replacement, tex)
    if r"\\" in tex and r"\begin" not in tex and r"\substack" not in tex:
        # Lines break only in a table.
        table = "align*" if "&" in tex else "matrix"
        tex = rf"\begin{{{table}}}{tex}\end{{{table}}}"
    try:
        return _node(convert_to_element(tex, display=display))
    except Exception:
        # The library's errors share no base, and broken input raises built-in ones too.
        return None


def _node(element: Element) -> list[Any]:
    tag, text = element.tag, html.unescape(element.text or "")
    if len(element) != _ARITY.get(tag, len(element)):
        raise ValueError(f"{tag} lacks an argument")
    attributes = {name: value for name, value in element.items() if _ATTRIBUTES.fullmatch(name)}
    variant = element.get("mathvariant")
    if tag == "mtext":
        text = re.sub(r"\\([%$&#_{}])", r"\1", text)
    elif tag == "mi" and text in _FUNCTIONS:
        tag, attributes = "mo", _THIN_SPACES.copy()
    elif tag == "mi" and text in _OPERATORS:
        tag = "mo"
    elif tag == "mo" and text in _LIMITS:
        attributes |= _THIN_SPACES | {"movablelimits": "true"}
    elif tag == "mi" and text.isascii() and text.isalpha() and text != element.text:
        # An upright letter comes as its character reference.
        variant = "normal"
    if tag == "msub" and element[0].text in _LIMITS:
        tag = "munder"
    if variant == "normal":
        attributes["mathvariant"] = variant
    elif variant:
        text = "".join(_styled(character, variant) for character in text)
    return [tag, attributes, *filter(None, [text]), *map(_node, element)]


def _styled(character: str, variant: str) -> str:
    """Return Unicode's bold, script or other form of a character, if it has one."""
    name = re.sub(r"LATIN |GREEK |LETTER ", "", unicodedata.name(character, ""))
    style = variant.upper().replace("BOLD-", "BOLD ")
    # The letters that Unicode had first, such as the real numbers' R, have shorter names.
    for candidate in (f"MATHEMATICAL {style} {name}", f"{style} {name}"):
        try:
            return unicodedata.lookup(candidate)
        except KeyError:
            continue
    return character
