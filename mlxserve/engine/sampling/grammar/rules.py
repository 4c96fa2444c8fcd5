"""Writes the grammar of a whole reply, in llguidance's Lark: reasoning, then an answer or calls.

Reasoning is part of the grammar, so the constraint applies from the first token after it.
"""

import dataclasses
import json
import re
from typing import Any

from llguidance import grammar_from, regex_to_lark
from msgspec.structs import replace

from mlxserve.chat import schemas
from mlxserve.chat.formats import (
    ANY_ID,
    ANY_NUMBER,
    CALL_ID,
    EXAMPLE_NAME,
    JSON_START,
    KIND,
    NAME,
    NUMBER,
    OPTIONAL_NEWLINE,
    Format,
)
from mlxserve.chat.output.parser import Markup
from mlxserve.engine.sampling.grammar.schema.enforcing import Enforcement
from mlxserve.engine.sampling.grammar.schema.fitting import Unenforced
from mlxserve.engine.sampling.grammar.schema.patterns import rust_pattern
from mlxserve.engine.sampling.grammar.validation import (
    schema_error,
    unenforceable,
    validation_error,
    with_options,
)
from mlxserve.protocol.request import Constraint, Tool, Tools

_ANYTHING = "/(?s:.*)/"
# White space is bounded, or a model that is stuck would write it until the token limit.
_SPACE = r"/[ \n]{1,4}/?"
_BREAKS = r"/\n{1,4}/?"
_PLACEHOLDERS = {
    OPTIONAL_NEWLINE: r"/\n{1,2}/?",
    CALL_ID: f"/{ANY_ID}/",
    NUMBER: f"/{ANY_NUMBER}/",
}
# A schema may refer to itself. Values nested deeper than this are JSON.
_MAX_NESTING = 4
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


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
    rules = _LarkRules()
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
        grammars.append(_constraint_grammar(constraint) | {"name": "answer"})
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


class _LarkRules:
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
        self.lines.append(f"{name}: {_any_of(texts)}")
        return name

    def json_value(self, schema: dict[str, Any]) -> str:
        """Add a rule for JSON that fits a schema."""
        return self.add("%json " + json.dumps(with_options(schema)))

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
    if thinking.lone_closer:
        skipped = rules.add(rf"/\n?/ {_literal(thinking.closer)}", lazy=True)
        return f"({opener} {reasoning} | {skipped} {_BREAKS})?"
    return f"({opener} {reasoning})?"


def _answer_or_calls(rules: _LarkRules, markup: Markup, constraint: Constraint | None) -> str:
    """The expression for what follows the reasoning. `@answer` is the constraint's grammar."""
    format, tools, thinking = markup.format, markup.tools, markup.thinking
    header = ""
    # Set where a reply is a series of messages, in which an answer and a call are one each.
    next_message = ""
    if thinking and not markup.thinking_over:
        header = _literal(thinking.answer)
        if header and thinking.separator:
            next_message = thinking.closer + thinking.separator
    if format is None:
        return f"{header} @answer"

    rules.lines.append(f"TEXT: {_ANYTHING} & ~({_call_start(format, tools)} {_ANYTHING})")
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
        headers = " | ".join([header, *map(_literal, markup.answer.openers[1:])])
        text = rules.add(f"TEXT {_literal(next_message)}", lazy=True)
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


def _calls(rules: _LarkRules, format: Format, tools: Tools, before: str) -> str:
    """The expression for `before`, and then one or more calls."""
    bodies = {tool.name: _arguments(rules, format, tool) for tool in tools.allowed}
    call = rules.add(
        " | ".join(f"{_literal(format.name_template, name)} {bodies[name]}" for name in bodies)
    )
    opener = f"({' | '.join(map(_literal, (format.opener, *format.other_openers)))})"
    if format.marker:
        start = rules.add(f"{before} {opener}", lazy=True)
        first = f"{start} {call}"
    else:
        starts = {name: _unmarked(rules, format, name, before) for name in bodies}
        first = rules.add(" | ".join(f"{starts[name]} {bodies[name]}" for name in bodies))
    later = ""
    if tools.parallel and not format.single:
        separator = _literal(format.separator) or f"{_SPACE} {opener}"
        later = f"({separator} {call})*"
    return f"{first} {later} {_literal(format.terminator)}"


def _unmarked(rules: _LarkRules, format: Format, name: str, before: str) -> str:
    """The start of a call that has no marker. Until its name is whole, it may be an answer."""
    start = (format.opener + format.name_template).rstrip(OPTIONAL_NEWLINE)
    rule = rules.add(f"{before} {_literal(start, name)}", lazy=True)
    if format.name_template.endswith(OPTIONAL_NEWLINE):
        return f"{rule} {_literal(OPTIONAL_NEWLINE)}"
    return rule


def _call_start(format: Format, tools: Tools) -> str:
    """What free text must not start with, because the parser would take it for a call."""
    marks = list(format.reserved)
    if format.marker:
        marks += [format.opener, *format.other_openers]
    starts = [f"{_ANYTHING} {_literal(mark)}" for mark in marks]
    if _is_bare_json(format):
        names = " | ".join(_literal(f'"{tool.name}"') for tool in tools.offered)
        starts.append(f"/{JSON_START}/ ({names})")
    elif format.bare:
        start = format.opener + format.name_template
        before = _ANYTHING if format.opener else r"/\s*/"
        starts += [f"{before} {_literal(start, tool.name)}" for tool in tools.offered]
    return f"({' | '.join(starts)})"


def _arguments(rules: _LarkRules, format: Format, tool: Tool) -> str:
    """The expression for the rest of a call to one tool, after its name."""
    if format.pairs is None:
        arguments = rules.json_value(tool.parameters)
    else:
        arguments = _PairRules(rules, format, tool).members(tool.parameters, [])
    return f"{arguments} {_literal(format.closer, tool.name)}"


class _PairRules:
    """Writes the rules for one tool's key-value arguments.

    A `path` has a step such as `properties/name` or `items` for each level above a value.
    """

    def __init__(self, rules: _LarkRules, format: Format, tool: Tool) -> None:
        assert format.pairs
        self._rules = rules
        self._pairs = format.pairs
        self._tool = tool
        self._root = tool.parameters
        # Any number of whole calls that a string quotes, whose markup does not end it.
        self._examples = ""
        if format.example_markup:
            start, end = format.example_markup
            spelled = f" /{EXAMPLE_NAME}/ ".join(map(_literal, start.split(NAME)))
            opening = rules.add(f"{_ANYTHING} {spelled}", lazy=True)
            self._examples = f"({opening} {rules.through(end)})*"

    def members(self, schema: dict[str, Any], path: list[str]) -> str:
        """The expression for the pairs of an object."""
        rules, pairs = self._rules, self._pairs
        required = schemas.required(schema)
        others = schema.get("additionalProperties", True)
        listed = list((schemas.properties(schema) or dict.fromkeys(required, others)).items())
        if pairs.in_alphabetical_order:
            listed.sort(key=lambda item: item[0].lower())
        separator = _literal(pairs.separator)
        # A grammar cannot repeat an unlisted key in a closing tag.
        if not listed and NAME not in pairs.after and self._is_possible(others):
            opening, _, closing = map(self._labelled, pairs.before.partition(NAME))
            value = f"{self._json(others)} {_literal(pairs.after)}"
            pair = rules.add(f"{opening} /[A-Za-z0-9_.-]+/ {closing} {value}")
            return f"({pair} ({separator} {pair})*)?"
        # The rules are built from the last key backwards. Each key gets two for the pairs from it
        # on: `first` for where no pair came before it, and `later` for where one did.
        later = first = '""'
        for key, value_schema in reversed(listed):
            optional = key not in required
            if optional and not self._is_possible(value_schema):
                continue
            pair = self._pair(key, value_schema, [*path, f"properties/{key}"])
            if optional:
                first = rules.add(f"{pair} {later} | {first}")
                later = rules.add(f"({separator} {pair})? {later}")
            else:
                first = rules.add(f"{pair} {later}")
                later = rules.add(f"({separator} {pair}) {later}")
        return first

    def _pair(self, key: str, schema: Any, path: list[str]) -> str:
        value = self._value(schema, self._pairs.after.replace(NAME, key), path)
        return self._rules.add(f"{self._labelled(self._pairs.before, key)} ({value})")

    def _value(self, schema: Any, closing: str, path: list[str]) -> str:
        """The expression for one value, and `closing` after it."""
        after = _literal(closing)
        raw = schemas.raw_text(schema, self._root, self._tool.strict)
        if raw is None:
            return f"({self._structured(schema, path)}) {after}"
        cause = "this model writes the string as plain text"
        unchecked = [Unenforced(name, "/".join(["#", *path]), cause) for name in raw.unchecked]
        self._rules.enforcement.record_unenforced(self._tool.where, self._tool.strict, unchecked)
        value = self._string(raw.choices, closing)
        # Without quotes or choices, any text is allowed, and so null is already.
        if raw.nullable and (self._pairs.quote or raw.choices):
            value += f' | ("null" | "None") {after}'
        return value

    def _string(self, choices: list[str] | None, closing: str) -> str:
        """The expression for any string, or one of `choices`, and `closing` after it."""
        rules, pairs = self._rules, self._pairs
        quote, after = _literal(pairs.quote), _literal(closing)
        if pairs.escapes:
            return f"({' | '.join(self._escaped_spellings(choices))}) {after}"
        if choices:
            return f"{quote} {rules.one_of(choices)} {quote} {after}"
        if pairs.quote:
            return f"{quote} {self._examples} {rules.through(pairs.quote)} {after}"
        end = closing.strip("\n" + OPTIONAL_NEWLINE) or closing
        rest = closing.partition(end)[2]
        return f"{self._examples} {rules.through(end)} {_literal(rest)}"

    def _escaped_spellings(self, choices: list[str] | None) -> list[str]:
        """The expressions for a Python string: in double quotes, and in single quotes."""
        if not choices:
            return [self._json({"type": "string"}), _SINGLE_QUOTED]
        spellings = [self._json({"enum": choices})]
        unescaped = [repr(choice) for choice in choices if repr(choice) == f"'{choice}'"]
        if unescaped:
            spellings.append(self._rules.one_of(unescaped))
        return spellings

    def _structured(self, schema: Any, path: list[str]) -> str:
        """A value that is no plain string: in the family's spelling if that is exact, or JSON."""
        pairs, target = self._pairs, schemas.resolved(schema, self._root)
        keywords = schemas.constraints(target)
        if not keywords or len(path) > _MAX_NESTING:
            return self._json(schema)
        kind = target.get("type")
        if kind == "boolean" and keywords == {"type"}:
            # Some templates print them as Python does.
            return '"true" | "false" | "True" | "False"'
        if kind == "array" and not self._is_possible(target.get("items", True)):
            return self._json(schema)
        if kind == "array" and pairs.quote and keywords <= {"type", "items"}:
            item = self._rules.add(self._value(target.get("items", {}), "", [*path, "items"]))
            return f'"[" ({item} ("," " "? {item})*)? "]"'
        if pairs.item_key:
            if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"}:
                item = self._pair(pairs.item_key, target.get("items", {}), [*path, "items"])
                return f"{item}{{{target.get('minItems', 0)},{target.get('maxItems', '')}}}"
            if kind == "object" and schemas.is_plain_object(target) and schemas.properties(target):
                return self.members(target, path)
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        return self._rules.json_value(schemas.self_contained(schema, self._root))

    def _is_possible(self, schema: Any) -> bool:
        """Whether any value fits. Real schemas have optional parts that none does."""
        if isinstance(schema, bool):
            return schema
        if schema.keys() <= {"type"}:
            return True
        return not schema_error(schemas.self_contained(schema, self._root))

    def _labelled(self, text: str, key: str = "") -> str:
        """As `_literal`, with any label for a value's type. The parser goes by the schema."""
        labels = " | ".join(sorted({json.dumps(label) for _, label in self._pairs.kinds}))
        return f" ({labels}) ".join(_literal(piece, key) for piece in text.split(KIND))


def _constraint_grammar(constraint: Constraint) -> dict[str, Any]:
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
            part = {"lark_grammar": f"start: LABEL\nLABEL: {_any_of(value)}"}
        else:
            (part,) = json.loads(_as_grammar_list(grammar_from(kind, value)))["grammars"]
    except ValueError as error:
        raise unenforceable(constraint.where, str(error)) from None
    problem = validation_error(part)
    if problem:
        raise unenforceable(constraint.where, problem)
    return part


def _any_of(texts: list[str]) -> str:
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def _regex_grammar(pattern: str) -> dict[str, Any]:
    # As in a schema's `pattern`: whoever writes \d does not mean every script's digits.
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'dw')}/"}


def _as_grammar_list(text: str) -> str:
    if text.startswith("{"):
        return text
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def _literal(text: str, name: str = "") -> str:
    """Text from a format as Lark literals, with its placeholders filled in."""
    pieces = filter(None, re.split(f"([{''.join(_PLACEHOLDERS)}])", text))
    return " ".join(
        _PLACEHOLDERS.get(piece) or json.dumps(piece.replace(NAME, name)) for piece in pieces
    )
