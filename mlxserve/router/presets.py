"""Makes, edits and deletes the presets of a running server, by writing its settings file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.variants import name_collision
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.live_settings import LiveSettings
from mlxserve.router.router import Router
from mlxserve.settings.presets import Preset, preset_key

if TYPE_CHECKING:
    from mlxserve.settings.writer import PresetWrite

# The whole file is parsed at each edit. This is a system prompt of about 60,000 tokens.
_MAX_BYTES = 256 * 2**10


class PresetEditor:
    """Checks a preset against the catalog before it is written, so that it is served at once."""

    def __init__(self, router: Router, live: LiveSettings) -> None:
        self._router = router
        self._live = live

    def find(self, name: str) -> Preset | None:
        """The preset with this name, whether or not it is served."""
        return self._router.config.presets.get(preset_key(name))

    def require(self, name: str) -> Preset:
        preset = self.find(name)
        if preset is None:
            raise ServeError(f"there is no preset {name[:200]!r}", Fault.MODEL_NOT_FOUND, "name")
        return preset

    async def write(
        self,
        name: str,
        source: Entry | None,
        changes: Mapping[str, Any],
        mode: "PresetWrite",
        new_name: str | None = None,
    ) -> None:
        """Write a preset of `source`, or with None keep its model. A value of None is removed.

        If `source` is a preset, the new one starts as a copy of it, and does not follow it.
        """
        from mlxserve.settings.writer import write_preset

        if len(msgspec.json.encode(changes)) > _MAX_BYTES:
            message = f"a request can give a preset at most {_MAX_BYTES} bytes of settings"
            raise ServeError(message, Fault.TOO_LARGE)
        catalog = await self._router.registry.rescan()
        collision = name_collision(new_name or name, catalog, self._router.config)
        if collision:
            raise ServeError(f"{new_name or name} cannot be a preset: {collision}", field="name")
        values = dict(changes)
        if source and source.preset:
            values = source.preset.typed | values
        elif source:
            values = {"model": source.id} | values
        await self._live.edit(lambda path: write_preset(path, name, values, mode, new_name))

    async def delete(self, preset: Preset) -> None:
        """Take a preset out of the settings file. No other file is touched."""
        from mlxserve.settings.writer import delete_preset

        await self._live.edit(lambda path: delete_preset(path, preset.name))
