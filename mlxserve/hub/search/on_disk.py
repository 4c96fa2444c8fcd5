"""Finds the conversion that an Ollama or GGUF name led to before, so that it is not asked again."""

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.templates import can_chat
from mlxserve.hub.names import ambiguous
from mlxserve.hub.search.matching import Wanted
from mlxserve.protocol.errors import Fault, ServeError


def conversion_on_disk(name: str, catalog: Catalog) -> Entry | None:
    """The model that is a conversion of exactly this one. Raises if several are."""
    wanted = Wanted.parse(name)
    if wanted is None:
        return None
    matches = [
        entry
        for entry in catalog.entries
        if wanted.is_exactly(entry.id) and _can_stand_for(entry, wanted)
    ]
    if len(matches) > 1:
        raise ServeError(ambiguous(name, [entry.id for entry in matches]), Fault.MODEL_NOT_FOUND)
    return next(iter(matches), None)


def _can_stand_for(entry: Entry, wanted: Wanted) -> bool:
    if entry.checkpoint.why_unloadable:
        return False
    # Llama-3.2-3B has every term of llama3.2:3b, but Ollama means the one that is tuned for chat.
    return entry.task != "chat" or wanted.is_base or can_chat(entry.path)
