"""Finds as much of a JSON schema as llguidance can enforce, and names the rest."""

import json
import math
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from mlxserve.engine.sampling.grammar.schema.tree import Keyword, Rank, SchemaTree
from mlxserve.engine.sampling.grammar.schema.width import widest
from mlxserve.engine.sampling.grammar.validation import TOO_LARGE, cause_of, schema_error
from mlxserve.system.input_queue import yield_point

Schema = dict[str, Any]

# A search compiles the whole schema for each try, and stops halving after this many keywords.
_SEARCH_KEYWORDS = 500_000
# A try that runs into llguidance's limits counts as this many, since it is as slow.
_OVERLOAD_KEYWORDS = 5_000
# Rewrites may give a value this many alternatives, or as many as the schema gives any by itself.
_MAX_WIDTH = 128
_CACHED_CHARACTERS = 2**23


@dataclass(frozen=True)
class Unenforced:
    """A keyword that a grammar does not enforce."""

    keyword: str
    # The place of its schema, as a JSON pointer.
    pointer: str
    cause: str
    # The schema is at fault: it is malformed or far too large, or no value fits it.
    is_mistake: bool = False


@dataclass(frozen=True)
class FittedSchema:
    """A schema that llguidance takes. It allows all that the client's does, and perhaps more."""

    schema: Schema
    unenforced: list[Unenforced]
    # The length of the client's schema in JSON.
    size: int


# An agent sends the same schemas with every turn.
_fitted: LRUCache[str, FittedSchema] = LRUCache(_CACHED_CHARACTERS, lambda fitted: fitted.size)


def fit(schema: Schema) -> FittedSchema:
    """Translate a schema for llguidance, without the keywords that it cannot enforce."""
    text = json.dumps(schema)
    if text in _fitted:
        return _fitted[text]
    try:
        tree = SchemaTree(schema)
        has_shape = _KeywordSearch(tree).run()
    except RecursionError:
        has_shape = False
    if not has_shape:
        return FittedSchema({}, [Unenforced("properties", "#", TOO_LARGE, True)], len(text))
    unenforced = [
        Unenforced(keyword.name, keyword.pointer, keyword.cause, keyword.is_mistake)
        for keyword in tree.keywords
        if keyword.chosen is None
    ]
    fitted = FittedSchema(tree.render(), unenforced, len(text))
    if fitted.size <= _CACHED_CHARACTERS:
        _fitted[text] = fitted
    return fitted


class _KeywordSearch:
    """Chooses a spelling for as many of a tree's keywords as llguidance takes together.

    Its errors do not say where the fault is, so that is found by halving.
    """

    def __init__(self, tree: SchemaTree) -> None:
        self._tree = tree
        self._compiled_keywords = 0
        self._max_width = math.inf

    def run(self) -> bool:
        """Search, and return whether llguidance takes at least the schema's shape."""
        spelled = [keyword for keyword in self._tree.keywords if keyword.spellings]
        shape, branches, limits, relations = (
            [keyword for keyword in spelled if keyword.rank is rank] for rank in Rank
        )
        if self._refusal_of(shape + branches + limits):
            if self._refusal_of(shape):
                return False
            self._keep(branches)
            self._keep(limits)
        self._max_width = max(_MAX_WIDTH, widest(self._tree.render()))
        self._keep(relations)
        return True

    def _keep(self, keywords: list[Keyword]) -> None:
        """Enforce as many of these keywords as llguidance takes beside those already enforced."""
        if len(keywords) == 1:
            self._keep_one(keywords[0])
            return
        if not keywords or not self._refusal_of(keywords):
            return
        if self._compiled_keywords > _SEARCH_KEYWORDS:
            for keyword in keywords:
                keyword.cause = TOO_LARGE
            return
        middle = len(keywords) // 2
        self._keep(keywords[:middle])
        self._keep(keywords[middle:])

    def _keep_one(self, keyword: Keyword) -> None:
        problem = ""
        for number in range(len(keyword.spellings)):
            problem = self._refusal_of([keyword], number)
            if not problem:
                return
            if number == 0 and self._is_redundant(keyword):
                return
        if _is_impossible(problem) and keyword.rank is not Rank.RELATION:
            keyword.cause, keyword.is_mistake = "with it, no value fits the schema", True
        elif cause_of(problem) == TOO_LARGE:
            keyword.cause = TOO_LARGE

    def _is_redundant(self, keyword: Keyword) -> bool:
        """Whether no value could break this keyword anyway. If so, it counts as enforced."""
        if keyword.breach is None or keyword.narrows is None:
            return False
        if _is_impossible(self._error(self._tree.render(keyword.breach))):
            keyword.chosen = keyword.narrows.chosen
        return keyword.chosen is not None

    def _refusal_of(self, keywords: list[Keyword], spelling: int = 0) -> str:
        """Enforce these keywords. If llguidance refuses, take them back, and return why."""
        yield_point()
        self._compiled_keywords += len(self._tree.keywords)
        for keyword in keywords:
            keyword.chosen = keyword.spellings[spelling]
        schema = self._tree.render()
        problem = TOO_LARGE
        if widest(schema) <= self._max_width:
            problem = self._error(schema)
        if problem:
            for keyword in keywords:
                keyword.chosen = None
        return problem

    def _error(self, schema: Schema) -> str:
        problem = schema_error(schema)
        if cause_of(problem) == TOO_LARGE:
            self._compiled_keywords += _OVERLOAD_KEYWORDS
        return problem


def _is_impossible(problem: str) -> bool:
    """Whether llguidance's error says that no value fits the schema."""
    # Where it names a definition, the fault may be in a part that a value can omit.
    return problem.startswith("Unsatisfiable") and "while processing" not in problem
