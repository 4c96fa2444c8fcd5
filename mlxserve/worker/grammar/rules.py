"""Writes the grammar of a whole reply, in llguidance's Lark: reasoning, then an answer or calls.

Reasoning is part of it, so the rest binds from the very token after its end.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from

from mlxserve.core.errors import ServeError
from mlxserve.core.request import Constraint, Tool
from mlxserve.worker import schemas
from mlxserve.worker.formats import GAP, NAME, Format, Pairs
from mlxserve.worker.output.parser import Markup

_ANYTHING = "/(?s:.*)/"
# Unbounded, white space lets a model that is stuck write it until the token limit.
_SPACE = r"/[ \n]{1,4}/?"
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"


def binds_calls(markup: Markup, constraint: Constraint | None) -> bool:
    tools = markup.tools
    strict = any(tool.strict for tool in tools.offered)
    return bool(markup.format and (constraint or strict or tools.only or tools.choice != "auto"))


def grammar(markup: Markup, constraint: Constraint | None) -> str | None:
    """None if the reply is free."""
    if not constraint and not binds_calls(markup, constraint):
        return None
    rules = _Rules()
    lark = f"start: {_reasoning(rules, markup)} ({_rest(rules, markup, constraint)})\n"
    grammars = [{"lark_grammar": lark + "\n".join(rules.lines)}]
    if constraint:
        grammars.append(_compiled(constraint) | {"name": "answer"})
    return json.dumps({"grammars": grammars})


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
    thought = f"{rules.through(thinking.closer)} {_literal(thinking.joint) or _SPACE}"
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
    opener = _literal(format.opener)
    if not constraint:
        # What a reply may not hold, unless as the start of a call.
        barred = (
            r'/\s*/ /(<\|python_tag\|>)?\{\s*"name"/' if format.bare else f"{_ANYTHING} {opener}"
        )
        rules.lines.append(f"TEXT: {_ANYTHING} & ~({barred} {_ANYTHING})")
        answer = f"{header} TEXT?"
    if not tools.allowed:
        return answer

    required = tools.choice == "required"
    one = rules.add(" | ".join(_call(rules, format, tool, required) for tool in tools.allowed))
    joint = _literal(format.joint) or f"{_SPACE} {opener}"
    more = f"({joint} {one})*" if tools.parallel and not format.single else ""
    calls = f"{one} {more} {_literal(format.last)}"
    if required or constraint or format.single:
        lead = rules.add(f"{'' if header else _SPACE} {opener}", lazy=True)
    else:
        lead = rules.through(format.opener)
    return f"{lead} {calls}" if required else f"{lead} {calls} | {answer}"


def _call(rules: _Rules, format: Format, tool: Tool, required: bool) -> str:
    schema = tool.parameters | {"type": "object"}
    if schemas.lists_its_keys(schema) and "properties" in schema:
        # A small model would go on inventing parameters.
        named = dict.fromkeys(_required(schema), True) | schemas.properties(schema)
        schema = {"additionalProperties": False} | schema | {"properties": named}
    problem = _problem({"json_schema": _json(tool.parameters, lenient=not tool.strict)})
    if not problem and format.pairs and tool.strict and not schemas.lists_its_keys(schema):
        problem = "this model's format takes only `properties` and `required` at the top"
    if problem:
        if tool.strict or required:
            raise _refusal(tool.where, problem)
        schema = _loosened(schema)
    if format.pairs:
        arguments = _pairs(rules, format.pairs, schema, tool.strict)
    else:
        arguments = rules.add("%json " + json.dumps(_json(schema, lenient=not tool.strict)))
    return f"{_literal(format.naming, tool.name)} {arguments} {_literal(format.closer)}"


def _loosened(schema: dict[str, Any]) -> dict[str, Any]:
    """Nobody asked for this tool to be exact, so its schema must not cost the others theirs."""
    kept = {
        key: {"type": "string"} if schemas.is_plain_string(own) else {}
        for key, own in schemas.properties(schema).items()
    }
    return {"type": "object", "properties": kept}


def _pairs(rules: _Rules, pairs: Pairs, schema: dict[str, Any], strict: bool) -> str:
    listed = list(schemas.properties(schema).items())
    if pairs.in_alphabetical_order:
        listed.sort(key=lambda item: item[0].lower())
    required = _required(schema)
    # From the last key backwards: all that follows when a pair came before, and when none did.
    later = first = '""'
    for key, own in reversed(listed):
        value = _value(rules, pairs, own, schema, strict)
        pair = rules.add(f"{_literal(pairs.before, key)} {value}")
        optional = key not in required
        first = rules.add(f"{pair} {later}" + f" | {first}" * optional)
        later = rules.add(f"({_literal(pairs.joint)} {pair}){'?' * optional} {later}")
    return first


def _value(rules: _Rules, pairs: Pairs, own: Any, root: dict[str, Any], strict: bool) -> str:
    quote, after = _literal(pairs.quote), _literal(pairs.after)
    if not schemas.is_plain_string(own):
        whole = _json(schemas.standalone(own, root), lenient=not strict)
        return f"{rules.add('%json ' + json.dumps(whole))} {after}"
    if isinstance(own.get("enum"), list):
        choices = " | ".join(json.dumps(each) for each in own["enum"] if isinstance(each, str))
        return f"{quote} ({choices}) {quote} {after}"
    end = pairs.quote or pairs.after.strip("\n" + GAP)
    return f"{quote} {rules.through(end)} {_literal(pairs.after.partition(end)[2])}"


def _required(schema: dict[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _compiled(constraint: Constraint) -> dict[str, Any]:
    kind, value = constraint.kind, constraint.value
    try:
        if kind == "json":
            part = {"json_schema": _json(value, lenient=False)}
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
