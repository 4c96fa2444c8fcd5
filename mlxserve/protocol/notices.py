"""Notices, which tell a user that something they sent did not reach the model.

Whatever leaves something out calls `notify`. Whoever answers the request calls `collect_notices`
first, and then shows `notices()`: in the reply, in the log line, or on standard error.
"""

import json
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from mlxserve.protocol.errors import Wording

# A request can leave out any number of things, and its reply and log line must stay short.
_MAX_NOTICES = 8
_MAX_CHARACTERS = 400


class Notice(Struct, frozen=True):
    """One thing that was left out, in the shape of an error."""

    message: str
    # The request's field that it concerns, if there is one.
    param: str | None = None
    # The message in parts, if it names that field.
    wording: Wording | UnsetType = UNSET

    @classmethod
    def about(cls, field: str, cause: str, lead: str = "") -> "Notice":
        """A notice that names a field, between `lead` and `cause`."""
        wording = Wording(f"`{field}`", f": {cause}"[:_MAX_CHARACTERS], lead)
        return cls(str(wording), field, wording)

    def naming(self, name: str | None) -> str:
        """The message with its field called `name`, if it names one and there is a name."""
        if self.wording is UNSET or name is None:
            return self.message
        return self.wording.naming(name)


_OVERFLOW = Notice("left out more than is listed here")
_NOTICES: ContextVar[list[Notice] | None] = ContextVar("notices", default=None)


def collect_notices() -> list[Notice]:
    """Begin a request in the current context, and return the list that gets its notices."""
    collected: list[Notice] = []
    _NOTICES.set(collected)
    return collected


def notify(message: str, param: str | None = None) -> None:
    """Tell the current request's user that something was left out."""
    add_notice(Notice(message[:_MAX_CHARACTERS], param))


def add_notice(notice: Notice) -> None:
    """Add a notice to the current request, unless it is there already."""
    collected = _NOTICES.get()
    if collected is None or notice in collected:
        return
    if len(collected) < _MAX_NOTICES:
        collected.append(notice)
    elif len(collected) == _MAX_NOTICES:
        collected.append(_OVERFLOW)


def notices() -> list[Notice]:
    """The current request's notices so far."""
    return list(_NOTICES.get() or [])


def notices_field(start: int = 0) -> dict[str, Any]:
    """The `notices` field of a JSON reply, from this index on, or no field if there are none."""
    listed = notices()[start:]
    if not listed:
        return {}
    return {"notices": msgspec.to_builtins(listed)}


def notices_header() -> dict[str, str]:
    """The same list as a header in ASCII, for a reply that is not a JSON object."""
    if not notices():
        return {}
    return {"x-notices": json.dumps(msgspec.to_builtins(notices()))}
