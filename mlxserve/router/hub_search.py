"""Searches the Hub for a running server, on threads, and against that server's memory limit."""

from mlxserve.hub.catalog.catalog import specific_aliases
from mlxserve.hub.names import ForeignNameError, aliased, require_hub_id
from mlxserve.hub.search.found import Results, offers_error
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router


async def search_hub(router: Router, query: str, limit: int) -> Results:
    settings, memory_limit = router.settings, router.residency.memory_limit

    def work() -> Results:
        # Imported on the thread, since huggingface_hub is slow to import.
        from mlxserve.hub.search.search import search

        return search(query, limit, settings, memory_limit)

    return await router.search_threads.run(work)


async def with_offers(router: Router, refusal: ForeignNameError) -> ServeError:
    """The error for an Ollama or GGUF name, with its MLX conversions or why there are none."""
    settings, memory_limit = router.settings, router.residency.memory_limit

    def work() -> ServeError:
        from mlxserve.hub.search.search import offers

        try:
            return offers_error(refusal, offers(refusal, settings, memory_limit))
        except ServeError as error:
            return error

    return await router.search_threads.run(work)


async def id_to_pull(router: Router, name: str) -> str:
    """The Hub id in a name. For any other name, the error says what to pull instead."""
    try:
        return require_hub_id(name)
    except ForeignNameError as refusal:
        catalog = await router.registry.rescan()
        catalog.refuse_unserved_preset(name)
        target = aliased(name, specific_aliases(router.settings.alias))
        entry = catalog.find(name) or catalog.find(target) or catalog.guess(target)
        if entry:
            raise ServeError(f"{name} is already here, as {entry.id}") from None
        raise await with_offers(router, refusal) from None
