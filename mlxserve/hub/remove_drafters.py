"""Decides what becomes of a published drafter when its models are deleted."""

from dataclasses import dataclass

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.drafter_use import BROUGHT, users_of
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.names import MAIN
from mlxserve.hub.published import is_published_drafter
from mlxserve.hub.remove import Removal, plan_removal, require_unneeded
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config


@dataclass(frozen=True)
class DrafterEffects:
    """What some removals mean for published drafters, and for the models that use them."""

    # The drafters that came with a model, and lose their last one. They are deleted too.
    removals: list[Removal]
    # Sentences about the drafters that stay, and about the models that lose theirs.
    notes: list[str]


def drafter_effects(
    removals: list[Removal], catalog: Catalog, configs: list[Config]
) -> DrafterEffects:
    """Plan for the drafters of the models that these removals delete, and for those among them."""
    effects = DrafterEffects([], [])
    for location in catalog.locations:
        if location.revision != MAIN or not is_published_drafter(location.name):
            continue
        users = users_of(location.folder, catalog)
        staying = [user.id for user in users if not _is_removed(user, removals)]
        own_removals = [removal for removal in removals if removal.location == location]
        if own_removals:
            if staying and not own_removals[0].is_download:
                effects.notes.append(
                    f"{location.name} is the drafter that speeds up {_all(staying)}"
                )
        elif len(staying) == len(users):
            continue
        elif staying:
            effects.notes.append(f"The drafter {location.name} stays, for {_all(staying)}")
        elif not (location.folder / BROUGHT).exists():
            effects.notes.append(
                f"The drafter {location.name} stays, since it was downloaded by itself"
            )
        else:
            try:
                effects.removals.append(_removal_of(location.name, catalog, configs))
            except ServeError as error:
                effects.notes.append(error.message)
    return effects


def _removal_of(name: str, catalog: Catalog, configs: list[Config]) -> Removal:
    removal = plan_removal(catalog, name)
    for config in configs:
        require_unneeded(removal, catalog, config)
    return removal


def _is_removed(entry: Entry, removals: list[Removal]) -> bool:
    return any(removal.stops_serving(entry.path) for removal in removals)


def _all(names: list[str]) -> str:
    return " and ".join(names)
