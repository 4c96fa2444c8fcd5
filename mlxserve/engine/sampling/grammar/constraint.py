"""The grammar of an answer that a request constrains: by a schema, a regex, choices or its own."""

import json
from typing import Any

from llguidance import grammar_from, regex_to_lark

from mlxserve.engine.sampling.grammar.lark import any_of
from mlxserve.engine.sampling.grammar.schema.patterns import rust_pattern
from mlxserve.engine.sampling.grammar.validation import (
    unenforceable,
    validation_error,
    with_options,
)
from mlxserve.protocol.request import Constraint


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    """A request's constraint as a validated llguidance grammar."""
    kind, value = constraint.kind, constraint.value
    part: dict[str, Any]
    try:
        if kind == "json":
            part = {"json_schema": with_options(value)}
        elif kind == "regex":
            part = _regex_grammar(value)
            if validation_error(part):
                part = _regex_grammar(rust_pattern(value))
        elif kind == "choice":
            # As one lexeme, since the parser's time for alternatives grows with their square.
            part = {"lark_grammar": f"start: LABEL\nLABEL: {any_of(value)}"}
        else:
            (part,) = json.loads(_as_grammar_list(grammar_from(kind, value)))["grammars"]
    except ValueError as error:
        raise unenforceable(constraint.where, str(error)) from None
    problem = validation_error(part)
    if problem:
        raise unenforceable(constraint.where, problem)
    return part


def _regex_grammar(pattern: str) -> dict[str, Any]:
    # As in a schema's `pattern`: whoever writes \d does not mean every script's digits.
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"}


def _as_grammar_list(text: str) -> str:
    if text.startswith("{"):
        return text
    return json.dumps({"grammars": [{"lark_grammar": text}]})
