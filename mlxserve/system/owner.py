"""The owner's token: a secret in a file that only the user who runs the server can read."""

import os
import secrets
from pathlib import Path

from mlxserve.protocol.errors import ServeError
from mlxserve.system.files import PRIVATE, atomic_write

# Tells a token from an API key, so that the file is read only for a request that offers one.
PREFIX = "mlxserve-owner-"
_RANDOM_BYTES = 24


def token_file() -> Path:
    """The token's file. It is not beside the settings, which people keep in public dotfiles."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(state).expanduser() / "mlxserve" / "owner-token"


def read_token() -> str | None:
    """The token, or None if there is none, or if another user could know it."""
    try:
        with token_file().open(encoding="ascii", errors="replace") as file:
            status, token = os.fstat(file.fileno()), file.read().strip()
    except OSError:
        return None
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
    is_whole = token.startswith(PREFIX) and len(token) >= len(PREFIX) + _RANDOM_BYTES
    return token if is_private and is_whole else None


def ensure_token() -> str:
    """The token, which is made anew if `read_token` finds none."""
    if token := read_token():
        return token
    path, token = token_file(), PREFIX + secrets.token_hex(_RANDOM_BYTES)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, mode=PRIVATE) as file:
            file.write(f"{token}\n".encode())
    except OSError as error:
        raise ServeError(f"cannot keep the owner's token in {path}: {error.strerror}") from None
    return token


def owner_link(url: str) -> str:
    """The page's address with the token in its fragment, which a browser sends to no server."""
    return f"{url}/#owner={ensure_token()}"
