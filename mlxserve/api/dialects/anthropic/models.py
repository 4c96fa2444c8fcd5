"""/v1/models for Anthropic's clients, which get their own fields beside OpenAI's."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct

from mlxserve.api.dialects.answer import Json, page_ends
from mlxserve.api.server.http import HttpCall
from mlxserve.protocol.errors import Fault, field_error


class ModelsQuery(Struct):
    """The query of GET /v1/models. Without `limit`, the page has every model."""

    after_id: str | None = None
    before_id: str | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None


def is_anthropic(call: HttpCall) -> bool:
    return "anthropic-version" in call.headers


def model_info(model: Json) -> Json:
    """Add Anthropic's fields to a model's description."""
    return model | {
        "type": "model",
        "display_name": model["id"],
        "created_at": datetime.fromtimestamp(model["created"], UTC),
        "lifecycle": "active",
        "max_input_tokens": model["context_length"],
        "max_tokens": model["context_length"],
    }


def model_page(models: list[Json], query: ModelsQuery) -> Json:
    """Return the page of the list that the query asks for."""
    ids = [model["id"] for model in models]
    for name, cursor in ("after_id", query.after_id), ("before_id", query.before_id):
        if cursor and cursor not in ids:
            raise field_error(name, f": no model is {cursor[:200]!r}", Fault.MODEL_NOT_FOUND)
    start, end = 0, len(models)
    if query.after_id:
        start = ids.index(query.after_id) + 1
    if query.before_id:
        end = ids.index(query.before_id)
    rest = models[start:end]
    limit = query.limit or len(rest)
    page = rest[-limit:] if query.before_id else rest[:limit]
    return {"data": list(map(model_info, page))} | page_ends(page, len(rest) > len(page))
