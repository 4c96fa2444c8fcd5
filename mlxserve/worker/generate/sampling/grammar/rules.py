"""Writes the grammar of a whole reply, in llguidance's Lark: reasoning, then an answer or calls.

Reasoning is part of it, so the rest binds from the very token after its end.
"""

import dataclasses
import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from, regex_to_lark
from msgspec.structs import replace

from mlxserve.core.errors import ServeError
from mlxserve.core.request import Constraint, Tool, Tools
from mlxserve.worker.generate.chat import schemas
from mlxserve.worker.generate.chat.formats import GAP, JSON_START, NAME, Format, Pairs
from mlxserve.worker.generate.chat.output.parser import Markup

_ANYTHING = "/(?s:.*)/"
# Unbounded, white space lets a model that is stuck write it until the token limit.
_SPACE = r"/[ \n]{1,4}/?"
_BREAKS = r"/\n{1,4}/?"
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"


def _binds_calls(markup: Markup) -> bool:
    tools = markup.tools
    strict = any(tool.strict for tool in tools.offered)
    return bool(markup.format and (strict or tools.only or tools.choice != "auto"))


def grammar(markup: Markup, constraint: Constraint | None) -> str | None:
    """None if the reply is free."""
    if not constraint and not _binds_calls(markup):
        return None
    bare = markup.format and markup.format.bare and markup.tools.choice == "auto"
    if bare and constraint and constraint.kind == "json":
        constraint = replace(constraint, value=_answer_or_call(constraint.value, markup.tools))
        markup = dataclasses.replace(markup, format=None)
    rules = _Rules()
    lark = f"start: {_reasoning(rules, markup)} ({_rest(rules, markup, constraint)})\n"
    grammars = [{"lark_grammar": lark + "\n".join(rules.lines)}]
    if constraint:
        grammars.append(_compiled(constraint) | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _answer_or_call(answer: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """A bare call starts as JSON does, and llguidance can keep both open only in one schema."""
    parts, options = {"answer": schemas.moved(answer, "answer")}, [{"$ref": "#/$defs/answer"}]
    for number, tool in enumerate(tools.allowed):
        name = f"tool{number}"
        parts[name] = schemas.moved(_usable_schema(tool, required=False), name)
        fields = {"name": {"const": tool.name}, "parameters": {"$ref": f"#/$defs/{name}"}}
        call: Any = {"type": "object", "properties": fields, "required": list(fields)}
        options.append(call | {"additionalProperties": False})
    return {"anyOf": options, "$defs": parts}


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, lazy: bool = False) -> str:
        """A lazy rule ends at its first match, and wins over any that would go on."""
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def through(self, marker: str) -> str:
        return self.add(f"{_ANYTHING} {_literal(marker)}", lazy=True)


def _reasoning(rules: _Rules, markup: Markup) -> str:
    thinking = markup.thinking
    if thinking is None or markup.thinking_over:
        return ""
    thought = f"{rules.through(thinking.closer)} {_literal(thinking.joint) or _BREAKS}"
    if markup.thinking_open:
        return thought
    opener = rules.add(rf"/\n?/ {_literal(thinking.opener)}", lazy=True)
    return f"({opener} {thought})?"


def _rest(rules: _Rules, markup: Markup, constraint: Constraint | None) -> str:
    format, tools, thinking = markup.format, markup.tools, markup.thinking
    header = _literal(thinking.answer) if thinking and not markup.thinking_over else ""
    answer = f"{header} @answer"
    if format is None:
        return answer
    rules.lines.append(f"TEXT: {_ANYTHING} & ~({_start_of_a_call(format, tools)} {_ANYTHING})")
    answer = answer if constraint else f"{header} TEXT?"
    if not tools.allowed:
        return answer

    required = tools.choice == "required"
    one = rules.add(" | ".join(_call(rules, format, tool, required) for tool in tools.allowed))
    opener = f"({' | '.join(map(_literal, (format.opener, *format.other_openers)))})"
    joint = _literal(format.joint) or f"{_SPACE} {opener}"
    more = f"({joint} {one})*" if tools.parallel and not format.single else ""
    before = _SPACE if required or constraint else "TEXT"
    lead = "" if format.bare else rules.add(f"{'' if header else before} {opener}", lazy=True)
    calls = f"{lead} {one} {more} {_literal(format.last)}"
    return calls if required else f"{calls} | {answer}"


def _start_of_a_call(format: Format, tools: Tools) -> str:
    """What free text may not hold, for the parser would take it for a call."""
    marks = [*format.reserved, *([] if format.bare else [format.opener, *format.other_openers])]
    anywhere = f"{_ANYTHING} ({' | '.join(map(_literal, marks))})"
    if not format.bare:
        return anywhere
    names = " | ".join(_literal(f'"{tool.name}"') for tool in tools.offered)
    return f"({anywhere} | /{JSON_START}/ ({names}))"


def _usable_schema(tool: Tool, required: bool, lenient: bool = False) -> dict[str, Any]:
    schema = schemas.arguments(tool.parameters) | {"type": "object"}
    schema["required"] = _required(schema)
    if schemas.lists_its_keys(schema) and "properties" in schema:
        # A small model would go on inventing parameters.
        listed = schemas.properties(schema)
        named = listed | {key: True for key in _required(schema) if key not in listed}
        schema = {"additionalProperties": False} | schema | {"properties": named}
    problem = _problem({"json_schema": _json(schema, lenient)})
    if problem and (tool.strict or required):
        raise _refusal(tool.where, problem)
    return _loosened(schema) if problem else schema


def _call(rules: _Rules, format: Format, tool: Tool, required: bool) -> str:
    schema = _usable_schema(tool, required, lenient=not tool.strict)
    if format.pairs:
        if tool.strict and not schemas.lists_its_keys(schema):
            problem = "this model's format takes only `properties` and `required` at the top"
            raise _refusal(tool.where, problem)
        arguments = _pairs(rules, format.pairs, schema, tool.strict)
    else:
        arguments = rules.add("%json " + json.dumps(_json(schema, lenient=not tool.strict)))
    naming = _literal(format.naming, tool.name)
    if format.bare:
        # Until the name is whole, it may be an answer in JSON.
        naming = rules.add(f"{_SPACE} {_literal(format.opener)} {naming}", lazy=True)
    return f"{naming} {arguments} {_literal(format.closer)}"


def _loosened(schema: dict[str, Any]) -> dict[str, Any]:
    """Nobody asked for this tool to be exact, so its schema must not cost the others theirs."""
    kept = {
        key: {"type": "string"} if schemas.raw_text(own, schema, strict=False) else {}
        for key, own in schemas.properties(schema).items()
    }
    return {"type": "object", "properties": kept}


def _pairs(rules: _Rules, pairs: Pairs, schema: dict[str, Any], strict: bool) -> str:
    required, others = _required(schema), schema.get("additionalProperties", True)
    listed = list((schemas.properties(schema) or dict.fromkeys(required, others)).items())
    if pairs.in_alphabetical_order:
        listed.sort(key=lambda item: item[0].lower())
    joint = _literal(pairs.joint)
    if not listed and others is not False:
        opening, _, closing = map(_literal, pairs.before.partition(NAME))
        value = _as_json(rules, others, schema, strict)
        pair = rules.add(f"{opening} /[A-Za-z0-9_.-]+/ {closing} {value} {_literal(pairs.after)}")
        return f"({pair} ({joint} {pair})*)?"
    # From the last key backwards: all that follows when a pair came before, and when none did.
    later = first = '""'
    for key, own in reversed(listed):
        value = _value(rules, pairs, own, schema, strict)
        pair = rules.add(f"{_literal(pairs.before, key)} ({value})")
        optional = key not in required
        first = rules.add(f"{pair} {later}" + f" | {first}" * optional)
        later = rules.add(f"({joint} {pair}){'?' * optional} {later}")
    return first


def _value(rules: _Rules, pairs: Pairs, own: Any, root: dict[str, Any], strict: bool) -> str:
    quote, after = _literal(pairs.quote), _literal(pairs.after)
    if (raw := schemas.raw_text(own, root, strict)) is None:
        simple = isinstance(own, dict) and own.keys() <= {"type", "items", "description", "title"}
        if quote and simple and own.get("type") == "array":
            item = rules.add(_value(rules, pairs, own.get("items", {}), root, strict))
            return f'"[" ({item} ("," {item})*)? "]"'
        return f"{_as_json(rules, own, root, strict)} {after}"
    null = f' | "null" {after}' * (raw.nullable and bool(quote or raw.choices))
    if raw.choices:
        return f"{quote} ({' | '.join(map(json.dumps, raw.choices))}) {quote} {after}{null}"
    end = pairs.quote or pairs.after.strip("\n" + GAP)
    return f"{quote} {rules.through(end)} {_literal(pairs.after.partition(end)[2])}{null}"


def _as_json(rules: _Rules, own: Any, root: dict[str, Any], strict: bool) -> str:
    whole = _json(schemas.standalone(own, root), lenient=not strict)
    return rules.add("%json " + json.dumps(whole))


def _required(schema: dict[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _compiled(constraint: Constraint) -> dict[str, Any]:
    kind, value = constraint.kind, constraint.value
    part: dict[str, Any]
    try:
        if kind == "json":
            part = {"json_schema": _json(value, lenient=False)}
        elif kind == "regex":
            # As in a schema's `pattern`: whoever writes \d does not mean every script's digits.
            part = {"lark_grammar": f"start: /{regex_to_lark(value, 'dw')}/"}
        else:
            (part,) = json.loads(_wrapped(grammar_from(kind, value)))["grammars"]
    except ValueError as error:
        raise _refusal(constraint.where, str(error)) from None
    if problem := _problem(part):
        raise _refusal(constraint.where, problem)
    return part


def _wrapped(text: str) -> str:
    return text if text.startswith("{") else json.dumps({"grammars": [{"lark_grammar": text}]})


def _json(schema: dict[str, Any], lenient: bool) -> dict[str, Any]:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return schema | {"x-guidance": options}


def _problem(part: dict[str, Any]) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [part]}))
    return messages[0] if failed else ""


def _refusal(where: str, problem: str) -> ServeError:
    cause = " ".join(problem.split())[:300]
    return ServeError(f"`{where}` is invalid or cannot be enforced: {cause}", field=where)


def _literal(text: str, name: str = "") -> str:
    pieces = (piece.replace(NAME, name) for piece in re.split(f"({GAP})", text) if piece)
    return " ".join(r'"\n"?' if piece == GAP else json.dumps(piece) for piece in pieces)
