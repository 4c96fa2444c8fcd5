"""A client's schema as a document, in which references are looked up."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

# Their values are data, in which an `id` names nothing.
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})
_NAME_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


class Place(NamedTuple):
    """A value in the document."""

    value: Any
    # A JSON pointer, such as `#/properties/tags`.
    pointer: str
    # The address against which its references are resolved.
    base: str

    def at(self, key: str | int) -> "Place":
        value = self.value[key]
        step = str(key).replace("~", "~0").replace("/", "~1")
        return Place(value, f"{self.pointer}/{step}", _address(value, self.base).partition("#")[0])

    def members(self) -> dict[str, "Place"]:
        """The values of an object, by their names."""
        return {name: self.at(name) for name in self.value}

    def items(self) -> list["Place"]:
        """The values of an array."""
        return [self.at(index) for index in range(len(self.value))]


class Document:
    """Finds what a `$ref` refers to. Nothing is ever fetched."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = Place(schema, "#", _address(schema, "").partition("#")[0])
        self._named = {self.root.base: self.root}
        for address, place in _named_schemas(self.root, ""):
            self._named.setdefault(address, place)

    def target(self, place: Place) -> Place | None:
        """What the `$ref` of this schema refers to, or None if the document does not have it."""
        reference = place.value["$ref"]
        address = _joined(place.base, reference)
        resource, _, fragment = address.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(address)
        found = _follow(self._named.get(resource), fragment)
        if found is None and reference.startswith("#"):
            # Many schemas have an `id` on each part, and still mean the whole by `#`.
            return _follow(self.root, fragment)
        return found


def _follow(place: Place | None, pointer: str) -> Place | None:
    for step in unquote(pointer).split("/")[1:]:
        if place is None:
            break
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(place.value, dict) and key in place.value:
            place = place.at(key)
        elif isinstance(place.value, list) and key in map(str, range(len(place.value))):
            place = place.at(int(key))
        else:
            place = None
    return place


def _named_schemas(place: Place, outer_base: str) -> Iterator[tuple[str, Place]]:
    """Each schema in this one that has an id or an anchor, with its address."""
    if isinstance(place.value, list):
        inner = place.items()
    elif isinstance(place.value, dict):
        yield _address(place.value, outer_base).removesuffix("#"), place
        anchor = place.value.get("$anchor")
        if isinstance(anchor, str):
            yield f"{place.base}#{anchor}", place
        inner = []
        for keyword, value in place.value.items():
            if keyword in _NAME_MAPS and isinstance(value, dict):
                inner += place.at(keyword).members().values()
            elif keyword not in _DATA_KEYWORDS and isinstance(value, dict | list):
                inner.append(place.at(keyword))
    else:
        return
    for child in inner:
        yield from _named_schemas(child, place.base)


def _address(schema: Any, base: str) -> str:
    """A schema's own address if it has an id, and otherwise the base."""
    if not isinstance(schema, dict):
        return base
    identifier = schema.get("$id", schema.get("id"))
    if not isinstance(identifier, str):
        return base
    return _joined(base, identifier)


def _joined(base: str, reference: str) -> str:
    # `urljoin` drops a base whose scheme it does not know, such as `urn:`.
    if reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
