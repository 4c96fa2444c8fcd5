"""--api-key, for HTTP's headers and gRPC's metadata alike."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping

from mlxserve.core.errors import Fault, ServeError


class Key:
    def __init__(self, key: str | None) -> None:
        self._digest = _digest(key.encode()) if key else None

    def check(self, headers: Mapping[str, str], others: Iterable[str] = ()) -> None:
        if self._digest is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        digests = (_digest(each.encode("latin-1", "replace")) for each in (*offered, *others))
        if not any(hmac.compare_digest(each, self._digest) for each in digests):
            message = "this server needs its --api-key, as `Authorization: Bearer` or `x-api-key`"
            raise ServeError(message, Fault.UNAUTHORIZED)


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key).digest()
