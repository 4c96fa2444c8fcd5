"""Checks --api-key, in HTTP headers and gRPC metadata alike."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping

from mlxserve.protocol.errors import Fault, ServeError


class ApiKey:
    """The server's API key. With none, every request passes."""

    def __init__(self, key: str | None) -> None:
        self._digest = _digest(key.encode()) if key else None

    def check(self, headers: Mapping[str, str], others: Iterable[str] = ()) -> None:
        """Raise unless the key is the bearer token, the `x-api-key` header, or among `others`."""
        if self._digest is not None and not self.is_offered(offered_keys(headers, others)):
            message = "this server needs its --api-key, as `Authorization: Bearer` or `x-api-key`"
            raise ServeError(message, Fault.UNAUTHORIZED)

    def is_offered(self, keys: Iterable[str]) -> bool:
        digests = (_digest(key.encode("latin-1", "replace")) for key in keys)
        return any(hmac.compare_digest(digest, self._digest or b"") for digest in digests)


def offered_keys(headers: Mapping[str, str], others: Iterable[str] = ()) -> list[str]:
    """Whatever a request may mean as its key."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [headers.get("x-api-key", ""), *others]
    if scheme.lower() == "bearer":
        keys.append(bearer.strip())
    return keys


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time of a comparison does not even reveal its length."""
    return hashlib.sha256(key).digest()
