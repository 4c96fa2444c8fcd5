"""A server's background work: preloading, restarting pinned models, and expiring the disk cache."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.background import surviving
from mlxserve.router.residency.resident import State
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.system.fault_log import reported

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 3600


async def prune_disk_cache(settings: Settings) -> None:
    """Prune the disk cache and wait an hour. So entries expire even if no model writes any."""
    with surviving("pruning the disk cache"), contextlib.suppress(OSError):
        await asyncio.to_thread(DiskCacheFolder(settings).prune)
    await asyncio.sleep(_PRUNE_SECONDS)


async def supervise(router: Router, on_ready: Callable[[list[Entry]], None]) -> None:
    """Load the first models, then log state changes and reload pinned models that crash.

    `on_ready` gets the catalog's entries before anything loads. A reload cannot wait for a request:
    with -m, /health fails until the model is back, so a load balancer would send none.
    """
    reloads: dict[str, asyncio.Task[None]] = {}
    loaded: set[str] = set()
    router.follow_files()
    with router.status.watch() as changes:
        await _start(router, on_ready)
        preloading = asyncio.create_task(_preload(router))
        try:
            while status := await changes.get():
                with surviving("supervising the models"):
                    entry = status.entry
                    if status.state is State.UNLOADED and status.failure:
                        log.warning("%s", status.failure)
                        is_pinned = router.is_only(entry) or entry.settings(router.config).pin
                        if is_pinned and entry.id in loaded:
                            reloads[entry.id] = asyncio.create_task(_reload(router, entry))
                    else:
                        log.info("%s: %s", entry.id, status.state)
                    if status.state is State.LOADED:
                        loaded.add(entry.id)
                    else:
                        loaded.discard(entry.id)
        finally:
            for task in (preloading, *reloads.values()):
                task.cancel()


async def _reload(router: Router, entry: Entry) -> None:
    """Load a model again, retrying for as long as the failure may be temporary."""
    while router.status.of(entry).failure:
        try:
            await router.workers.load(entry)
        except Exception as error:
            failure = reported(error, f"reloading {entry.id}")
            if failure.fault not in (Fault.UNAVAILABLE, Fault.INTERNAL):
                return
            await asyncio.sleep(failure.retry_seconds)


async def _preload(router: Router) -> None:
    """Load the models whose settings have `preload`, one at a time."""
    with surviving("preloading"):
        for entry in (await router.registry.rescan()).entries:
            try:
                if entry.settings(router.config).preload:
                    await router.workers.load(entry)
            except Exception as error:
                log.warning("%s was not preloaded: %s", entry.id, reported(error, "preloading"))


async def _start(router: Router, on_ready: Callable[[list[Entry]], None]) -> None:
    """Scan the catalog, and load the one model or else start a spare worker."""
    if router.settings.disk_cache_size != 0:
        where = DiskCacheFolder(router.settings).path
        log.info("Prompts are cached in %s for a week; `mlxserve cache clear` empties it", where)
    catalog = await router.registry.rescan()
    for warning in catalog.warnings:
        log.warning("%s", warning)
    on_ready(catalog.entries)
    if router.only:
        try:
            await router.workers.load(router.only)
        except ServeError as error:
            # A broken model ends the server, but a load that was only interrupted does not.
            if error.fault is not Fault.UNAVAILABLE:
                raise
        return
    for pattern, model in router.settings.alias:
        if catalog.find(model) is None:
            log.warning("--alias %s: %s", pattern, catalog.not_found(model).message)
    router.residency.keep_spare()
