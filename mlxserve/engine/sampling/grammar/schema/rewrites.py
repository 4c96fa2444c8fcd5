"""Rewrites the keywords that llguidance lacks in terms of those that it has.

Each function returns an equivalent part of a schema, or None if there is none.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from mlxserve.engine.sampling.grammar.schema.document import Document, Place
from mlxserve.engine.sampling.grammar.schema.negation import NoNegationError, negated
from mlxserve.engine.sampling.grammar.schema.patterns import rust_pattern
from mlxserve.engine.sampling.grammar.schema.vocabulary import CONSTRAINED_TYPE, FORMS, keywords_of

Schema = dict[str, Any]

# A rewrite multiplies the alternatives that the parser follows at once, so these are bounded.
_MAX_OPTIONS = 6
_MAX_DEPENDENCIES = 6
_MAX_UNIQUE_VALUES = 5
_MAX_OPTIONAL_PROPERTIES = 40


class Rewriter:
    """Rewrites keywords of one document. `translate` gives what stands for a schema in it."""

    def __init__(self, document: Document, translate: Callable[[Place], Any]) -> None:
        self._document = document
        self._translate = translate

    def equivalent(self, place: Place, name: str) -> Schema | None:
        """What can stand for this keyword of the schema at `place`. Empty if it allows anything."""
        try:
            return self._equivalent(place, name)
        except NoNegationError:
            return None

    def constrains_only_objects(self, place: Place) -> bool:
        """Whether the schema allows every value that is no object."""
        constraints = self._resolved(place)
        if constraints is None:
            return False
        return all(CONSTRAINED_TYPE[name] == "object" for name in constraints)

    def _equivalent(self, place: Place, name: str) -> Schema | None:
        match name:
            case "not":
                return {"allOf": [negated(self._document, place.at(name))]}
            case "if":
                return self._conditional(place)
            case "oneOf":
                return self._exactly_one(place.at(name).items())
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return self._dependencies(place.at(name).members())
            case "propertyNames":
                return self._property_names(place.at(name))
            case "uniqueItems":
                return self._unique_items(place)
            case "minProperties":
                return _not_empty(place.value)
            case "maxProperties":
                return {} if _most_properties(place.value) <= place.value[name] else None
            case "unevaluatedProperties" | "unevaluatedItems" if place.value[name] in (True, {}):
                return {}
        return None

    def _conditional(self, place: Place) -> Schema:
        branches = {
            name: self._translate(place.at(name))
            for name in ("then", "else")
            if name in place.value
        }
        if not branches:
            return {}
        fails = negated(self._document, place.at("if"))
        holds = self._translate(place.at("if"))
        options = [[holds, branches.get("then", True)], [fails, branches.get("else", True)]]
        return {"anyOf": [{"allOf": option} for option in options]}

    def _exactly_one(self, options: list[Place]) -> Schema | None:
        if len(options) > _MAX_OPTIONS:
            return None
        negations = [negated(self._document, option) for option in options]
        exclusive = []
        for index, option in enumerate(options):
            others = negations[:index] + negations[index + 1 :]
            exclusive.append({"allOf": [self._translate(option), *others]})
        return {"anyOf": exclusive}

    def _dependencies(self, needs: dict[str, Place]) -> Schema | None:
        if len(needs) > _MAX_DEPENDENCIES:
            return None
        rules = []
        for key, need in needs.items():
            present: Schema = {"type": "object", "required": [key]}
            if isinstance(need.value, list):
                present["required"] += need.value
            else:
                present["allOf"] = [self._translate(need)]
            rules.append({"anyOf": [{"properties": {key: False}}, present]})
        return {"allOf": rules}

    def _property_names(self, place: Place) -> Schema | None:
        names = self._resolved(place)
        if names is None:
            return None
        names.pop("type", None)
        allowed: list[Schema] = []
        if "const" in names:
            allowed.append({"properties": {str(names.pop("const")): True}})
        if "enum" in names:
            allowed.append({"properties": dict.fromkeys(map(str, names.pop("enum")), True)})
        if "pattern" in names:
            allowed.append({"patternProperties": {rust_pattern(names.pop("pattern")): True}})
        if names.keys() & {"minLength", "maxLength"}:
            lengths = f"{names.pop('minLength', 0)},{names.pop('maxLength', '')}"
            allowed.append({"patternProperties": {rf"^[\s\S]{{{lengths}}}$": True}})
        if names:
            return None
        closed = [keys | {"additionalProperties": False} for keys in allowed]
        return {"allOf": closed} if closed else {}

    def _unique_items(self, place: Place) -> Schema | None:
        """An array of a few possible values can be any of their arrangements."""
        schema = place.value
        if not schema["uniqueItems"] or schema.get("maxItems") in (0, 1):
            return {}
        if "items" not in schema or "prefixItems" in schema or schema.get("type") != "array":
            return None
        listed = (self._resolved(place.at("items")) or {}).get("enum", [])
        values = list({json.dumps(value): value for value in listed}.values())
        if not 0 < len(values) <= _MAX_UNIQUE_VALUES:
            return None
        arrangements = [
            list(arrangement)
            for length in range(len(values) + 1)
            for arrangement in itertools.permutations(values, length)
        ]
        return {"enum": arrangements}

    def _resolved(self, place: Place) -> Schema | None:
        """A schema's constraints, or those of what it refers to. None if they are malformed."""
        constraints = _constraints(place.value)
        if constraints is not None and constraints.keys() == {"$ref"}:
            target = self._document.target(place)
            return _constraints(target.value) if target else None
        return constraints


def _constraints(schema: Any) -> Schema | None:
    """A schema's constraining keywords, or None if it is `false` or malformed."""
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        return None
    found = {name: schema[name] for name in keywords_of(schema)}
    if not all(FORMS[name].fits(value) for name, value in found.items()):
        return None
    return found


def _not_empty(schema: Schema) -> Schema | None:
    """`minProperties: 1` means one of the listed properties, or else another."""
    listed = schema.get("properties")
    if schema["minProperties"] != 1 or not isinstance(listed, dict):
        return None
    if len(listed) > _MAX_OPTIONAL_PROPERTIES:
        return None
    # Each option names the first property that is there, so only one stays open.
    keys = list(listed)
    options = []
    for index, key in enumerate(keys):
        options.append({"properties": dict.fromkeys(keys[:index], False), "required": [key]})
    return {"anyOf": [*options, {"properties": dict.fromkeys(keys, False), "minProperties": 1}]}


def _most_properties(schema: Schema) -> float:
    listed = schema.get("properties")
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if is_closed and isinstance(listed, dict):
        return len(listed)
    return float("inf")
