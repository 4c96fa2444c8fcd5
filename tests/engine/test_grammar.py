"""Grammars, walked token by token with no model."""

import json
import random

import jsonschema
import msgspec
import pytest

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Constraint, Reasoning, Tool, Tools
from tests.support import families
from tests.support.families import CODE, FAMILIES, TOOLS
from tests.support.grammars import REQUIRED, STRICT, Walk
from tests.support.replies import loaded, parsed, written

YES = Constraint("choice", "choice", ["yes"])


@pytest.mark.parametrize("family", [*FAMILIES, *families.OTHERS])
def test_whatever_the_grammar_allows_is_a_valid_call(family):
    schemas = {tool.name: tool.parameters for tool in TOOLS}
    for seed in range(12):
        walk = Walk(family)
        reply = walk.sample_reply(random.Random(seed))
        _, text, calls = parsed(walk.markup, reply, guided=True)
        assert calls and not text, reply
        for name, arguments in loaded(calls):
            jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("tools", [REQUIRED, STRICT])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt-oss"}))
def test_the_grammar_allows_what_the_family_writes(family, tools):
    calls = [("run", {"code": CODE, "count": 7, "mode": "slow"}), ("run_all", {})]
    reply = written(family, calls[:1] if family == "llama3" else calls, "Hm <tool_call>")
    walk = Walk(family, tools)
    assert walk.feed(reply + "<|im_end|>"), walk.tokenizer.decode(walk.tokens)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "glm4.7", "gemma4", "deepseek-v4"])
def test_an_argument_may_quote_a_whole_call_under_a_grammar(family):
    walk = Walk(family)
    example = walk.markup.format.write([("run", {"code": "a\nb", "count": 700})])
    calls = [("run", {"code": f"Write:\n{example}\nand wait", "count": 7})]
    reply = written(family, calls, "Hm")
    assert walk.feed(reply), walk.tokenizer.decode(walk.tokens)
    assert loaded(parsed(walk.markup, reply, guided=True)[2]) == calls


def test_the_grammar_allows_what_gpt_oss_writes():
    """Its template puts the recipient first, which the model does not."""
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.run <|constrain|>json<|message|>{"code":"a"}<|call|>'
    assert Walk("gpt-oss").feed(thought + call)
    assert Walk("gpt-oss", STRICT).feed(thought + "final<|message|>It is 4<|im_end|>")
    assert Walk("gpt-oss", Tools(), YES).feed(thought + "final<|message|>yes<|im_end|>")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt-oss"}))
def test_strict_leaves_text_free_and_constrains_a_call_and_none_bars_one(family):
    good, bad = (
        written(family, [("run", {"code": "a", "count": count})], "Hm") for count in (7, 700)
    )
    closer = "Hm</think>" if Walk(family).markup.thinking_open else ""
    for tools in (STRICT, Tools(TOOLS, "none")):
        assert Walk(family, tools).feed(closer + "a < b, {c} [d]<|im_end|>")
    assert not Walk(family, STRICT).feed(bad)
    assert not Walk(family, Tools(TOOLS, "none")).feed(good)
    assert not Walk(family, Tools(TOOLS, "required", ["run_all"])).feed(good)


def test_without_strict_or_a_choice_there_is_no_grammar():
    assert Walk("qwen3", Tools(TOOLS)).matcher is None


def test_a_grammar_applies_from_the_token_after_the_reasoning():
    walk = Walk("qwen3", Tools(), YES)
    assert walk.feed("<think>Anything at all</think>")
    assert bytes(walk.allowed()) == b"\ny"
    assert Walk("qwen3", Tools(), YES).feed("yes<|im_end|>")
    walk = Walk("qwen3.5", Tools(), YES)
    assert walk.feed("yes") and not walk.ends & set(walk.allowed())


def test_with_tools_and_a_format_either_may_come():
    call = written("qwen3-coder", [("run_all", {})])
    assert Walk("qwen3-coder", Tools(TOOLS), YES).feed(call + "<|im_end|>")
    assert Walk("qwen3-coder", Tools(TOOLS), YES).feed("yes<|im_end|>")
    assert not Walk("qwen3-coder", Tools(TOOLS), YES).feed("no")


@pytest.mark.parametrize("constraint", [None, YES])
@pytest.mark.parametrize(("family", "opener"), [("qwen3", "<think>"), ("qwen3.5", "")])
def test_a_spent_budget_closes_the_reasoning(family, opener, constraint):
    walk = Walk(family, Tools(), constraint, Reasoning(budget=3))
    assert walk.feed(opener + "abc")
    assert walk.allowed() == walk.tokenizer.encode("</think>")
    assert walk.feed("</think>yes")
    assert walk.matcher.binding == bool(constraint)


def test_a_budget_stops_applying_to_a_model_that_does_not_think():
    walk = Walk("qwen3", Tools(), None, Reasoning(budget=3))
    assert walk.feed("Hi") and not walk.matcher.binding


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder"])
@pytest.mark.parametrize("odd", [{"type": "string", "pattern": "(?=a)"}, {"$ref": "#/nowhere"}])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(family, odd):
    schema = {"properties": {"a": odd, "b": {"enum": [1, 2]}}, "required": ["b"]}
    tool = Tool("tools[0]", "run", "", schema)

    def allows(arguments):
        reply = written(family, [("run", arguments)], "Hm")
        return Walk(family, Tools([tool], "required")).feed(reply + "<|im_end|>")

    assert allows({"b": 2}) and not allows({"b": 3}) and not allows({})
    assert "pattern" not in odd or allows({"a": "z", "b": 2})
    with pytest.raises(ServeError, match=r"tools\[0\].*(look-around|nowhere)"):
        Walk(family, Tools([msgspec.structs.replace(tool, strict=True)], "required"))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^[a-z[]+$", "a[b", "a]"),
        ("^[a&&b]{2}$", "&a", "&c"),
        (r"^\<[\w-.]+\>$", "<a-.>", "<,>"),
        ("^{[^]}$", "{a}", "a"),
        (r"^[[:digit:]\]]\p{Lu}$", "]A", "aA"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(pattern, good, bad):
    schema = Constraint("format", "json", {"type": "string", "pattern": pattern})
    assert Walk("qwen3", Tools(), schema).feed(f'"{good}"<|im_end|>')
    assert not Walk("qwen3", Tools(), schema).feed(f'"{bad}"<|im_end|>')


def test_a_regex_may_have_a_bracket_in_a_class():
    assert Walk("qwen3", Tools(), Constraint("regex", "regex", "[a-z[]+")).feed("a[<|im_end|>")


def test_a_constrained_string_survives_a_format_without_quotes():
    schema = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    walk = Walk("glm4.7", Tools([Tool("", "plan", "", schema, strict=True)], "required"))
    *_, calls = parsed(walk.markup, walk.sample_reply(random.Random(0)), guided=True)
    assert len(json.loads(calls[0][1])["day"]) == len("2026-01-15")


def test_llamas_json_answer_is_not_taken_for_a_call():
    person = Constraint(
        "format", "json", {"properties": {"name": {}}, "additionalProperties": False}
    )
    call = written("llama3", [("run", {"code": "a", "place": {"at": [1]}})])
    assert Walk("llama3", Tools(TOOLS), person).feed(call + "<|im_end|>")
    assert Walk("llama3", Tools(TOOLS), person).feed('{"name": "Bob"}<|im_end|>')
    assert Walk("llama3", STRICT).feed('{"name": "Bob"}<|im_end|>')
    assert not Walk("llama3", Tools(TOOLS, "none")).feed('{"type": "function", "name": "run"')


def test_a_call_without_its_outer_tag_is_constrained_too():
    start = "<function=run>\n<parameter=code>\na\n</parameter>\n<parameter=count>\n"
    assert Walk("qwen3-coder", STRICT).feed(start + "7")
    assert not Walk("qwen3-coder", STRICT).feed(start + "many")
    assert not Walk("qwen3-coder", Tools(TOOLS, "none")).feed(start)


MAYBE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
SHAPES = [
    ({"properties": {"a": MAYBE, "b": MAYBE}}, {"a": "text", "b": None}),
    ({"properties": {"a": {"enum": ["x", None]}}}, {"a": "x"}),
    ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": MAYBE}}}}, {"a": "text"}),
    ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
    ({"properties": {"a": {"type": "array", "items": {"type": "string"}}}}, {"a": ["x", "y"]}),
]


@pytest.mark.parametrize(("schema", "arguments"), SHAPES)
@pytest.mark.parametrize("family", ["glm4.7", "gemma4"])
def test_common_schemas_take_the_familys_own_spelling(family, schema, arguments):
    walk = Walk(family, Tools([Tool("", "run", "", schema, strict=True)], "required"))
    reply = written(family, [("run", arguments)], "Hm")
    assert walk.feed(reply + "<|im_end|>"), walk.tokenizer.decode(walk.tokens)
    assert loaded(parsed(walk.markup, reply, guided=True)[2]) == [("run", arguments)]


LABELS = ["", "a", 'a "b" é😀', *(f"{hash((n, n)):x}" for n in range(20_000))]


def test_a_choice_of_very_many_labels():
    def allows(label):
        walk = Walk("qwen3", Tools(), Constraint("choice", "choice", LABELS), Reasoning(False))
        return walk.feed(label + "<|im_end|>")

    assert all(map(allows, [*LABELS[:3], LABELS[-1]])) and not allows("a ")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_tool_with_an_enum_of_very_many_labels(family):
    schema = {"type": "object", "properties": {"mode": {"type": "string", "enum": LABELS[1:]}}}
    tools = Tools([Tool("tools[0]", "run", "", schema, strict=True)], "required")
    for label, is_allowed in ((LABELS[-1], True), ("other", False)):
        reply = written(family, [("run", {"mode": label})], "Hm")
        assert Walk(family, tools).feed(reply) is is_allowed


def test_a_panic_of_the_library_is_not_shown():
    rules = "start: " + " ".join(f'("a" | "b" "{n % 7}")*' for n in range(40_000))
    with pytest.raises(ServeError, match=r"`grammar` .*: it is too large or too complex$"):
        Walk("qwen3", Tools(), Constraint("grammar", "grammar", rules))
