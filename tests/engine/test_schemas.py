"""What a grammar enforces of a JSON schema, held against the `jsonschema` library."""

import itertools
import json

import jsonschema
import pytest

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import collect_notices
from mlxserve.protocol.request import Constraint, Reasoning, Tool, Tools
from tests.support.grammars import Walk
from tests.support.replies import loaded, parsed, written

NUMBER, TEXT = {"type": "number"}, {"type": "string"}
ABC = {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}}
# Every object has its keys in this order, as a grammar writes them.
OBJECTS = [
    {key: value for key, value in zip("abc", values, strict=True) if value != "absent"}
    for values in itertools.product(["absent", "x", "xy", 1], ["absent", "x", 2], ["absent", None])
]
VALUES = [*OBJECTS, {"other": 1}, None, True, 0, 1, 1.5, 3, "", "x", "xy", "y", [], ["x"]]
VALUES += [["x", "x"], ["y", "x"], ["x", 1]]


def tagged(tag):
    return {"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"]}


def closed(key):
    return {"properties": {key: {}}, "required": [key], "additionalProperties": False}


def answering(schema, strict):
    constraint = Constraint("format", "json", schema, strict)
    return Walk("qwen3", Tools(), constraint, Reasoning(False))


def allowed(schema, values, strict=True):
    """Those of the values that the grammar lets a model write."""
    walk = answering(schema, strict)
    start, found = walk.matcher, []
    for value in values:
        walk.matcher = start.copy()
        if walk.feed(json.dumps(value) + "<|im_end|>"):
            found.append(value)
    return found


@pytest.mark.parametrize(
    "schema",
    [
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"oneOf": [{"$ref": "#/$defs/x"}, tagged("xy")], "$defs": {"x": tagged("x")}},
        {"oneOf": [closed("a"), closed("b")]},
        {"oneOf": [{"const": number} for number in range(1, 9)]},
        {"oneOf": [NUMBER | {"minimum": 1}, NUMBER | {"maximum": 1.5}]},
        ABC | {"dependencies": {"a": ["b"], "c": {"properties": {"a": NUMBER}}}},
        {"not": {"enum": ["x", 1, None]}},
        ABC | {"not": {"required": ["a", "b"]}},
        ABC | {"if": tagged("x"), "then": {"required": ["b"]}, "else": {"required": ["c"]}},
        {"propertyNames": {"pattern": "^[ab]$"}},
        {"propertyNames": {"maxLength": 1}, "additionalProperties": TEXT},
        ABC | {"propertyNames": {"enum": ["a", "c"]}},
        {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True},
        {"uniqueItems": False, "items": [TEXT], "additionalItems": NUMBER},
        TEXT | {"uniqueItems": True, "pattern": "^.$"},
        ABC | {"minProperties": 1},
        {"patternProperties": {"a|b": TEXT, "a|c": TEXT}, "additionalProperties": False},
        {"$id": "urn:a", "items": {"$ref": "#text"}, "definitions": {"t": TEXT | {"$id": "#text"}}},
    ],
    ids=json.dumps,
)
def test_a_strict_schema_allows_exactly_its_valid_values(schema):
    is_valid = jsonschema.Draft7Validator(schema).is_valid
    assert allowed(schema, VALUES) == list(filter(is_valid, VALUES))


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [("byte", "aGk=", "aGk"), ("uri-reference", "../a?b#c", "a b"), ("url", "http://a.b", "a")],
)
def test_formats_that_llguidance_lacks(format, good, bad):
    assert allowed(TEXT | {"format": format}, [good, bad]) == [good]


def test_an_escape_cannot_respell_a_listed_key():
    schema = {"properties": {"a/": NUMBER}}
    assert answering(schema, True).feed('{"b": "x"}')
    assert not answering(schema, True).feed('{"\\u0061/": "x"}')
    assert not answering(schema, True).feed('{"a\\/": "x"}')
    for other in (closed("a"), tagged("\x1b")):
        assert allowed(other, [{"a": "\x1b"}])


@pytest.mark.parametrize(
    ("part", "keyword", "good", "bad"),
    [
        (TEXT | {"format": "colour", "maxLength": 1}, "format", "x", "xy"),
        (TEXT | {"pattern": "(?=x)", "maxLength": 1}, "pattern", "x", "xy"),
        ({"items": TEXT, "uniqueItems": True}, "uniqueItems", ["x"], [1]),
        ({"oneOf": [TEXT | {"pattern": "x"}, TEXT | {"pattern": "y"}]}, "oneOf", "x", "z"),
        ({"contains": TEXT, "maxItems": 1}, "contains", ["x"], ["x", "x"]),
        (ABC | {"maxProperties": 2, "required": ["a"]}, "maxProperties", {"a": 1}, {}),
        ({"minProperties": 2}, "minProperties", {"a": 1, "b": 1}, {"a": 1}),
        (TEXT | {"$ref": "other.json"}, "$ref", "x", 1),
        ({"allOf": [{"$ref": "#"}, {"required": ["a"]}]}, "required", {"b": 1}, {"b": "x"}),
    ],
)
def test_only_what_cannot_be_enforced_is_lost_and_it_is_named(part, keyword, good, bad):
    schema = {"properties": {"a": part, "b": NUMBER}, "required": ["b"]}
    values = [{"a": good, "b": 1}, {"a": bad, "b": 1}, {"a": good, "b": "x"}, {"a": good}]
    notices = collect_notices()
    assert allowed(schema, values, strict=False) == values[:1]
    (notice,) = notices
    named = f"`{keyword}` at #/properties/a"
    assert named in notice.message and notice.param == "format"
    with pytest.raises(ServeError, match="cannot be enforced in full") as refusal:
        answering(schema, strict=True)
    assert named in refusal.value.message and "coerce" not in refusal.value.message


def test_rewrites_stop_before_they_multiply_out():
    rules = [{"if": {"required": [f"k{n}"]}, "then": {"required": ["a"]}} for n in range(30)]
    schema, notices = {"type": "object", "allOf": rules}, collect_notices()
    values = [{"k0": 1, "a": 1}, {"k0": 1}]
    assert allowed(schema, values, strict=False) == values[:1]
    assert "`if` at #/allOf/" in notices[0].message and "more places" in notices[0].message


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": "string"}}, "`a` at #/properties"),
        ({"items": {"minimum": "3"}}, "`minimum` at #/items"),
        (TEXT | {"enum": [1]}, "`enum` at # .*no value fits"),
    ],
)
def test_a_mistake_is_refused_though_the_schema_is_not_strict(schema, named):
    with pytest.raises(ServeError, match=f"is invalid: {named}"):
        answering(schema, strict=False)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "gemma4"])
def test_a_tool_loses_only_what_is_named(family):
    properties = {
        "kind": {"type": ["string", "null"], "enum": ["pod"], "x-order": 1},
        "never": {"type": "object", "enum": ["x"]},
        "note": TEXT | {"format": "colour"},
        "tags": {"type": "array", "items": NUMBER, "uniqueItems": True},
    }
    tools = Tools([Tool("tools[0]", "run", "", {"properties": properties})], "required")

    def is_read_back(arguments):
        walk, reply = Walk(family, tools), written(family, [("run", arguments)], "Hm")
        if not walk.feed(reply + "<|im_end|>"):
            return False
        return loaded(parsed(walk.markup, reply, guided=True)[2]) == [("run", arguments)]

    notices = collect_notices()
    assert is_read_back({"kind": "pod", "note": "007", "tags": [1]})
    assert not any(map(is_read_back, [{"kind": None}, {"tags": ["x"]}, {"never": "x"}]))
    assert [notice.message.split("`")[3] for notice in notices] == ["format", "uniqueItems"]


def test_what_a_format_without_quotes_cannot_hold_is_named():
    schema = {"properties": {"a": TEXT | {"maxLength": 2}}, "anyOf": [{"required": ["a"]}]}
    notices = collect_notices()
    Walk("qwen3-coder", Tools([Tool("tools[0]", "run", "", schema)], "required"))
    first, second = (notice.message for notice in notices)
    assert "`anyOf` at # " in first and "`maxLength` at #/properties/a" in second
