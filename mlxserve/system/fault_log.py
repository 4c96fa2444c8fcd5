"""Logs the errors that are not a client's fault: without prompts, and without flooding the log."""

import logging
import re
import time
import traceback
from collections.abc import Hashable
from pathlib import Path

from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.system.exhaustion import exhausted

log = logging.getLogger(__name__)

# An error is logged again only once it has not recurred for this long.
_QUIET_SECONDS = 60.0
# MLX's messages start with an operation's name, and hold only shapes and sizes.
_FROM_MLX = re.compile(r"\[[A-Za-z_:]+\] ")

_last_seen: dict[Hashable, float] = {}


def reported(error: BaseException, activity: str) -> ServeError:
    """Return the error to show to a client. Any that is not the client's own is logged too."""
    if resource := exhausted(error):
        return out_of(resource)
    if isinstance(error, ServeError):
        if error.__context__:
            log.debug("%s was refused", activity, exc_info=error)
        return error
    log_fault(error, activity)
    cause = describe(error)
    if not isinstance(error, Exception):
        # It is a library's panic, whose text says nothing to a client.
        cause = "a library failed: see the log"
    elif isinstance(error, OSError) and error.filename:
        # A client is not shown the file's folder.
        cause = f"{Path(str(error.filename)).name}: {error.strerror}"
    return ServeError(cause, Fault.INTERNAL)


def out_of(resource: str) -> ServeError:
    """Log that a resource has run out, and return the 503 that says so."""
    message = f"the server has run out of {resource}"
    if _is_news(resource):
        log.error("%s: requests that need more get a 503 until there are some again", message)
    return ServeError(f"{message}: try again", Fault.UNAVAILABLE)


def log_fault(error: BaseException, activity: str) -> None:
    """Log an unexpected error with its traceback, unless the same one was just seen.

    An exception's message may quote a prompt, so only the debug level shows it.
    """
    if resource := exhausted(error):
        out_of(resource)
        return
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if log.isEnabledFor(logging.DEBUG):
        log.error("%s failed", activity, exc_info=error)
    elif _is_news((type(error), *frames[-1:])):
        summary = describe(error) if _FROM_MLX.match(str(error)) else type(error).__name__
        stack = "".join(traceback.format_tb(error.__traceback__))
        if stack:
            stack = f"Traceback (most recent call last):\n{stack}"
        log.error("%s failed\n%s%s", activity, stack, summary)


def _is_news(key: Hashable) -> bool:
    """Record an error, and return whether it has not been seen for a while."""
    now = time.monotonic()
    before = _last_seen.get(key)
    _last_seen[key] = now
    return before is None or now - before > _QUIET_SECONDS
