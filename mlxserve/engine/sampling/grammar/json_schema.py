"""Adapts a client's JSON schema to what llguidance can enforce."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from mlxserve.chat import schemas
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Tool
from mlxserve.system.input_queue import yielding

Schema = dict[str, Any]

# White space is bounded, or a model that is stuck would write it until the token limit.
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"
_FUEL_PER_BYTE = 8
_PANIC = re.compile(r"\bpanic(ked at|: )")
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ESCAPE = r"\\[pPux]\{[^}]*\}|\\."
_PATTERN_PIECE = re.compile(
    rf"{_ESCAPE}|\{{\d+(,\d*)?\}}|(?P<brace>[{{}}])|\[(?P<members>({_POSIX_CLASS}|\\.|[^\]\\])*)\]",
    re.DOTALL,
)
_CLASS_PIECE = re.compile(rf"{_POSIX_CLASS}|\\.|(?P<operator>[\[&~])", re.DOTALL)


def for_llguidance(schema: Schema, lenient: bool) -> Schema:
    """A schema with our options, and its patterns in Rust's syntax.

    A lenient one may hold keywords that llguidance does not know.
    """
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return _with_patterns(schema, rust_pattern) | {"x-guidance": options}


def rust_pattern(pattern: str) -> str:
    """Escape what is literal in JavaScript's and Python's patterns, and an operator in Rust's.

    That is a brace outside a repetition, and `[`, `&&` and `~~` inside a class.
    """

    def in_class(piece: re.Match[str]) -> str:
        return "\\" * bool(piece["operator"]) + piece[0]

    def translated(piece: re.Match[str]) -> str:
        if (members := piece["members"]) is None:
            return "\\" * bool(piece["brace"]) + piece[0]
        return r"[\s\S]" if members == "^" else f"[{_CLASS_PIECE.sub(in_class, members)}]"

    return _PATTERN_PIECE.sub(translated, pattern)


def tool_schema(tool: Tool, lenient: bool) -> Schema:
    """The schema of a tool's arguments, in a form that can be enforced.

    A strict tool is refused if any of it cannot be. Another loses only that part.
    """
    schema = schemas.arguments(tool.parameters) | {"type": "object"}
    schema["required"] = schemas.required(schema)
    if schemas.is_plain_object(schema) and "properties" in schema:
        # A small model would go on inventing parameters.
        listed = schemas.properties(schema)
        named = listed | {key: True for key in schema["required"] if key not in listed}
        schema = {"additionalProperties": False} | schema | {"properties": named}
    if not (problem := _problem(schema, lenient)):
        return schema
    if tool.strict:
        raise unenforceable(tool.where, problem)
    return _relaxed(schema, lenient)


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


def unenforceable(where: str, problem: str) -> ServeError:
    return ServeError(
        f"`{where}` is invalid or cannot be enforced: {cause_of(problem)}", field=where
    )


def cause_of(problem: str) -> str:
    """One of llguidance's errors, for a client. It reports its own panics as errors too."""
    return (
        "it is too large or too complex"
        if _PANIC.search(problem)
        else " ".join(problem.split())[:300]
    )


def _problem(schema: Schema, lenient: bool) -> str:
    return validation_error({"json_schema": for_llguidance(schema, lenient)})


def _relaxed(schema: Schema, lenient: bool) -> Schema:
    """Let go of the patterns at fault, then of the parameters at fault, then of all but names."""

    def if_enforceable(pattern: str) -> str | None:
        return None if _problem({"type": "string", "pattern": pattern}, lenient) else pattern

    def loosened(value: Any) -> Schema:
        return {"type": "string"} if schemas.raw_text(value, schema, strict=False) else {}

    schema = _with_patterns(schema, if_enforceable)
    if not _problem(schema, lenient):
        return schema
    listed = schemas.properties(schema)
    kept = {
        key: loosened(value) if _problem(schemas.self_contained(value, schema), lenient) else value
        for key, value in listed.items()
    }
    if not _problem(schema | {"properties": kept}, lenient):
        return schema | {"properties": kept}
    names = {key: loosened(value) for key, value in listed.items()}
    return {"type": "object", "properties": names, "required": schema["required"]}


def _with_patterns(schema: Schema, change: Callable[[str], str | None]) -> Schema:
    """Apply `change` to every pattern in a schema. None removes one."""

    def changed(node: Schema) -> Schema:
        if isinstance(pattern := node.get("pattern"), str):
            del node["pattern"]
            if (pattern := change(pattern)) is not None:
                node["pattern"] = pattern
        if isinstance(by_pattern := node.get("patternProperties"), dict):
            keys = {change(key): value for key, value in by_pattern.items()}
            node["patternProperties"] = {key: keys[key] for key in keys if key is not None}
            if None in keys:
                node.pop("additionalProperties", None)
        return node

    return schemas.transformed(schema, changed)
