"""Regular expressions for llguidance: a client's in its syntax, and those that we write."""

import itertools
import re
from collections.abc import Iterable

from mlxserve.engine.sampling.grammar.validation import cause_of, schema_error

_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ESCAPE = r"\\[pPux]\{[^}]*\}|\\."
_PATTERN_PIECE = re.compile(
    rf"{_ESCAPE}|\{{\d+(,\d*)?\}}|\[(?P<members>({_POSIX_CLASS}|\\.|[^\]\\])*)\]|[{{}}]", re.DOTALL
)
_CLASS_PIECE = re.compile(rf"{_POSIX_CLASS}|-?\\[dDsSwW]-?|\\.|[\[&~]", re.DOTALL)
# Each stands for its own character in JavaScript, and is an error or an assertion in Rust.
_NEEDLESS_ESCAPES = {r"\<": "<", r"\>": ">"}

# The formats that llguidance knows.
KNOWN_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
# Formats that any string has.
FREE_FORMATS = frozenset(
    {"", "string", "text", "textarea", "password", "binary", "path", "file-path", "directory-path"}
)
# Wider formats, each of whose values can also be written in a known one.
FORMAT_SYNONYMS = {"url": "uri", "iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_HEX = "[0-9a-fA-F]"
# The pieces of RFC 3986's grammar. No host is an IPv6 address.
_PLAIN = f"([A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"({_PLAIN}|[:@])"
_PATH = f"(/{_SEGMENT}*)*"
_FROM_ROOT = f"//(({_PLAIN}|:)*@)?{_PLAIN}*(:[0-9]*)?{_PATH}|/({_SEGMENT}+{_PATH})?"
_ABSOLUTE = f"[A-Za-z][A-Za-z0-9+.-]*:({_FROM_ROOT}|{_SEGMENT}+{_PATH})?"
_RELATIVE = f"{_FROM_ROOT}|({_PLAIN}|@)+{_PATH}"
_QUERY = f"({_SEGMENT}|[/?])*"
FORMAT_PATTERNS = {
    "uri-reference": rf"^({_ABSOLUTE}|{_RELATIVE})?(\?{_QUERY})?(#{_QUERY})?$",
    "byte": _BASE64,
    "base64": _BASE64,
    "json-pointer": "^(/([^/~]|~[01])*)*$",
    "uuid4": f"^{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$",
}


def rust_pattern(pattern: str) -> str:
    """Escape what is literal in JavaScript's and Python's patterns, and an operator in Rust's.

    That is a brace outside a repetition. Inside a class it is `[`, `&&`, `~~`, and a hyphen beside
    a class such as `\\w`.
    """
    return _PATTERN_PIECE.sub(_translate_piece, pattern)


def _translate_piece(piece: re.Match[str]) -> str:
    text, members = piece[0], piece["members"]
    if members == "^":
        return r"[\s\S]"
    if members is not None:
        return f"[{_CLASS_PIECE.sub(_translate_member, members)}]"
    if text in ("{", "}"):
        return "\\" + text
    return _NEEDLESS_ESCAPES.get(text, text)


def _translate_member(piece: re.Match[str]) -> str:
    text = piece[0]
    if text in ("[", "&", "~"):
        return "\\" + text
    if re.search(r"\\[dDsSwW]", text):
        return text.replace("-", r"\-")
    return _NEEDLESS_ESCAPES.get(text, text)


def pattern_problem(pattern: str) -> str:
    """Why a pattern in Rust's syntax cannot be enforced, or "" if it can."""
    problem = schema_error({"type": "string", "pattern": pattern})
    if not problem:
        return ""
    if problem.startswith("lookarounds"):
        return "it has a word boundary, or an anchor in its middle"
    # A syntax error draws the pattern first, and gives its cause last.
    return cause_of(problem.rpartition("error: ")[2])


def none_of(texts: Iterable[str]) -> str:
    """A pattern for any string but these."""
    return f"^{_other_than(sorted(set(texts)))}$"


def _other_than(texts: list[str]) -> str:
    """A string is none of these if it ends too early, differs here, or differs further on."""
    options = [] if "" in texts else [""]
    firsts = ""
    for first, group in itertools.groupby(filter(None, texts), lambda text: text[0]):
        spelled = rf"\x{{{ord(first):x}}}"
        firsts += spelled
        options.append(spelled + _other_than([text[1:] for text in group]))
    options.append(rf"[^{firsts}][\s\S]*" if firsts else r"[\s\S]+")
    return f"({'|'.join(options)})"
