"""Ollama's routes that describe models.

Clients call them for every model, so none of them starts a worker.
"""

import asyncio
import hashlib
import json
import time

from starlette.responses import Response

from mlxserve.api.dialects.answer import Json
from mlxserve.api.dialects.models import ModelBody, context_length
from mlxserve.api.dialects.ollama.replies import timestamp
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.hub.checkpoint.templates import (
    can_chat,
    own_chat_template,
    read_chat_template,
    thinks,
)
from mlxserve.router.residency.status import Status
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings

# The release of Ollama whose API this is. Clients choose their features by it.
API_VERSION = "0.12.11"
_NEVER_SECONDS = 100 * 365 * 86400
# The setting for each of a Modelfile's parameters that a preset can have.
PARAMETERS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "seed": "seed",
    "repeat_last_n": "repeat_last_n",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "num_predict": "max_tokens",
    "stop": "stop",
}


class ShowBody(ModelBody, kw_only=True):
    """The body of /api/show and /api/delete."""

    # What older clients call the model.
    name: str | None = None


async def version(router: Router, call: HttpCall) -> Response:
    """Get the version of Ollama whose API this follows."""
    return json_response({"version": API_VERSION})


async def tags(router: Router, call: HttpCall) -> Response:
    """List the chat and embedding models."""
    usable = filter(_is_usable, (await router.registry.rescan()).entries)
    listed = [_model(entry) | {"modified_at": timestamp(entry.created)} for entry in usable]
    return json_response({"models": listed})


async def ps(router: Router, call: HttpCall) -> Response:
    """List the loaded models, and those of their adapters and presets that have been used."""
    loaded = []
    for resident in router.residency.loaded():
        # A preset comes from the catalog, since it may have been deleted.
        own = [] if resident.entry.preset else [resident.entry]
        used = resident.names_used - {entry.id for entry in own}
        loaded += own + [entry for entry in router.registry.catalog.entries if entry.id in used]
    statuses = [router.status.of(entry) for entry in loaded if _is_usable(entry)]
    listed = [_running(router, status) for status in statuses if status.loaded]
    return json_response({"models": listed})


async def show(router: Router, call: HttpCall, body: ShowBody) -> Response:
    """Describe a model and its capabilities."""
    entry = await router.registry.find(body.model or body.name)
    template_file = entry.settings(router.config).chat_template
    template, chats, hidden_size = await asyncio.to_thread(_read_details, entry, template_file)
    family = entry.checkpoint.family
    capabilities = {
        "completion": entry.task == "chat",
        # A template that knows no tools gets them described in its system prompt.
        "tools": entry.task == "chat" and chats,
        "vision": entry.task == "chat" and "image" not in entry.unsupported_inputs,
        "thinking": entry.task == "chat" and thinks(template),
        "embedding": entry.task == "embedding",
    }
    defaults = _defaults(entry.settings(router.config)) if entry.preset else {}
    return json_response(
        defaults
        | {
            "modified_at": timestamp(entry.created),
            "template": template,
            "details": _details(entry),
            "capabilities": [name for name, has in capabilities.items() if has],
            "model_info": {
                "general.architecture": family,
                "general.basename": entry.id,
                f"{family}.context_length": context_length(router, router.status.of(entry)),
                f"{family}.embedding_length": hidden_size,
            },
        }
    )


def _defaults(settings: Settings) -> Json:
    """A preset's `system` and `messages`, and its `parameters` with a line for each value."""
    lines = []
    for name, setting in PARAMETERS.items():
        value = getattr(settings, setting)
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                lines.append(f"{name:30} {json.dumps(item, ensure_ascii=False)}")
    return {
        "system": settings.system_prompt or "",
        "messages": settings.example_messages or [],
        "parameters": "\n".join(lines),
    }


def _is_usable(entry: Entry) -> bool:
    """Whether to list a model. Ollama's clients would offer speech and rerank models for chat."""
    return entry.task in ("chat", "embedding")


def _model(entry: Entry) -> Json:
    name = entry.id if ":" in entry.id else f"{entry.id}:latest"
    # Clients only tell models apart by it, and hashing the weights would take minutes.
    digest = hashlib.sha256(repr((entry.id, entry.created, entry.checkpoint.stored_bytes)).encode())
    return {
        "name": name,
        "model": name,
        "size": entry.checkpoint.stored_bytes,
        "digest": digest.hexdigest(),
        "details": _details(entry),
    }


def _details(entry: Entry) -> Json:
    return {
        "parent_model": next(iter(entry.base_names), ""),
        "format": "safetensors",
        "family": entry.checkpoint.family,
        "families": [entry.checkpoint.family],
        "parameter_size": "",
        "quantization_level": entry.checkpoint.precision or "",
    }


def _running(router: Router, status: Status) -> Json:
    size = status.opened.weight_bytes if status.opened else 0
    if status.stats:
        size += status.stats.sequence_bytes + status.stats.prefix_cache_bytes
        size += sum(status.stats.adapters.values())
    expires_in = _NEVER_SECONDS if status.expires_in is None else status.expires_in
    return _model(status.entry) | {
        "size": size,
        "size_vram": size if status.loaded and status.loaded.on_gpu else 0,
        "expires_at": timestamp(time.time() + expires_in),
        "context_length": context_length(router, status),
    }


def _read_details(entry: Entry, template_file: str | None) -> tuple[str, bool, int | None]:
    """A model's chat template, whether it takes chat messages, and its hidden size."""
    hidden_size = text_setting(entry.checkpoint.config, "hidden_size")
    if template_file:
        return read_chat_template(template_file), True, hidden_size
    return own_chat_template(entry.path), can_chat(entry.path), hidden_size
