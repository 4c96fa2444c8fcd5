"""The `[keys]` table of the settings file, which has a key for each person."""

import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS

HASH_PREFIX = "sha256:"
_SHORTEST_SECRET = 16
_LONGEST_NAME = 40


@dataclass(frozen=True)
class Key:
    """One person's key. Only the hash of its secret is kept, however the file has it."""

    name: str
    digest: bytes
    # The file has the secret itself.
    is_plain: bool = field(compare=False)


def hash_secret(secret: bytes) -> bytes:
    """Hash a secret, so that the time of a comparison does not even reveal its length."""
    return hashlib.sha256(secret).digest()


def parse_keys(table: Any, where: str) -> tuple[Key, ...]:
    """Parse and validate the table. An error never quotes a secret."""
    if not isinstance(table, dict):
        raise ServeError(f'{where}: `keys` is a table, [keys], of lines such as alice = "SECRET"')
    by_name: dict[str, Key] = {}
    by_digest: dict[bytes, Key] = {}
    for number, (name, value) in enumerate(table.items(), start=1):
        try:
            check_name(name)
            key = _parse_key(name, value)
        except ServeError as error:
            # A name that is long enough may be a secret, on the wrong side of its line.
            which = f"entry {number}" if len(name) >= _SHORTEST_SECRET else f"`{name}`"
            raise ServeError(f"{where}, [keys], {which}: {error.message}") from None
        if name.casefold() in by_name:
            raise ServeError(f"{where}, [keys]: `{name}` is there twice, since case is ignored")
        if key.digest in by_digest:
            other = by_digest[key.digest].name
            raise ServeError(f"{where}, [keys]: `{other}` and `{name}` have the same secret")
        by_name[name.casefold()] = by_digest[key.digest] = key
    return tuple(by_name.values())


def valid_keys(table: dict[str, Any]) -> set[Key]:
    """The keys that a table holds, whatever is wrong with its other lines."""
    keys = set()
    for name, value in table.items():
        with contextlib.suppress(ServeError):
            keys.add(_parse_key(name, value))
    return keys


def check_name(name: str) -> None:
    """Refuse a name that would not suit a log line or a metric's label."""
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise ServeError(f"a name has 1 to {_LONGEST_NAME} characters, with no space at its ends")
    # A setting that is typed at the end of the file would make its value a secret.
    if name.lower().replace("-", "_") in OPTIONS:
        raise ServeError(
            f"`{name}` is a setting, so it cannot name a key: settings go above [keys]"
        )


def _parse_key(name: str, value: Any) -> Key:
    if isinstance(value, dict):
        raise ServeError("a name that has a dot needs quotes")
    if not isinstance(value, str):
        raise ServeError("its secret needs quotes")
    secret = value.strip()
    if secret.lower().startswith(HASH_PREFIX):
        digits = secret[len(HASH_PREFIX) :]
        if not re.fullmatch("[0-9a-fA-F]{64}", digits):
            raise ServeError(f"its hash needs 64 hex digits after `{HASH_PREFIX}`")
        digest = bytes.fromhex(digits)
        # What a script writes if it hashes a variable that is not set.
        if digest in (hash_secret(b""), hash_secret(b"\n")):
            raise ServeError("its hash is that of an empty secret")
        return Key(name, digest, is_plain=False)
    if len(secret) < _SHORTEST_SECRET or not secret.isprintable():
        raise ServeError(f"its secret needs at least {_SHORTEST_SECRET} characters, on one line")
    return Key(name, hash_secret(secret.encode()), is_plain=True)
