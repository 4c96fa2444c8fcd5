"""Searches the Hub. Every function here blocks."""

import heapq
import logging
from collections.abc import Callable

from mlxserve.hub.download.asking import explain, quiet_library
from mlxserve.hub.names import ForeignNameError, hub_id, is_foreign
from mlxserve.hub.search import api
from mlxserve.hub.search.found import MAX_LIMIT, Found, Results
from mlxserve.hub.search.matching import Wanted, Words, hub_queries
from mlxserve.hub.search.verdicts import judge_all
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.settings.declared import Settings

_MAX_QUERY = 300
_OFFERS = 5
# How many conversions are read from the Hub's list, to choose the best from.
_CANDIDATES = 20


def search(query: str, limit: int, settings: Settings, memory_limit: int) -> Results:
    """The MLX models that match some words, or the conversions of an Ollama or GGUF name."""
    query = query.strip()
    if not 1 <= limit <= MAX_LIMIT:
        raise field_error("limit", f"must be from 1 to {MAX_LIMIT}")
    if len(query) > _MAX_QUERY:
        raise field_error("query", f"is over {_MAX_QUERY} characters")
    quiet_library(settings)
    wanted = Wanted.parse(query) if is_foreign(query) else None
    if wanted:
        listed, warning = _list_conversions(wanted, max(limit + 1, _CANDIDATES))
    else:
        words = Words.parse((hub_id(query) or query).partition("@")[0].replace(":", " "))
        if not words.words:
            raise field_error("query", "is empty: give words of a model's name, such as qwen3 8b")
        listed, warning = _list(words.rarest, words.match, words.match, limit + 1)
    return Results(judge_all(listed[:limit], settings, memory_limit), len(listed) > limit, warning)


def offers(refusal: ForeignNameError, settings: Settings, memory_limit: int) -> list[Found]:
    """The conversions to offer for a name that cannot be pulled. Raises if there are none."""
    wanted = Wanted.parse(refusal.name)
    if wanted is None:
        raise refusal
    quiet_library(settings)
    try:
        listed, warning = _list_conversions(wanted, _CANDIDATES)
    except ServeError as error:
        raise refusal.adding(f"No MLX conversion can be offered: {error}") from error
    judged = judge_all(listed[:_OFFERS], settings, memory_limit)
    usable = [found for found in judged if not (found.problem and found.problem.is_fatal)]
    if not usable:
        lack = "Hugging Face lists no MLX conversion of it that could run here"
        raise refusal.adding(f"{lack}, but {warning}" if warning else lack)
    return sorted(usable, key=lambda found: found.fits is False)


def _list_conversions(wanted: Wanted, count: int) -> tuple[list[api.Listed], str | None]:
    def is_related(name: str) -> bool:
        return wanted.differences(name) is not None

    listed, warning = _list(wanted.family, is_related, wanted.is_exactly, count)
    by_id = {model.id: model for model in listed}
    return [by_id[name] for name in wanted.ranked(by_id)], warning


def _list(
    word: str, keeps: Callable[[str], bool], counts: Callable[[str], bool], count: int
) -> tuple[list[api.Listed], str | None]:
    """Read the Hub's list for a word, until `count` of the ids that it `keeps` are ones that count.

    Returns them, the most used first, and the reason if the list was cut short.
    """
    lists = map(api.list_mlx_models, hub_queries(word))
    kept: dict[str, api.Listed] = {}
    try:
        for listed in heapq.merge(*lists, key=lambda listed: -listed.downloads):
            if listed.id in kept or not keeps(listed.id):
                continue
            kept[listed.id] = listed
            count -= counts(listed.id)
            if not count:
                break
    except api.TooManyPagesError:
        return list(kept.values()), f"only the most used models with {word!r} were searched"
    except Exception as error:
        logging.getLogger(__name__).debug("the search failed", exc_info=True)
        if not kept:
            message = f"cannot search Hugging Face: {explain(error)}"
            raise ServeError(message, Fault.UNAVAILABLE) from error
        return list(kept.values()), f"the list is cut short: {explain(error)}"
    return list(kept.values()), None
