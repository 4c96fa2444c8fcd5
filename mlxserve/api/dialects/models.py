"""Routes that list, load, unload and describe models, in llama-server's shapes."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve import __version__
from mlxserve.api.dialects.anthropic.models import ModelsQuery, is_anthropic, model_info, model_page
from mlxserve.api.dialects.options import ModelQuery
from mlxserve.api.manage.rights import require_unloader, unloads_models
from mlxserve.api.manage.settings import WRITABLE
from mlxserve.api.server import sse
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.published import is_published_drafter
from mlxserve.protocol import wire
from mlxserve.protocol.capabilities import modalities
from mlxserve.protocol.errors import ServeError
from mlxserve.router.residency.status import Status
from mlxserve.router.router import Router
from mlxserve.router.tasks.defaults import sampling_defaults
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import parse_value, setting_name

_KEEP_ALIVE_SECONDS = 15
_OUTPUTS = {
    "embedding": "embedding",
    "rerank": "score",
    "tts": "audio",
    "diarization": "speakers",
    "turn": "score",
}
_STATS = (
    "running",
    "waiting",
    "sequence_bytes",
    "prefix_cache_bytes",
    "peak_memory_bytes",
    "generated_tokens",
    "preemptions",
    "drafted_tokens",
    "accepted_tokens",
)


class ModelBody(msgspec.Struct, kw_only=True):
    """A body that may name a model."""

    model: str | None = None


async def list_models(router: Router, call: HttpCall) -> Response:
    """List the models.

    /v1/models leaves out published drafters, since many clients take the first model, or offer
    them all for chat. With an `anthropic-version` header, it has Anthropic's fields and paging.
    """
    catalog = await router.registry.rescan()
    entries = [entry for entry in catalog.entries if not is_published_drafter(entry.id)]
    if not call.url.path.endswith("/v1/models"):
        entries += [entry for entry in catalog.entries if is_published_drafter(entry.id)]
    data = [_model(router, router.status.of(entry)) for entry in entries]
    page = model_page(data, call.query(ModelsQuery)) if is_anthropic(call) else {"data": data}
    return json_response({"object": "list"} | page | {"warnings": catalog.warnings})


async def get_model(router: Router, call: HttpCall) -> Response:
    """Describe one model."""
    entry = await router.registry.find(call.path_params["name"])
    model = _model(router, router.status.of(entry))
    return json_response(model_info(model) if is_anthropic(call) else model)


async def load(router: Router, call: HttpCall, body: ModelBody) -> Response:
    """Load a model.

    The body may also set `idle_timeout`. Any other field that is not in force is listed in the
    reply as `ignored`.
    """
    entry = await router.registry.find(body.model)
    fields = await call.decoded(dict[str, Any])
    await router.workers.load(entry)
    ignored = [
        key
        for key, value in fields.items()
        if key != "model" and value is not None and not _honour(router, call, entry, key, value)
    ]
    if not ignored:
        return json_response({"success": True})
    warning = (
        f"ignored {', '.join(ignored)}: a model's settings come from its section of the settings "
        "file, which the owner can change with POST /models/settings"
    )
    return json_response({"success": True, "ignored": ignored, "warning": warning})


def _honour(router: Router, call: HttpCall, entry: Entry, key: str, value: Any) -> bool:
    """Apply a field of /models/load if that changes no setting. Return whether it is in force."""
    # LM Studio calls the idle timeout `ttl`.
    name = "idle_timeout" if key == "ttl" else setting_name(key)
    if name not in WRITABLE:
        return False
    try:
        parsed = parse_value(name, value, key)
    except ServeError:
        return False
    if name == "idle_timeout" and unloads_models(call):
        router.residency.set_idle_timeout(entry, parsed or None)
        return True
    return bool(parsed == getattr(entry.settings(router.config), name))


@guarded_by(require_unloader)
async def unload(router: Router, call: HttpCall, body: ModelBody) -> Response:
    """Unload a model, once its requests have ended."""
    await router.residency.unload(await router.registry.find(body.model))
    return json_response({"success": True})


async def watch(router: Router, call: HttpCall) -> sse.EventStream:
    """Stream each change of a model's state."""

    async def frames() -> AsyncGenerator[bytes, None]:
        with router.status.watch() as changes:
            yield b": watching\n\n"
            while True:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                        status = await changes.get()
                except TimeoutError:
                    yield b": watching\n\n"
                    continue
                if status is None:
                    return
                data = {"status": status.state} | _failure(status)
                yield sse.data({"model": status.entry.id, "event": "model_status", "data": data})

    return sse.EventStream(frames())


async def props(router: Router, call: HttpCall, query: ModelQuery) -> Response:
    """Get the server's properties, and those of the model that is named or is the only one."""
    budget = router.media.budget
    content: dict[str, Any] = {
        "role": "server" if router.only else "router",
        "build_info": f"mlxserve {__version__}",
        "models_autoload": True,
        "max_instances": router.settings.models_max or 0,
        "media": {
            "limit_bytes": budget.limit,
            "reserved_bytes": budget.reserved,
            "waiting": budget.waiting,
        },
    }
    if query.model or router.only:
        entry = await router.registry.find(query.model)
        opened = await router.workers.describe(entry)
        inputs, settings = _inputs(entry, opened), entry.settings(router.config)
        content |= {
            "model_alias": entry.id,
            "model_path": str(entry.path),
            "total_slots": settings.max_batch,
            "modalities": {
                "vision": "image" in inputs,
                "video": "video" in inputs,
                "audio": "audio" in inputs,
            },
            "input_modalities": inputs,
            "takes_token_ids": opened.takes_token_ids,
            "chat_template": opened.chat_template,
            "default_generation_settings": {
                "n_ctx": opened.context_length,
                "params": _sampling(opened, settings),
            },
        }
    return json_response(content)


def _model(router: Router, status: Status) -> dict[str, Any]:
    """Describe one model for the list."""
    entry = status.entry
    settings = entry.settings(router.config)
    inputs = _inputs(entry, status.opened)
    content: dict[str, Any] = entry.facts(settings, router.residency.memory_limit) | {
        "object": "model",
        "owned_by": "mlxserve",
        "context_length": context_length(router, status),
        "input_modalities": inputs,
        "architecture": {
            "input_modalities": inputs,
            "output_modalities": [_OUTPUTS.get(entry.task, "text")],
        },
        "status": {"value": status.state} | _failure(status),
    }
    if status.opened:
        content["worker"] = {
            "pid": status.pid,
            "weight_bytes": status.opened.weight_bytes,
            "sampling": _sampling(status.opened, settings),
        }
    if status.loaded and status.stats:
        content["drafter"] = _drafter_in_use(status.loaded.drafter, status.stats)
        content["worker"] |= {name: getattr(status.stats, name) for name in _STATS} | {
            "adapters": [Path(folder).name for folder in status.stats.adapters],
            "adapter_bytes": sum(status.stats.adapters.values()),
            "expires_in": status.expires_in,
            "device": status.loaded.device,
            "dtype": status.loaded.dtype,
            "batching": status.loaded.unbatched_because is None,
            "unbatched_because": status.loaded.unbatched_because,
            "fast_paths": {
                name: {"in_use": reason is None, "reason": reason}
                for name, reason in status.loaded.fast_paths.items()
            },
            "optimizations": status.loaded.optimizations,
            "sharding": status.loaded.sharding,
            "ranks": status.loaded.ranks,
        }
    return content


def _sampling(opened: wire.Opened, settings: Settings) -> dict[str, Any]:
    """The sampling parameters of a request that gives none."""
    checkpoint: dict[str, Any] = msgspec.to_builtins(opened.sampling)
    return checkpoint | sampling_defaults(settings)


def _drafter_in_use(name: str | None, stats: wire.Stats) -> dict[str, Any] | None:
    """A loaded model's drafter, and its acceptance rate."""
    if name is None:
        return None
    acceptance = stats.accepted_tokens / stats.drafted_tokens if stats.drafted_tokens else None
    return {"name": name, "acceptance": acceptance, "looks_broken": stats.drafter_looks_broken}


def context_length(router: Router, status: Status) -> int | None:
    """Return the worker's context length, or an estimate if the model is not in memory."""
    if status.opened:
        return status.opened.context_length
    return status.entry.usable_context(
        status.entry.settings(router.config), router.residency.memory_limit
    )


def _inputs(entry: Entry, opened: wire.Opened | None) -> list[str]:
    """Return the input modalities. A worker knows better, since it may find a processor broken."""
    return modalities(entry.task, opened.unsupported_inputs if opened else entry.unsupported_inputs)


def _failure(status: Status) -> dict[str, Any]:
    return {"failed": True, "error": status.failure} if status.failure else {}
