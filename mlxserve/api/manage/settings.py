"""The owner's routes for the settings file: its state, and each model's section."""

from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.dialects.options import ModelQuery
from mlxserve.api.manage.rights import require_owner
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.router.live_settings import LiveSettings
from mlxserve.router.router import Router
from mlxserve.settings.declared import OPTIONS, Settings, flag_name
from mlxserve.settings.options import Edit
from mlxserve.settings.sources import Config, parse_value, setting_name
from mlxserve.settings.types import MODEL

# What a route may write. The rest could run code, reach a file or open the server to others, so
# a stolen token must not be enough. A MODEL may be a path.
WRITABLE = [
    name
    for name, option in OPTIONS.items()
    if option.per_model
    and not option.type.is_path
    and option.type is not MODEL
    and name != "trust_remote_code"
]


class SettingsBody(msgspec.Struct, forbid_unknown_fields=True):
    """The body of POST /models/settings. A value of null removes its setting."""

    settings: dict[str, Any]
    model: str | None = None


@guarded_by(require_owner)
async def file_state(router: Router, call: HttpCall) -> Response:
    """Say why the settings file was not applied, and what in it waits or has no effect."""
    live: LiveSettings = call.app.state.live_settings
    return json_response(
        {
            "file": str(router.config.path),
            "error": live.error,
            "needs_restart": live.needs_restart,
            "warnings": live.warnings,
            "unserved_presets": [
                {"name": preset.name, "cause": preset.cause}
                for preset in router.registry.catalog.unserved_presets.values()
            ],
        }
    )


@guarded_by(require_owner)
async def apply(router: Router, call: HttpCall) -> Response:
    """Apply the settings file now, and answer as GET /settings does."""
    live: LiveSettings = call.app.state.live_settings
    await live.apply_now()
    return await file_state(router, call)


@guarded_by(require_owner)
async def read(router: Router, call: HttpCall, query: ModelQuery) -> Response:
    """List the settings of a model that a route can change."""
    return _describe(router, await _find(router, query.model))


@guarded_by(require_owner)
async def write(router: Router, call: HttpCall, body: SettingsBody) -> Response:
    """Write to a model's section of the settings file, and apply it."""
    changes = {writable_name(router, key): value for key, value in body.settings.items()}
    entry = await _find(router, body.model)
    _check_context_length(entry, changes.get("context_length"))
    live: LiveSettings = call.app.state.live_settings
    await live.write(entry, changes)
    return _describe(router, entry)


async def _find(router: Router, name: str | None) -> Entry:
    entry = await router.registry.find(name, exact=True)
    if entry.preset:
        raise field_error("model", f": {entry.id} is a preset, so use /models/presets")
    return entry


def writable_name(router: Router, key: str) -> str:
    """The name of the setting that a body's key means, if a route may write it."""
    name = setting_name(key)
    if name not in OPTIONS:
        raise ServeError(f"unknown setting {key[:200]!r}", field="settings")
    if name not in WRITABLE:
        raise ServeError(f"no route can set `{name}`: edit the file", Fault.FORBIDDEN, name)
    if name in router.config.given:
        message = f"{flag_name(name)} or its variable was given, which overrides the file"
        raise ServeError(message, field=name)
    return name


def _check_context_length(entry: Entry, value: Any) -> None:
    """Refuse a context length over the model's own, which would be saved and have no effect."""
    if value is None or entry.checkpoint.context_length is None:
        return
    wanted = parse_value("context_length", value, "`context_length`")
    if wanted > entry.checkpoint.context_length:
        cause = f"{entry.id} takes at most {entry.checkpoint.context_length} tokens, not {wanted}"
        raise field_error("context_length", f": {cause}")


def _describe(router: Router, entry: Entry) -> Response:
    config = router.config
    section: dict[str, Any] = {}
    for name in config.section_names(entry.names):
        section |= config.sections.get(name.casefold(), {})
    inherited = config.settings(base_names=entry.base_names)
    fields = form_fields(WRITABLE, entry.task, section, inherited, config)
    return json_response({"model": entry.id, "file": str(config.path), "settings": fields})


def form_fields(
    names: list[str], task: TaskName, section: dict[str, Any], inherited: Settings, config: Config
) -> list[dict[str, Any]]:
    """Describe a section's settings for a form: those that suit the task, or that it has."""
    fields = []
    for name in names:
        option = OPTIONS[name]
        if task in option.tasks or name in section:
            value = _typed(name, section.get(name))
            # In a section, None is what `kv_bits = 0` is parsed as.
            if name in section and value is None:
                value = "0"
            fields.append(
                {
                    "name": name,
                    "help": option.help,
                    "kind": option.type.placeholder,
                    "choices": option.type.choices,
                    "value": value,
                    "inherited": _typed(name, getattr(inherited, name)),
                    "fixed": name in config.given,
                    "reloads": option.edit is Edit.RELOAD,
                }
            )
    return fields


def _typed(name: str, value: Any) -> str | None:
    """A setting's value as one would type it."""
    if value is None:
        return None
    value_type = OPTIONS[name].type
    if value_type.has_unit and value == 0:
        return "0"
    return value_type.format(value)
