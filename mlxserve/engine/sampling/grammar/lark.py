"""Builds a grammar in llguidance's Lark: its rules, and literals from a format's markup."""

import json
import re
from typing import Any

from mlxserve.chat.formats import (
    ANY_ID,
    ANY_NUMBER,
    CALL_ID,
    NAME,
    NUMBER,
    OPTIONAL_NEWLINE,
)
from mlxserve.engine.sampling.grammar.schema.enforcing import Enforcement
from mlxserve.engine.sampling.grammar.validation import (
    with_options,
)

ANYTHING = "/(?s:.*)/"
_PLACEHOLDERS = {
    OPTIONAL_NEWLINE: r"/\n{1,2}/?",
    CALL_ID: f"/{ANY_ID}/",
    NUMBER: f"/{ANY_NUMBER}/",
}


class LarkRules:
    """The rules of a Lark grammar, named as they are added."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.enforcement = Enforcement()

    def add(self, body: str, lazy: bool = False) -> str:
        """Add a rule, and return its name.

        A lazy rule ends at its first match, and wins over any that would go on.
        """
        name = f"r{len(self.lines)}"
        attribute = "[lazy]" if lazy else ""
        self.lines.append(f"{name}{attribute}: {body}")
        return name

    def one_of(self, texts: list[str]) -> str:
        """Add a lexeme for any one of these texts, and return its name."""
        name = f"L{len(self.lines)}"
        self.lines.append(f"{name}: {any_of(texts)}")
        return name

    def json_value(self, schema: dict[str, Any]) -> str:
        """Add a rule for JSON that fits a schema."""
        return self.add("%json " + json.dumps(with_options(schema)))

    def through(self, marker: str) -> str:
        """Add a rule for any text up to and including `marker`."""
        return self.add(f"{ANYTHING} {literal(marker)}", lazy=True)


def any_of(texts: list[str]) -> str:
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def literal(text: str, name: str = "") -> str:
    """Text from a format as Lark literals, with its placeholders filled in."""
    pieces = filter(None, re.split(f"([{''.join(_PLACEHOLDERS)}])", text))
    return " ".join(
        _PLACEHOLDERS.get(piece) or json.dumps(piece.replace(NAME, name)) for piece in pieces
    )
