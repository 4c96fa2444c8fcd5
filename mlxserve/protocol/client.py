"""The client that a request comes from. What is kept of one's requests is hidden from the others.

A client is a string, and is only ever compared. `api/server/client.py` decides who is who.
"""

from contextvars import ContextVar

# All programs on this machine.
LOCAL = ""

# Each listener sets this for the request that it admits. A command's own requests are local.
CLIENT: ContextVar[str] = ContextVar("client", default=LOCAL)
# The name of the request's key, if it has one of the settings file's [keys].
PERSON: ContextVar[str | None] = ContextVar("person", default=None)
