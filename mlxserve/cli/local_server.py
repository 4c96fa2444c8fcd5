"""Starts a server in a command's own process, for as long as the command needs it."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
from collections.abc import AsyncIterator

from mlxserve.api.server.ports import listen, url
from mlxserve.cli.resolve import (
    model_name,
    pull_model,
    resolve_served,
    resolve_transcriber,
    with_model,
)
from mlxserve.cli.running_server import ServedModel, find_served
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.resolve import with_draft_folders
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol.capabilities import TaskName
from mlxserve.router.router import Router
from mlxserve.settings.sources import Config

_NO_TIMEOUT_SECONDS = 10**9


def own_router(config: Config, task: TaskName) -> tuple[Router, Entry]:
    """Choose a command's model, and make a router that only this command will use.

    It may read any file or URL, since they come from the user's own command line.
    """
    config = with_model(config, model_name(config, task))
    settings = dataclasses.replace(config.settings(), allow_private_urls=True)
    entry = resolve_served(config)
    loader = MediaLoader(settings, allowlist=None)
    router = Router(
        with_draft_folders(config, pull_model), loader, entry, resolve_transcriber(settings)
    )
    assert router.only
    router.only.require_runnable()
    return router, router.only


@contextlib.asynccontextmanager
async def local_server(router: Router) -> AsyncIterator[ServedModel]:
    """Serve the router's one model on a free loopback port. The router is closed at the end."""
    # Imported late, since a command that finds a running server needs none of it.
    from mlxserve.api.server.server import BackgroundServer

    entry = router.only
    assert entry
    # People's keys are for the server that they were given for. This one stays locked without them.
    if router.config.named_keys() is not None:
        api_key = router.settings.api_key or secrets.token_urlsafe()
        router.config.override(named_keys=False, api_key=api_key)
    # The terminal shows the command's own output, and no access log.
    if router.settings.log_level != "debug":
        logging.getLogger("mlxserve.api.server.traffic").setLevel(logging.ERROR)
    with listen("127.0.0.1", 0) as listener:
        server = BackgroundServer(router)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            settings = entry.settings(router.config)
            address = url(*listener.getsockname())
            yield ServedModel(address, settings.api_key, entry.id, settings.max_batch)
        finally:
            server.stop()
            await serving
            await router.close()


def private_server(router: Router) -> contextlib.AbstractAsyncContextManager[ServedModel]:
    """A `local_server` that only this command can use, since nobody else knows its key."""
    # A command stops reading for as long as its own reader does, such as `less`.
    router.config.override(api_key=secrets.token_urlsafe(), client_timeout=_NO_TIMEOUT_SECONDS)
    return local_server(router)


@contextlib.asynccontextmanager
async def model_server(
    router: Router, entry: Entry, use_running: bool
) -> AsyncIterator[ServedModel]:
    """The model on a running server, if one can stand in, or else on a `private_server`."""
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)
        served = await find_served(router.config, entry) if use_running else None
        if served is None:
            served = await stack.enter_async_context(private_server(router))
        yield served
