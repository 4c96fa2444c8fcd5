"""The owner's routes that describe, write and delete presets, as the page uses them."""

from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.dialects.options import ModelQuery
from mlxserve.api.manage.rights import require_owner
from mlxserve.api.manage.settings import WRITABLE, form_fields, writable_name
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.errors import field_error
from mlxserve.router.presets import PresetEditor
from mlxserve.router.router import Router
from mlxserve.settings.presets import PRESET_SETTINGS, preset_name

_FIELDS = [name for name in PRESET_SETTINGS if name in WRITABLE]


class PresetNameBody(msgspec.Struct, forbid_unknown_fields=True):
    """A body that names a preset."""

    name: str


class PresetBody(PresetNameBody):
    """The body of POST /models/presets. A value of null removes its setting."""

    # Required for a new one, which is a copy if this names a preset.
    model: str | None = None
    settings: dict[str, Any] = {}
    # Whether to edit a preset that exists. Otherwise its name must be free.
    edit: bool = False
    # With `edit`, renames it.
    new_name: str | None = None


def editor_for(router: Router, call: HttpCall) -> PresetEditor:
    return PresetEditor(router, call.app.state.live_settings)


@guarded_by(require_owner)
async def read(router: Router, call: HttpCall, query: ModelQuery) -> Response:
    """List the settings of a preset, or those that a new preset of a model can have."""
    entry = await router.registry.find(query.model, exact=True)
    model, values = entry, {}
    if entry.preset and entry.parent:
        model, values = entry.parent, entry.preset.values
    fields = form_fields(_FIELDS, entry.task, values, model.settings(router.config), router.config)
    return json_response({"model": model.id, "file": str(router.config.path), "settings": fields})


@guarded_by(require_owner)
async def write(router: Router, call: HttpCall, body: PresetBody) -> Response:
    """Make, edit or rename a preset in the settings file, and apply it."""
    name = preset_name(body.name)
    changes = {writable_name(router, key): value for key, value in body.settings.items()}
    if not body.model and not body.edit:
        raise field_error("model", "is required for a new preset")
    new_name = None
    if body.new_name is not None:
        if not body.edit:
            raise field_error("new_name", "needs `edit`")
        new_name = preset_name(body.new_name, "new_name")
    source = await router.registry.find(body.model, exact=True) if body.model else None
    if body.edit and source and source.preset:
        raise field_error("model", "is a preset: name a model")
    editor = editor_for(router, call)
    await editor.write(name, source, changes, "edit" if body.edit else "create", new_name)
    return json_response({"name": new_name or name})


@guarded_by(require_owner)
async def delete(router: Router, call: HttpCall, body: PresetNameBody) -> Response:
    """Delete a preset from the settings file. Its model stays."""
    editor = editor_for(router, call)
    await editor.delete(editor.require(body.name))
    return json_response({"success": True})
