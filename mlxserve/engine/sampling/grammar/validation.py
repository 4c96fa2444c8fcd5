"""Asks llguidance whether it takes a grammar, and words its refusals for a client."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.system.input_queue import yielding

TOO_LARGE = "it is too large or too complex"

# White space is bounded, or a model that is stuck would write it until the token limit.
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"
# A schema that holds a control character needs the escapes that spell one.
_CONTROL_ESCAPE = re.compile(r"\\u00[01]|\\u007f")
_FUEL_PER_BYTE = 8
# Its own panics, and the limits on its work, whose names mean nothing to a client.
_OVERLOAD = re.compile(
    r"\bpanic(ked at|: )|\bfuel\b|too (many|large|big|complex)|stack level|limit|; max is",
    re.IGNORECASE,
)


def with_options(schema: dict[str, Any]) -> dict[str, Any]:
    """A JSON schema with our options for llguidance."""
    options = {"whitespace_pattern": _JSON_SPACE}
    if _has_unlisted_keys(schema) and not _CONTROL_ESCAPE.search(json.dumps(schema)):
        # llguidance would take "\u0061" for another key than "a", and so let it have any value.
        options["json_allowed_escapes"] = 'nrbtf\\"'
    return schema | {"x-guidance": options}


def _has_unlisted_keys(value: Any) -> bool:
    """Whether any object in a schema allows other keys beside those that it describes."""
    if isinstance(value, list):
        return any(map(_has_unlisted_keys, value))
    if not isinstance(value, dict):
        return False
    describes_keys = value.get("properties") or value.get("patternProperties")
    if describes_keys and value.get("additionalProperties") is not False:
        return True
    return any(map(_has_unlisted_keys, value.values()))


def parser_limits(grammar: str) -> LLParserLimits:
    """llguidance's limits on its own work, raised in step with a long grammar such as an `enum`."""
    usual = LLParserLimits()
    return LLParserLimits(
        initial_lexer_fuel=max(usual.initial_lexer_fuel, _FUEL_PER_BYTE * len(grammar)),
        step_lexer_fuel=max(usual.step_lexer_fuel, _FUEL_PER_BYTE * len(grammar)),
        verbose_errors=False,
    )


def validation_error(grammar: dict[str, Any]) -> str:
    """Why llguidance refuses a grammar, or "" if it does not."""
    grammars = json.dumps({"grammars": [grammar]})
    failed, messages = yielding(
        lambda: LLMatcher.validate_grammar_with_warnings(grammars, limits=parser_limits(grammars))
    )
    return messages[0] if failed else ""


def schema_error(schema: dict[str, Any]) -> str:
    """Why llguidance refuses a JSON schema, or "" if it does not."""
    return validation_error({"json_schema": with_options(schema)})


def unenforceable(where: str, problem: str) -> ServeError:
    return field_error(where, f"is invalid or cannot be enforced: {cause_of(problem)}")


def cause_of(problem: str) -> str:
    """One of llguidance's errors, for a client."""
    if _OVERLOAD.search(problem.partition("\n")[0]):
        return TOO_LARGE
    return " ".join(problem.split())[:300]
