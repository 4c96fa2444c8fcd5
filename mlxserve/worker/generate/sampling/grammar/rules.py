"""Writes the grammar of a whole reply, in llguidance's Lark: reasoning, then an answer or calls.

Reasoning is part of the grammar, so the constraint applies from the first token after it.
"""

import dataclasses
import json
import re
from typing import Any

from llguidance import grammar_from, regex_to_lark
from msgspec.structs import replace

from mlxserve.core.request import Constraint, Tool, Tools
from mlxserve.worker.generate.chat import schemas
from mlxserve.worker.generate.chat.formats import (
    JSON_START,
    NAME,
    OPTIONAL_NEWLINE,
    Format,
    KeyValueSyntax,
)
from mlxserve.worker.generate.chat.output.parser import Markup
from mlxserve.worker.generate.sampling.grammar.json_schema import (
    for_llguidance,
    rust_pattern,
    tool_schema,
    unenforceable,
    validation_error,
)

_ANYTHING = "/(?s:.*)/"
# White space is bounded, or a model that is stuck would write it until the token limit.
_SPACE = r"/[ \n]{1,4}/?"
_BREAKS = r"/\n{1,4}/?"


def _constrains_calls(markup: Markup) -> bool:
    tools = markup.tools
    strict = any(tool.strict for tool in tools.offered)
    return bool(markup.format and (strict or tools.only or tools.choice != "auto"))


def grammar(markup: Markup, constraint: Constraint | None) -> str | None:
    """The grammar in llguidance's JSON form, or None if the reply is unconstrained."""
    if not constraint and not _constrains_calls(markup):
        return None
    bare = markup.format and markup.format.bare and markup.tools.choice == "auto"
    if bare and constraint and constraint.kind == "json":
        constraint = replace(
            constraint, value=_answer_or_call_schema(constraint.value, markup.tools)
        )
        markup = dataclasses.replace(markup, format=None)
    rules = _LarkRules()
    lark = f"start: {_reasoning(rules, markup)} ({_answer_or_calls(rules, markup, constraint)})\n"
    grammars = [{"lark_grammar": lark + "\n".join(rules.lines)}]
    if constraint:
        grammars.append(_constraint_grammar(constraint) | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _answer_or_call_schema(answer: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """One schema that allows either the answer or a bare call.

    A bare call starts as JSON does, and llguidance can keep both open only within one schema.
    """
    parts, options = {"answer": schemas.rebase_refs(answer, "answer")}, [{"$ref": "#/$defs/answer"}]
    for number, tool in enumerate(tools.allowed):
        name = f"tool{number}"
        parts[name] = schemas.rebase_refs(tool_schema(tool, lenient=False), name)
        fields = {"name": {"const": tool.name}, "parameters": {"$ref": f"#/$defs/{name}"}}
        call: Any = {"type": "object", "properties": fields, "required": list(fields)}
        options.append(call | {"additionalProperties": False})
    return {"anyOf": options, "$defs": parts}


class _LarkRules:
    """The rules of a Lark grammar, named as they are added."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, lazy: bool = False) -> str:
        """Add a rule, and return its name.

        A lazy rule ends at its first match, and wins over any that would go on.
        """
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def through(self, marker: str) -> str:
        """Add a rule for any text up to and including `marker`."""
        return self.add(f"{_ANYTHING} {_literal(marker)}", lazy=True)


def _reasoning(rules: _LarkRules, markup: Markup) -> str:
    thinking = markup.thinking
    if thinking is None or markup.thinking_over:
        return ""
    reasoning = f"{rules.through(thinking.closer)} {_literal(thinking.separator) or _BREAKS}"
    if markup.thinking_open:
        return reasoning
    opener = rules.add(rf"/\n?/ {_literal(thinking.opener)}", lazy=True)
    return f"({opener} {reasoning})?"


def _answer_or_calls(rules: _LarkRules, markup: Markup, constraint: Constraint | None) -> str:
    format, tools, thinking = markup.format, markup.tools, markup.thinking
    header = _literal(thinking.answer) if thinking and not markup.thinking_over else ""
    answer = f"{header} @answer"
    if format is None:
        return answer
    rules.lines.append(f"TEXT: {_ANYTHING} & ~({_call_start(format, tools)} {_ANYTHING})")
    answer = answer if constraint else f"{header} TEXT?"
    if not tools.allowed:
        return answer

    required = tools.choice == "required"
    call = rules.add(" | ".join(_call(rules, format, tool) for tool in tools.allowed))
    opener = f"({' | '.join(map(_literal, (format.opener, *format.other_openers)))})"
    separator = _literal(format.separator) or f"{_SPACE} {opener}"
    more = f"({separator} {call})*" if tools.parallel and not format.single else ""
    before = _SPACE if required or constraint else "TEXT"
    lead = "" if format.bare else rules.add(f"{'' if header else before} {opener}", lazy=True)
    calls = f"{lead} {call} {more} {_literal(format.terminator)}"
    return calls if required else f"{calls} | {answer}"


def _call_start(format: Format, tools: Tools) -> str:
    """What free text must not contain, because the parser would take it for a call."""
    marks = [*format.reserved, *([] if format.bare else [format.opener, *format.other_openers])]
    anywhere = f"{_ANYTHING} ({' | '.join(map(_literal, marks))})"
    if not format.bare:
        return anywhere
    names = " | ".join(_literal(f'"{tool.name}"') for tool in tools.offered)
    return f"({anywhere} | /{JSON_START}/ ({names}))"


def _call(rules: _LarkRules, format: Format, tool: Tool) -> str:
    """The expression for a call to one tool, after its opener."""
    schema = tool_schema(tool, lenient=not tool.strict)
    if format.pairs:
        if tool.strict and not schemas.is_plain_object(schema):
            problem = "this model's format takes only `properties` and `required` at the top"
            raise unenforceable(tool.where, problem)
        arguments = _pairs(rules, format.pairs, schema, tool.strict)
    else:
        arguments = rules.add(
            "%json " + json.dumps(for_llguidance(schema, lenient=not tool.strict))
        )
    name_template = _literal(format.name_template, tool.name)
    if format.bare:
        # Until the name is whole, it may be an answer in JSON.
        name_template = rules.add(f"{_SPACE} {_literal(format.opener)} {name_template}", lazy=True)
    return f"{name_template} {arguments} {_literal(format.closer)}"


def _pairs(rules: _LarkRules, pairs: KeyValueSyntax, schema: dict[str, Any], strict: bool) -> str:
    """The expression for key-value arguments."""
    required, others = schemas.required(schema), schema.get("additionalProperties", True)
    listed = list((schemas.properties(schema) or dict.fromkeys(required, others)).items())
    if pairs.in_alphabetical_order:
        listed.sort(key=lambda item: item[0].lower())
    separator = _literal(pairs.separator)
    if not listed and others is not False:
        opening, _, closing = map(_literal, pairs.before.partition(NAME))
        value = _as_json(rules, others, schema, strict)
        pair = rules.add(f"{opening} /[A-Za-z0-9_.-]+/ {closing} {value} {_literal(pairs.after)}")
        return f"({pair} ({separator} {pair})*)?"
    # From the last key backwards: all that follows when a pair came before, and when none did.
    later = first = '""'
    for key, value_schema in reversed(listed):
        value = _value(rules, pairs, value_schema, schema, strict)
        pair = rules.add(f"{_literal(pairs.before, key)} ({value})")
        optional = key not in required
        first = rules.add(f"{pair} {later}" + f" | {first}" * optional)
        later = rules.add(f"({separator} {pair}){'?' * optional} {later}")
    return first


def _value(
    rules: _LarkRules, pairs: KeyValueSyntax, value_schema: Any, root: dict[str, Any], strict: bool
) -> str:
    """The expression for one key-value argument's value, and what closes it."""
    quote, after = _literal(pairs.quote), _literal(pairs.after)
    if (raw := schemas.raw_text(value_schema, root, strict)) is None:
        simple = isinstance(value_schema, dict) and value_schema.keys() <= {
            "type",
            "items",
            "description",
            "title",
        }
        if quote and simple and value_schema.get("type") == "array":
            item = rules.add(_value(rules, pairs, value_schema.get("items", {}), root, strict))
            return f'"[" ({item} ("," {item})*)? "]"'
        return f"{_as_json(rules, value_schema, root, strict)} {after}"
    null = f' | "null" {after}' * (raw.nullable and bool(quote or raw.choices))
    if raw.choices:
        return f"{quote} ({' | '.join(map(json.dumps, raw.choices))}) {quote} {after}{null}"
    end = pairs.quote or pairs.after.strip("\n" + OPTIONAL_NEWLINE)
    return f"{quote} {rules.through(end)} {_literal(pairs.after.partition(end)[2])}{null}"


def _as_json(rules: _LarkRules, value_schema: Any, root: dict[str, Any], strict: bool) -> str:
    whole = for_llguidance(schemas.self_contained(value_schema, root), lenient=not strict)
    return rules.add("%json " + json.dumps(whole))


def _constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    """A request's constraint as a validated llguidance grammar."""
    kind, value = constraint.kind, constraint.value
    part: dict[str, Any]
    try:
        if kind == "json":
            part = {"json_schema": for_llguidance(value, lenient=False)}
        elif kind == "regex":
            part = _regex_grammar(value)
            if validation_error(part):
                part = _regex_grammar(rust_pattern(value))
        else:
            (part,) = json.loads(_as_grammar_list(grammar_from(kind, value)))["grammars"]
    except ValueError as error:
        raise unenforceable(constraint.where, str(error)) from None
    if problem := validation_error(part):
        raise unenforceable(constraint.where, problem)
    return part


def _regex_grammar(pattern: str) -> dict[str, Any]:
    # As in a schema's `pattern`: whoever writes \d does not mean every script's digits.
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"}


def _as_grammar_list(text: str) -> str:
    return text if text.startswith("{") else json.dumps({"grammars": [{"lark_grammar": text}]})


def _literal(text: str, name: str = "") -> str:
    """Text from a format as Lark literals, with its placeholders filled in."""
    pieces = (
        piece.replace(NAME, name) for piece in re.split(f"({OPTIONAL_NEWLINE})", text) if piece
    )
    return " ".join(
        r'"\n"?' if piece == OPTIONAL_NEWLINE else json.dumps(piece) for piece in pieces
    )
