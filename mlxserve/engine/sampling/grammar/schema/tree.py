"""A client's schema as a tree of keywords in llguidance's terms, each of which can be dropped."""

import itertools
import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from mlxserve.engine.sampling.grammar.schema import patterns
from mlxserve.engine.sampling.grammar.schema.document import Document, Place
from mlxserve.engine.sampling.grammar.schema.rewrites import Rewriter
from mlxserve.engine.sampling.grammar.schema.vocabulary import (
    COUNTS,
    FORMS,
    is_schema,
    keywords_of,
    type_names,
)

Schema = dict[str, Any]

_APPLICATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})
_LIMITS = frozenset({"const", "enum", "required", "multipleOf"})
_LIMITS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# Up to this many options of a `oneOf` are compared in pairs.
_MAX_COMPARED_OPTIONS = 30
_NO_GRAMMAR = "a grammar cannot check it here"


class Rank(IntEnum):
    """The order in which keywords are kept, where llguidance cannot take them all together."""

    # The types and the members of objects and arrays, which are never dropped.
    SHAPE = 0
    # What leads to other schemas.
    BRANCH = 1
    # What limits one value.
    LIMIT = 2
    # What relates several values or schemas.
    RELATION = 3


@dataclass(eq=False)
class Keyword:
    """One keyword of one schema."""

    name: str
    pointer: str
    rank: Rank
    # Equivalent ways to write it, the cheapest first. Their schemas are Nodes.
    spellings: list[Schema]
    # The one that is enforced, if any.
    chosen: Schema | None = None
    # Why it is not enforced, and whether that is a mistake in the schema.
    cause: str = _NO_GRAMMAR
    is_mistake: bool = False
    # It only narrows the keyword before it, and takes its place.
    narrows: "Keyword | None" = None
    # A schema for the values that only this keyword rules out, if one can be written.
    breach: Schema | None = None


@dataclass(eq=False)
class Node:
    """One schema."""

    keywords: list[Keyword] = field(default_factory=list)

    def render(self) -> Schema:
        """The schema of the keywords that are enforced."""
        narrowed = {keyword.narrows for keyword in self.keywords if keyword.chosen is not None}
        merged: Schema = {}
        clashing = []
        for keyword in self.keywords:
            if keyword.chosen is None or keyword in narrowed:
                continue
            part = _rendered(keyword.chosen)
            if merged.keys() & part.keys():
                clashing.append(part)
            else:
                merged |= part
        return {"allOf": [merged, *clashing]} if clashing else merged


def _rendered(value: Any) -> Any:
    if isinstance(value, Node):
        return value.render()
    if isinstance(value, dict):
        return {key: _rendered(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_rendered, value))
    return value


class SchemaTree:
    """Translates a schema. The result has no annotations, and refers only to its own `$defs`."""

    def __init__(self, schema: Schema) -> None:
        self._document = Document(schema)
        self._rewriter = Rewriter(self._document, self._node)
        # Those of a schema come before those of the schemas inside it.
        self.keywords: list[Keyword] = []
        self._nodes: dict[str, Node] = {}
        self._pattern_problems: dict[str, str] = {}
        self._reference_names: dict[str, str] = {}
        self._untranslated: list[Place] = []
        self._root = self._node(self._document.root)
        self._definitions: dict[str, Node | bool] = {}
        while self._untranslated:
            place = self._untranslated.pop(0)
            self._definitions[self._reference_names[place.pointer]] = self._node(place)

    def render(self, part: Schema | None = None) -> Schema:
        """The schema of the keywords that are enforced: the whole, or a part with its `$defs`."""
        schema: Schema = _rendered(part or self._root)
        if self._definitions:
            schema = schema | {"$defs": _rendered(self._definitions)}
        return schema

    def _node(self, place: Place) -> Node | bool:
        if isinstance(place.value, bool):
            return place.value
        if place.pointer in self._nodes:
            return self._nodes[place.pointer]
        node = self._nodes[place.pointer] = Node()
        if not is_schema(place.value):
            parent, _, name = place.pointer.rpartition("/")
            self.keywords.append(_mistake(name, parent, "it must be a schema"))
            return node
        first_inner = len(self.keywords)
        valid = {}
        for name in keywords_of(place.value):
            value = place.value[name]
            if FORMS[name].fits(value):
                valid[name] = value
            elif name == "required" and isinstance(value, bool):
                # Draft 3's spelling, on the property itself.
                cause = "only a list of names beside `properties` is"
                if value:
                    node.keywords.append(_unenforced(name, place.pointer, cause))
            else:
                cause = f"it must be {FORMS[name].description}, not {json.dumps(value)[:40]}"
                node.keywords.append(_mistake(name, place.pointer, cause))
        place = place._replace(value=_in_current_draft(valid))
        for name in place.value:
            node.keywords += self._translate(place, name)
        # Properties come in the order in which they are first named, so a rewrite's must be last.
        node.keywords.sort(
            key=lambda keyword: keyword.rank is Rank.RELATION and not keyword.narrows
        )
        self.keywords[first_inner:first_inner] = node.keywords
        return node

    def _translate(self, place: Place, name: str) -> list[Keyword]:
        """The keywords that stand for this one. There are none if another takes care of it."""
        value, pointer = place.value[name], place.pointer

        def plain(rank: Rank, translated: Any) -> list[Keyword]:
            return [Keyword(name, pointer, rank, [{name: translated}])]

        match name:
            case "type":
                names = type_names(value)
                # Beside a recursive reference, llguidance takes no other keyword.
                rank = Rank.LIMIT if "$ref" in place.value else Rank.SHAPE
                return plain(rank, names[0] if len(names) == 1 else names)
            case "properties":
                members = place.at(name).members().items()
                return plain(Rank.SHAPE, {key: self._node(member) for key, member in members})
            case "items" | "prefixItems" | "additionalItems":
                return self._items(place, name)
            case "additionalProperties" if "patternProperties" in place.value:
                return []
            case "additionalProperties":
                return plain(Rank.SHAPE, self._node(place.at(name)))
            case "patternProperties":
                return [self._pattern_properties(place)]
            case "$ref":
                return [self._reference(place)]
            case "allOf" | "anyOf":
                return plain(Rank.BRANCH, list(map(self._node, place.at(name).items())))
            case "oneOf":
                return self._one_of(place)
            case "pattern":
                pattern = patterns.rust_pattern(value)
                problem = self._pattern_problem(pattern)
                if problem:
                    return [_unenforced(name, pointer, problem)]
                return plain(Rank.LIMIT, pattern)
            case "format":
                return _format(value, pointer)
            case "then" | "else":
                return []
            case "minProperties" | "maxProperties":
                return self._property_count(place, name)
            case _ if name in COUNTS:
                return plain(Rank.LIMIT, int(value))
            case _ if name in _LIMITS:
                return plain(Rank.LIMIT, value)
        return [Keyword(name, pointer, Rank.RELATION, self._rewritten(place, name))]

    def _rewritten(self, place: Place, name: str) -> list[Schema]:
        equivalent = self._rewriter.equivalent(place, name)
        return [] if equivalent is None else [equivalent]

    def _items(self, place: Place, name: str) -> list[Keyword]:
        """Before 2020, a list in `items` was `prefixItems`, and `additionalItems` was `items`."""
        if isinstance(place.value[name], list):
            part: Schema = {"prefixItems": list(map(self._node, place.at(name).items()))}
        elif name == "items" or isinstance(place.value.get("items"), list):
            part = {"items": self._node(place.at(name))}
        else:
            return []
        return [Keyword(name, place.pointer, Rank.SHAPE, [part])]

    def _pattern_properties(self, place: Place) -> Keyword:
        """It holds `additionalProperties` too, which without it would forbid too much."""
        members = place.at("patternProperties").members()
        nodes = {patterns.rust_pattern(key): self._node(member) for key, member in members.items()}
        name = "patternProperties"
        others = {}
        if "additionalProperties" in place.value:
            name = "patternProperties` and `additionalProperties"
            others = {"additionalProperties": self._node(place.at("additionalProperties"))}
        for pattern in nodes:
            problem = self._pattern_problem(pattern)
            if problem:
                return _unenforced(name, place.pointer, problem)
        spellings = [{"patternProperties": nodes} | others]
        schemas = [member.value for member in members.values()]
        if all(schema == schemas[0] for schema in schemas):
            # llguidance takes no patterns that overlap.
            either = "|".join(f"({pattern})" for pattern in nodes)
            spellings.append({"patternProperties": {either: next(iter(nodes.values()))}} | others)
        return Keyword(name, place.pointer, Rank.BRANCH, spellings)

    def _property_count(self, place: Place, name: str) -> list[Keyword]:
        count = int(place.value[name])
        spellings = [{name: count}, *self._rewritten(place, name)]
        keywords = [Keyword(name, place.pointer, Rank.RELATION, spellings)]
        if name == "minProperties" and count > len(place.value.get("required", [])) + 1:
            keywords.append(_unenforced(name, place.pointer, "a repeated key counts twice"))
        return keywords

    def _reference(self, place: Place) -> Keyword:
        reference, target = place.value["$ref"], self._document.target(place)
        if target is None and reference.startswith("#"):
            return _mistake("$ref", place.pointer, f"the schema has no {reference[:100]}")
        if target is None:
            return _unenforced("$ref", place.pointer, "it refers to another document")
        if isinstance(target.value, bool):
            return Keyword("$ref", place.pointer, Rank.BRANCH, [{"allOf": [target.value]}])
        if target.pointer not in self._reference_names:
            self._reference_names[target.pointer] = f"d{len(self._reference_names)}"
            self._untranslated.append(target)
        spelling = {"$ref": f"#/$defs/{self._reference_names[target.pointer]}"}
        return Keyword("$ref", place.pointer, Rank.BRANCH, [spelling])

    def _one_of(self, place: Place) -> list[Keyword]:
        """That a value fits an option, and that it fits no other, are enforced separately."""
        places = place.at("oneOf").items()
        options: list[Any] = list(map(self._node, places))
        if sum(map(self._rewriter.constrains_only_objects, places)) > 1:
            # Any other value would fit several.
            options = [{"allOf": [{"type": "object"}, option]} for option in options]
        fits_one = Keyword("oneOf", place.pointer, Rank.BRANCH, [{"anyOf": options}])
        # llguidance takes options that it sees to be disjoint, and looks into a reference only
        # when it has to merge it with something.
        merged = [{"allOf": [{"minLength": 0}, option]} for option in options]
        spellings = [{"oneOf": options}, {"oneOf": merged}, *self._rewritten(place, "oneOf")]
        cause = "a value must fit one of its options, but may fit several"
        fits_no_other = Keyword(
            "oneOf", place.pointer, Rank.RELATION, spellings, cause=cause, narrows=fits_one
        )
        if len(options) <= _MAX_COMPARED_OPTIONS:
            pairs = [{"allOf": list(pair)} for pair in itertools.combinations(options, 2)]
            fits_no_other.breach = {"allOf": [self._nodes[place.pointer], {"anyOf": pairs}]}
        return [fits_one, fits_no_other]

    def _pattern_problem(self, pattern: str) -> str:
        if pattern not in self._pattern_problems:
            self._pattern_problems[pattern] = patterns.pattern_problem(pattern)
        return self._pattern_problems[pattern]


def _in_current_draft(schema: Schema) -> Schema:
    """Respell the keywords that only modify another, or that mean the same as another here."""
    schema = dict(schema)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if schema.get("patternProperties") == {}:
        del schema["patternProperties"]
    if "unevaluatedProperties" in schema and not schema.keys() & _APPLICATORS:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    return schema


def _format(name: str, pointer: str) -> list[Keyword]:
    name = patterns.FORMAT_SYNONYMS.get(name, name)
    if name in patterns.FREE_FORMATS:
        return []
    if name in patterns.KNOWN_FORMATS:
        return [Keyword("format", pointer, Rank.LIMIT, [{"format": name}])]
    if name in patterns.FORMAT_PATTERNS:
        spelling = {"pattern": patterns.FORMAT_PATTERNS[name]}
        return [Keyword("format", pointer, Rank.LIMIT, [spelling])]
    return [_unenforced("format", pointer, f"the format {name[:60]!r} is not known")]


def _unenforced(name: str, pointer: str, cause: str) -> Keyword:
    return Keyword(name, pointer, Rank.LIMIT, [], cause=cause)


def _mistake(name: str, pointer: str, cause: str) -> Keyword:
    return Keyword(name, pointer, Rank.LIMIT, [], cause=cause, is_mistake=True)
