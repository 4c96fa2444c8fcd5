"""What a route's handler declares. The server acts on it, and /openapi.json describes it.

A handler takes the router and the call. If it has a parameter named `body` or `query`, it also gets
the JSON body or the query string, decoded as that parameter's type. Its docstring's first line is
the route's summary.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from starlette.types import ASGIApp

Handler = Callable[..., Awaitable[ASGIApp]]
# It takes the router and the call, and raises if this client may not use the route.
Guard = Callable[[Any, Any], None]

H = TypeVar("H", bound=Handler)

_GUARDS: dict[Handler, Guard] = {}


def guarded_by(guard: Guard) -> Callable[[H], H]:
    """Have a check of the client's rights run first, before the handler's body is decoded."""

    def register(handler: H) -> H:
        _GUARDS[handler] = guard
        return handler

    return register


@dataclass(frozen=True)
class Declared:
    """A handler's guard, and the types of its body and its query."""

    guard: Guard | None
    body: Any
    query: Any

    @classmethod
    def by(cls, handler: Handler) -> "Declared":
        types = get_type_hints(handler)
        return cls(_GUARDS.get(handler), types.get("body"), types.get("query"))
