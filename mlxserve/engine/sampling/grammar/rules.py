"""Writes the grammar of a whole reply, in llguidance's Lark: reasoning, then an answer or calls.

Reasoning is part of the grammar, so the constraint applies from the first token after it.
"""

import dataclasses
import json
from typing import Any

from msgspec.structs import replace

from mlxserve.chat import schemas
from mlxserve.chat.formats import (
    JSON_START,
    OPTIONAL_NEWLINE,
    Format,
)
from mlxserve.chat.output.parser import Markup
from mlxserve.engine.sampling.grammar.constraint import constraint_grammar
from mlxserve.engine.sampling.grammar.lark import ANYTHING, LarkRules, literal
from mlxserve.engine.sampling.grammar.pairs import PairRules
from mlxserve.engine.sampling.grammar.schema.enforcing import Enforcement
from mlxserve.protocol.request import Constraint, Tool, Tools

# White space is bounded, or a model that is stuck would write it until the token limit.
_SPACE = r"/[ \n]{1,4}/?"
_BREAKS = r"/\n{1,4}/?"


@dataclasses.dataclass(frozen=True)
class ReplyGrammar:
    """The grammar of one reply."""

    # In llguidance's JSON form.
    text: str
    # The tools with the schemas that it enforces, by which the parser must read their calls.
    tools: Tools


def _constrains_calls(markup: Markup) -> bool:
    tools = markup.tools
    strict = any(tool.strict for tool in tools.offered)
    return bool(markup.format and (strict or tools.only or tools.choice != "auto"))


def grammar(markup: Markup, constraint: Constraint | None) -> ReplyGrammar | None:
    """The reply's grammar, or None if it is unconstrained."""
    if not constraint and not _constrains_calls(markup):
        return None
    rules = LarkRules()
    if constraint:
        constraint = rules.enforcement.constraint(constraint)
    markup = dataclasses.replace(markup, tools=_enforced_tools(markup, rules.enforcement))
    bare = markup.format and _is_bare_json(markup.format) and markup.tools.choice == "auto"
    if bare and constraint and constraint.kind == "json":
        constraint = replace(
            constraint, value=_answer_or_call_schema(constraint.value, markup.tools)
        )
        markup = dataclasses.replace(markup, format=None)
    lark = f"start: {_reasoning(rules, markup)} ({_answer_or_calls(rules, markup, constraint)})\n"
    grammars = [{"lark_grammar": lark + "\n".join(rules.lines)}]
    if constraint:
        grammars.append(constraint_grammar(constraint) | {"name": "answer"})
    rules.enforcement.report()
    return ReplyGrammar(json.dumps({"grammars": grammars}), markup.tools)


def _enforced_tools(markup: Markup, enforcement: Enforcement) -> Tools:
    tools, as_pairs = markup.tools, bool(markup.format and markup.format.pairs)
    enforced = {tool.name: enforcement.tool(tool, as_pairs) for tool in tools.allowed}
    return replace(tools, offered=[enforced.get(tool.name, tool) for tool in tools.offered])


def _is_bare_json(format: Format) -> bool:
    return format.bare and format.opener.startswith('{"name"')


def _answer_or_call_schema(answer: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """One schema that allows either the answer or a bare call.

    A bare call starts as JSON does, and llguidance can keep both open only within one schema.
    """
    parts = {"answer": schemas.rebase_refs(answer, "answer")}
    options = [{"$ref": "#/$defs/answer"}]
    for number, tool in enumerate(tools.allowed):
        name = f"tool{number}"
        parts[name] = schemas.rebase_refs(tool.parameters, name)
        fields = {"name": {"const": tool.name}, "parameters": {"$ref": f"#/$defs/{name}"}}
        call: Any = {"type": "object", "properties": fields, "required": list(fields)}
        options.append(call | {"additionalProperties": False})
    return {"anyOf": options, "$defs": parts}


def _reasoning(rules: LarkRules, markup: Markup) -> str:
    thinking = markup.thinking
    if thinking is None or markup.thinking_over:
        return ""
    reasoning = f"{rules.through(thinking.closer)} {literal(thinking.separator) or _BREAKS}"
    if markup.thinking_open:
        return reasoning
    opener = rules.add(rf"/\n?/ {literal(thinking.opener)}", lazy=True)
    if thinking.lone_closer:
        skipped = rules.add(rf"/\n?/ {literal(thinking.closer)}", lazy=True)
        return f"({opener} {reasoning} | {skipped} {_BREAKS})?"
    return f"({opener} {reasoning})?"


def _answer_or_calls(rules: LarkRules, markup: Markup, constraint: Constraint | None) -> str:
    """The expression for what follows the reasoning. `@answer` is the constraint's grammar."""
    format, tools, thinking = markup.format, markup.tools, markup.thinking
    header = ""
    # Set where a reply is a series of messages, in which an answer and a call are one each.
    next_message = ""
    if thinking and not markup.thinking_over:
        header = literal(thinking.answer)
        if header and thinking.separator:
            next_message = thinking.closer + thinking.separator
    if format is None:
        return f"{header} @answer"

    rules.lines.append(f"TEXT: {ANYTHING} & ~({_call_start(format, tools)} {ANYTHING})")
    if constraint:
        answer = f"{header} @answer"
    elif next_message:
        answer = f"{header} TEXT?"
    else:
        answer = "TEXT?"
    if not tools.allowed:
        return answer

    allows_text = tools.choice != "required" and not constraint
    calls = _calls(rules, format, tools, _before_first_call(format, allows_text, next_message))
    if next_message and allows_text:
        headers = " | ".join([header, *map(literal, markup.answer.openers[1:])])
        text = rules.add(f"TEXT {literal(next_message)}", lazy=True)
        calls = f"(({headers}) {text})? {calls}"
    if tools.choice == "required":
        return calls
    return f"{calls} | {answer}"


def _before_first_call(format: Format, allows_text: bool, next_message: str) -> str:
    """The expression for what may come before the first call, in the same message."""
    if format.marker and next_message:
        return ""
    if allows_text and (format.marker or format.opener.startswith("[")):
        return "TEXT"
    return _SPACE


def _calls(rules: LarkRules, format: Format, tools: Tools, before: str) -> str:
    """The expression for `before`, and then one or more calls."""
    bodies = {tool.name: _arguments(rules, format, tool) for tool in tools.allowed}
    call = rules.add(
        " | ".join(f"{literal(format.name_template, name)} {bodies[name]}" for name in bodies)
    )
    opener = f"({' | '.join(map(literal, (format.opener, *format.other_openers)))})"
    if format.marker:
        start = rules.add(f"{before} {opener}", lazy=True)
        first = f"{start} {call}"
    else:
        starts = {name: _unmarked(rules, format, name, before) for name in bodies}
        first = rules.add(" | ".join(f"{starts[name]} {bodies[name]}" for name in bodies))
    later = ""
    if tools.parallel and not format.single:
        separator = literal(format.separator) or f"{_SPACE} {opener}"
        later = f"({separator} {call})*"
    return f"{first} {later} {literal(format.terminator)}"


def _unmarked(rules: LarkRules, format: Format, name: str, before: str) -> str:
    """The start of a call that has no marker. Until its name is whole, it may be an answer."""
    start = (format.opener + format.name_template).rstrip(OPTIONAL_NEWLINE)
    rule = rules.add(f"{before} {literal(start, name)}", lazy=True)
    if format.name_template.endswith(OPTIONAL_NEWLINE):
        return f"{rule} {literal(OPTIONAL_NEWLINE)}"
    return rule


def _call_start(format: Format, tools: Tools) -> str:
    """What free text must not start with, because the parser would take it for a call."""
    marks = list(format.reserved)
    if format.marker:
        marks += [format.opener, *format.other_openers]
    starts = [f"{ANYTHING} {literal(mark)}" for mark in marks]
    if _is_bare_json(format):
        names = " | ".join(literal(f'"{tool.name}"') for tool in tools.offered)
        starts.append(f"/{JSON_START}/ ({names})")
    elif format.bare:
        start = format.opener + format.name_template
        before = ANYTHING if format.opener else r"/\s*/"
        starts += [f"{before} {literal(start, tool.name)}" for tool in tools.offered]
    return f"({' | '.join(starts)})"


def _arguments(rules: LarkRules, format: Format, tool: Tool) -> str:
    """The expression for the rest of a call to one tool, after its name."""
    if format.pairs is None:
        arguments = rules.json_value(tool.parameters)
    else:
        arguments = PairRules(rules, format, tool).members(tool.parameters, [])
    return f"{arguments} {literal(format.closer, tool.name)}"
