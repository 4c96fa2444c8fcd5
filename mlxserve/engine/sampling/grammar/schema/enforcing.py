"""Decides what is enforced of a request's schemas, and which are refused.

A strict schema is enforced whole, or refused. Any other loses only what cannot be enforced.
"""

from typing import Any

from msgspec.structs import replace

from mlxserve.chat import schemas
from mlxserve.engine.sampling.grammar.schema.fitting import Unenforced, fit
from mlxserve.engine.sampling.grammar.schema.vocabulary import keywords_of
from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.protocol.notices import Notice, add_notice
from mlxserve.protocol.request import Constraint, Tool

Schema = dict[str, Any]

_PLAIN_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_NAMED_KEYWORDS = 8
_NAMED_PLACES = 3


class Enforcement:
    """Fits one request's schemas to the grammar, and keeps what they lose."""

    def __init__(self) -> None:
        # By the schema's path in the request.
        self._unenforced: dict[str, list[Unenforced]] = {}

    def report(self) -> None:
        """Tell the user of each kind of keyword that a schema has lost."""
        for where, keywords in self._unenforced.items():
            for phrase in _described(keywords):
                add_notice(Notice.about(where, f"did not enforce {phrase}"))

    def constraint(self, constraint: Constraint) -> Constraint:
        """A constraint, with any schema in llguidance's terms."""
        if constraint.kind != "json":
            return constraint
        where, fitted = constraint.where, fit(constraint.value)
        mistakes = [keyword for keyword in fitted.unenforced if keyword.is_mistake]
        if mistakes:
            raise _refusal(where, "is invalid", mistakes)
        self.record_unenforced(where, constraint.strict, fitted.unenforced)
        return replace(constraint, value=fitted.schema)

    def tool(self, tool: Tool, as_pairs: bool) -> Tool:
        """A tool with its schema in llguidance's terms.

        `as_pairs` says that the model writes its arguments one by one, and not as a JSON object.
        """
        schema = schemas.arguments(tool.parameters) | {"type": "object"}
        schema["required"] = schemas.required(schema)
        others = [name for name in keywords_of(schema) if name not in _PLAIN_KEYWORDS]
        if as_pairs:
            schema = self._without(tool, schema, others)
        if "properties" in schema and (as_pairs or not others):
            unlisted = schema.get("additionalProperties") or True
            listed = schemas.properties(schema)
            named = {key: unlisted for key in schema["required"] if key not in listed}
            # A small model would go on inventing parameters.
            schema = {"additionalProperties": False} | schema | {"properties": listed | named}
        fitted = fit(schema)
        self.record_unenforced(tool.where, tool.strict, fitted.unenforced)
        return replace(tool, parameters=fitted.schema | {"type": "object"})

    def record_unenforced(self, where: str, strict: bool, keywords: list[Unenforced]) -> None:
        """Record that these keywords of a schema are not enforced, or refuse a strict one."""
        if keywords and strict:
            raise _refusal(where, "cannot be enforced in full", keywords)
        if keywords:
            self._unenforced.setdefault(where, []).extend(keywords)

    def _without(self, tool: Tool, schema: Schema, names: list[str]) -> Schema:
        if "patternProperties" in names and "additionalProperties" in schema:
            names = [*names, "additionalProperties"]
        cause = "this model writes each argument by itself"
        self.record_unenforced(
            tool.where, tool.strict, [Unenforced(name, "#", cause) for name in names]
        )
        return {name: value for name, value in schema.items() if name not in names}


def _described(keywords: list[Unenforced]) -> list[str]:
    """A phrase for each kind of keyword, with its first places and the cause at the first."""
    by_name: dict[str, list[Unenforced]] = {}
    for keyword in dict.fromkeys(keywords):
        by_name.setdefault(keyword.keyword, []).append(keyword)
    phrases = []
    for name, found in by_name.items():
        places = ", ".join(keyword.pointer[:200] for keyword in found[:_NAMED_PLACES])
        if len(found) > _NAMED_PLACES:
            places += f" and {len(found) - _NAMED_PLACES} more places"
        phrases.append(f"`{name[:100]}` at {places} ({found[0].cause})")
    return phrases


def _refusal(where: str, verdict: str, keywords: list[Unenforced]) -> ServeError:
    phrases = _described(keywords)[:_NAMED_KEYWORDS]
    return field_error(where, f"{verdict}: {'; '.join(phrases)}")
