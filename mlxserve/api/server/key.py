"""Checks a request's key, in HTTP headers and gRPC metadata alike, and acts on a revoked one."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import NamedTuple

from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.keys import Key, hash_secret
from mlxserve.settings.sources import Config
from mlxserve.system import owner

_HOW_TO_SEND = "as `Authorization: Bearer` or `x-api-key`"


class Credentials(NamedTuple):
    """What an admitted request has proved. The page may send both."""

    is_owner: bool = False
    key: Key | None = None


def authenticate(
    config: Config, headers: Mapping[str, str], others: Iterable[str] = ()
) -> Credentials:
    """Check the bearer token, the `x-api-key` header and `others`. Raise if the request is refused.

    With neither --api-key nor a [keys] table, every request passes.
    """
    offered = _offered_keys(headers, others)
    digests = [hash_secret(secret.encode("latin-1", "replace")) for secret in offered]
    keys, api_key = config.named_keys(), config.settings().api_key
    # Every key is compared, so that the time does not say which one matched.
    matches = [key for key in keys or () if _is_among(key.digest, digests)]
    # The token's file is read each time, so that deleting it revokes the token at once.
    has_token = any(secret.startswith(owner.PREFIX) for secret in offered)
    is_owner = has_token and _is_offered(owner.read_token(), digests)
    if matches or is_owner or _is_offered(api_key, digests):
        return Credentials(is_owner, next(iter(matches), None))
    if keys is not None:
        message = f"this server needs a key from its owner, {_HOW_TO_SEND}"
        raise ServeError(message, Fault.UNAUTHORIZED, "keys")
    if api_key:
        raise ServeError(f"this server needs its --api-key, {_HOW_TO_SEND}", Fault.UNAUTHORIZED)
    return Credentials()


@contextlib.asynccontextmanager
async def until_revoked(config: Config, key: Key | None) -> AsyncIterator[None]:
    """Cancel the block, and raise, if an edit of the settings removes or replaces this key."""
    if key is None:
        yield
        return

    def cancel_if_revoked() -> None:
        if key not in (config.named_keys() or ()) and deadline.when() is None:
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            config.key_watchers.add(cancel_if_revoked)
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ServeError("this key has been revoked", Fault.UNAUTHORIZED) from None
    finally:
        config.key_watchers.discard(cancel_if_revoked)


def _offered_keys(headers: Mapping[str, str], others: Iterable[str]) -> list[str]:
    """Whatever a request may mean as its key."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [headers.get("x-api-key", ""), *others]
    if scheme.lower() == "bearer":
        keys.append(bearer.strip())
    return [key for key in keys if key]


def _is_offered(secret: str | None, digests: list[bytes]) -> bool:
    return secret is not None and _is_among(hash_secret(secret.encode()), digests)


def _is_among(digest: bytes, digests: list[bytes]) -> bool:
    return any(hmac.compare_digest(digest, other) for other in digests)
