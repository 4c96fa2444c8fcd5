"""Saves and loads a conversation, as the `messages` of a chat completion request."""

import json
import os
from pathlib import Path

from mlxserve.cli.conversation import Conversation
from mlxserve.protocol.errors import ServeError


def save(conversation: Conversation, name: str) -> None:
    """Write the conversation to a new file. An existing one is never overwritten."""
    content = json.dumps({"messages": conversation.all_messages}, ensure_ascii=False, indent=2)
    path = _path(name)
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(content + "\n")
    except FileExistsError:
        raise ServeError(f"{name} exists: choose another name") from None
    except OSError as error:
        raise ServeError(f"{name} cannot be written ({error.strerror})") from None


def load(name: str) -> Conversation:
    """Read a saved conversation, and check that it makes a valid request."""
    try:
        messages = json.loads(_path(name).read_bytes())["messages"]
        # A long conversation is trimmed from its start, and must keep its system prompt.
        first = messages[0]
        has_system = first["role"] == "system" and isinstance(first["content"], str)
        loaded = Conversation(first["content"] if has_system else None, {}, messages[has_system:])
        loaded.request()
    except OSError as error:
        raise ServeError(f"{name} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, ServeError):
        raise ServeError(f"{name} is not a conversation that /save wrote") from None
    return loaded


def _path(name: str) -> Path:
    """Expand a leading ~. `Path.expanduser` would raise if it named no user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
