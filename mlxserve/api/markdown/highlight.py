"""Code in the page's few colours, by Pygments."""

import functools
from itertools import groupby
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

# A kind of token gets the class of the first of these that it belongs to.
_CLASSES = {
    "keyword": (Token.Keyword, Token.Operator.Word, Token.Comment.Preproc),
    "comment": (Token.Comment, Token.Generic.Prompt),
    "string": (Token.String, Token.Generic.Inserted),
    "number": (Token.Number,),
    "removed": (Token.Generic.Deleted,),
    "name": (
        Token.Name.Function,
        Token.Name.Class,
        Token.Name.Builtin,
        Token.Name.Decorator,
        Token.Name.Tag,
        Token.Generic.Heading,
        Token.Generic.Subheading,
    ),
}


def highlight(code: str, language: str) -> list[Any]:
    """Return the code as strings and spans, which together are exactly its text."""
    lexer = _lexer(language.lower())
    if lexer is None:
        return [code] if code else []
    # Some lexers read only lines that have ended.
    tokens = list(lexer.get_tokens(code.removesuffix("\n") + "\n"))
    if tokens and not code.endswith("\n"):
        tokens[-1] = (tokens[-1][0], tokens[-1][1].removesuffix("\n"))
    if "".join(text for _, text in tokens) != code:
        return [code]
    nodes: list[Any] = []
    for name, run in groupby(tokens, lambda token: _class_of(token[0])):
        if text := "".join(text for _, text in run):
            nodes.append(["span", {"class": name}, text] if name else text)
    return nodes


@functools.lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None


@functools.cache
def _class_of(kind: Any) -> str | None:
    matching = (name for name, kinds in _CLASSES.items() if any(kind in wide for wide in kinds))
    return next(matching, None)
