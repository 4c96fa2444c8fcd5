"""Applies edits of the settings file to a running server."""

import asyncio
import contextlib
import logging
import stat
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from mlxserve.hub.catalog.entry import Entry, stated_task
from mlxserve.hub.catalog.resolve import with_draft_folders
from mlxserve.hub.checkpoint.templates import read_chat_template
from mlxserve.hub.names import command
from mlxserve.media.allowlist import Allowlist
from mlxserve.protocol.errors import ServeError
from mlxserve.router.residency.resident import Resident
from mlxserve.router.router import Router
from mlxserve.settings.changes import changed, is_fixed_at_start, without_loosening
from mlxserve.settings.declared import OPTIONS, Settings
from mlxserve.settings.keys import Key, valid_keys
from mlxserve.settings.sources import (
    BYTE_ORDER_MARK,
    Config,
    check_api_key,
    check_one_model_settings,
    parse_file,
    read_file,
)
from mlxserve.settings.types import FILE

log = logging.getLogger(__name__)

# An edit is read once two polls agree, since an editor may empty a file before it writes it.
_POLL_SECONDS = 0.3

_Stamp = tuple[int, int, int] | None


class LiveSettings:
    """Watches the settings file. An edit is applied whole or, if it is broken, not at all."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._config = router.config
        # Why the file as it stands was not applied.
        self.error: str | None = None
        # The settings whose value in the file waits for a restart.
        self.needs_restart: list[str] = []
        # The settings that keep their old value, because the file would loosen them.
        self._held: list[str] = []
        self._logged_warnings: set[str] = set()
        # None at first, so that an edit made while the server was starting is seen.
        self._polled: _Stamp = None
        self._read: _Stamp = None
        self._lock = asyncio.Lock()

    @property
    def warnings(self) -> list[str]:
        """What in the file has no effect, although the file was applied."""
        held = [
            f"The edit would loosen `{name}`, so that stays as it was. If you meant it, restart "
            "the server. If not, put it back in the settings file before the next start"
            for name in self._held
            if name != "keys"
        ]
        if "keys" in self._held:
            held.append(
                "The file has lost [keys]. Its keys are revoked, and requests still need a key. If "
                "you meant to do without, restart the server. If not, put it back before then"
            )
        return held + self._config.section_warnings() + self._config.key_warnings()

    async def poll(self) -> None:
        """Wait a moment, and apply the file if it has changed. This is one round of a loop."""
        await asyncio.sleep(_POLL_SECONDS)
        path = self._config.path
        if path:
            stamp = _stamp(path)
            is_settled = stamp == self._polled
            self._polled = stamp
            if is_settled and stamp != self._read:
                async with self._lock:
                    await self._apply_file(path)
        # Not only after an edit: a section loses its meaning when its model is deleted.
        self._log_warnings()

    async def apply_now(self) -> None:
        """Apply the file if it has changed, for a caller who knows that it is whole."""
        path = self._config.path
        async with self._lock:
            if path and _stamp(path) != self._read:
                await self._apply_file(path)

    async def write(self, entry: Entry, changes: Mapping[str, Any]) -> None:
        """Write a model's settings to the file, and apply it. None removes a setting."""
        from mlxserve.settings.writer import write_model_settings

        names = self._config.section_names(entry.names)
        await self.edit(lambda path: write_model_settings(path, names, changes))

    async def edit(self, write: Callable[[Path], None]) -> None:
        """Change the file with a function of the settings writer, and apply it."""
        path = self._config.path
        if path is None:
            raise ServeError("this server has no settings file")
        async with self._lock:
            await asyncio.to_thread(write, path)
            await self._apply_file(path)
        if self.error:
            raise ServeError(f"the settings were saved, but not applied: {self.error}")

    async def _apply_file(self, path: Path) -> None:
        self._read = _stamp(path)
        try:
            edited, needs_restart, held = await asyncio.to_thread(self._parse, path)
        except ServeError as error:
            self.error = error.message
            log.warning(
                "The edit of the settings was not applied, and the old ones stand: %s", error
            )
            await self._revoke_removed_keys(path)
            return
        if _stamp(path) != self._read:
            # It is being written again, and may have been read halfway.
            return
        if self.error:
            log.info("The settings file is mended")
        if needs_restart and needs_restart != self.needs_restart:
            log.warning("Restart the server to apply %s", ", ".join(needs_restart))
        self.error = None
        self.needs_restart = needs_restart
        self._held = held
        self._set_keys(edited.keys)
        edits = list(_edits(self._config, edited))
        presets = _edited_presets(self._config, edited)
        if presets:
            log.info("Applied the edit of the presets %s", ", ".join(presets))
        if edits or presets:
            _log_edits(edits, edited)
            await self._apply(edited)
        self._config.missing_drafters = edited.missing_drafters

    async def _revoke_removed_keys(self, path: Path) -> None:
        """Revoke the keys that a refused edit removes, as long as the file is still TOML."""
        with contextlib.suppress(ServeError, tomllib.TOMLDecodeError):
            text = await asyncio.to_thread(read_file, path)
            document = tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
            # A file with nothing in it is a save that failed.
            if self._config.keys and document:
                table = document.get("keys")
                kept = valid_keys(table) if isinstance(table, dict) else set()
                self._set_keys(tuple(key for key in self._config.keys if key in kept))

    def _set_keys(self, keys: tuple[Key, ...] | None) -> None:
        differing = set(self._config.keys or ()) ^ set(keys or ())
        if differing:
            names = sorted({key.name for key in differing})
            log.info("Applied the edit of the keys of %s", ", ".join(names))
        self._config.set_keys(keys)

    def _log_warnings(self) -> None:
        warnings = self.warnings + self._router.registry.catalog.preset_warnings()
        for warning in warnings:
            if warning not in self._logged_warnings:
                log.warning("%s", warning)
        self._logged_warnings = set(warnings)

    def _parse(self, path: Path) -> tuple[Config, list[str], list[str]]:
        """Validate the file, and return what can apply now.

        Also returns the settings that need a restart, and those that the edit would loosen.
        """
        old, text = self._config, read_file(path)
        had_settings = old.file or old.sections or old.presets
        if had_settings and not text.removeprefix(BYTE_ORDER_MARK).strip():
            raise ServeError(
                f"{path} is empty, as after a save that failed. To remove every setting, leave a "
                "comment in it"
            )
        new, held = without_loosening(old, parse_file(text, path, old.given), self._held)
        needs_restart = [
            name for name in changed(old.settings(), new.settings()) if is_fixed_at_start(name)
        ]
        kept = {name: getattr(old.settings(), name) for name in needs_restart}
        new = replace(new, file=new.file | kept)
        new = with_draft_folders(new, _refuse_download, may_lack=_lost_drafters(old))
        check_one_model_settings(new.settings())
        check_api_key(new)
        if old.resolved.find:
            new.resolve_sections(old.resolved.find)
        for section, name in _edits(old, new):
            table = new.sections.get(section, {}) if section else new.file
            _check_file(name, table.get(name))
        # The task of the model of -m was fixed at the start.
        only = self._router.only
        if only and stated_task(only.settings(new)) not in (None, only.task):
            needs_restart.append("task")
        return new, needs_restart, held

    async def _apply(self, edited: Config) -> None:
        router, old = self._router, replace(self._config)
        self._config.update(edited)
        settings = router.settings
        logging.getLogger("mlxserve").setLevel(settings.log_level.upper())
        allowlist = Allowlist(settings.video_dir_allowlist)
        if settings.video_dir_allowlist != old.settings().video_dir_allowlist:
            for warning in allowlist.warnings:
                log.warning("%s", warning)
        router.media.reconfigure(settings, allowlist)
        if settings.models_max != old.settings().models_max:
            _drain_surplus(router.residency.with_weights(), settings.models_max)
        for resident in router.residency.residents:
            if resident.reconfigure(resident.entry.settings(self._config)):
                router.reloader.reload(resident, "its settings have changed")
        entries = (await router.registry.rescan()).entries
        keys = {entry.key for entry in entries}
        for resident in router.residency.residents:
            # A preset has a worker of its own for a full fine-tune, which no name may lead to now.
            if resident.entry.preset and resident.entry.key not in keys:
                resident.outdated = False
                resident.draining.set()
        for entry in entries:
            preloads = _preloads(entry, self._config) and not _preloads(entry, old)
            # The model of -m is without a worker only if earlier settings would not load.
            if (preloads or router.is_only(entry)) and not router.residency.holder_of(entry):
                router.reloader.load(entry.id)


def _preloads(entry: Entry, config: Config) -> bool:
    # A preset never does, and merging the settings of hundreds would hold up the event loop.
    return not entry.preset and entry.settings(config).preload


def _stamp(path: Path) -> _Stamp:
    """What changes when a file is saved. None for no file, or a pipe that cannot be read twice."""
    try:
        status = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _edits(old: Config, new: Config) -> Iterator[tuple[str, str]]:
    """The section and the name of each setting that changed. The top level's section is empty."""
    tables = [("", old.file, new.file)]
    for section in old.sections | new.sections:
        tables.append((section, old.sections.get(section, {}), new.sections.get(section, {})))
    for section, before, after in tables:
        for name in before | after:
            if not is_fixed_at_start(name) and before.get(name) != after.get(name):
                yield section, name


def _edited_presets(old: Config, new: Config) -> list[str]:
    """The names of the presets that were added, changed or removed."""
    presets = (old.presets | new.presets).items()
    return [preset.name for key, preset in presets if old.presets.get(key) != new.presets.get(key)]


def _log_edits(edits: list[tuple[str, str]], config: Config) -> None:
    """Log the names of the settings that changed. Values stay out, as one may be the key."""
    applied, overridden = [], set()
    for section, name in edits:
        if section in config.resolved.failures:
            continue
        if name in config.given:
            overridden.add(name)
        else:
            applied.append(f"{name} of {section}" if section else name)
    if applied:
        log.info("Applied the edit of %s", ", ".join(applied))
    if overridden:
        log.warning("A flag or a variable overrides the edit of %s", ", ".join(sorted(overridden)))


def _check_file(name: str, value: str | None) -> None:
    """Refuse a new file that would fail its model, before a working one is stopped for it."""
    if value and name == "chat_template":
        read_chat_template(value)
    elif value and OPTIONS[name].type is FILE and not Path(value).is_file():
        raise ServeError(f"`{name}`: there is no file {value}")


def _lost_drafters(config: Config) -> set[str]:
    """The sections whose drafter is not on disk. They must not make the next edit fail."""
    folders = {section: values.get("draft_model") for section, values in config.sections.items()}
    deleted = {name for name, folder in folders.items() if folder and not Path(folder).exists()}
    return deleted | set(config.missing_drafters)


def _refuse_download(name: str, settings: Settings) -> NoReturn:
    raise ServeError(f"{name} is not on disk: run {command('pull', name)}, and save the file again")


def _drain_surplus(holders: list[Resident], models_max: int | None) -> None:
    """Drain the least recently used chat models that a lower --models-max has no slot for."""
    if not models_max:
        return
    chats = [holder for holder in holders if holder.takes_slot and not holder.draining.is_set()]
    chats.sort(key=lambda holder: (holder.pinned, holder.leases > 0, holder.last_used))
    for holder in chats[:-models_max]:
        if not holder.pinned:
            holder.draining.set()
