"""The one error type that users see, whichever dialect or command they came through."""

import signal
from enum import StrEnum


class Fault(StrEnum):
    """The kind of error. Each dialect maps these to its own status codes."""

    INVALID = "invalid_request"
    UNSUPPORTED = "unsupported"
    CONTEXT_EXCEEDED = "context_length_exceeded"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    TOO_LARGE = "request_too_large"
    # A media download failed, and a retry may succeed.
    FETCH_FAILED = "fetch_failed"
    TOO_SLOW = "request_timeout"
    UNAUTHORIZED = "invalid_api_key"
    FORBIDDEN = "forbidden"
    BUSY = "rate_limit_exceeded"
    BROKEN_CHECKPOINT = "broken_checkpoint"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal_error"


class ServeError(Exception):
    """An error to show to the user.

    Its message names the field or file, the cause, and any setting that lifts the limit.
    """

    def __init__(self, message: str, fault: Fault = Fault.INVALID, field: str | None = None):
        super().__init__(message)
        self.message = message
        self.fault = fault
        self.field = field
        self.retry_seconds = 1


def describe(error: BaseException, limit: int = 400) -> str:
    """Format any exception as one line, cutting a foreign one to `limit` characters."""
    text = " ".join(str(error).split())
    if not isinstance(error, ServeError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
        if len(text) > limit:
            text = text[:limit] + "..."
    return text


def drop_tracebacks(error: BaseException) -> None:
    """Free the frames that a handled error and its causes refer to, and so their request's body.

    One of those frames often refers back to the error, or to a task that holds it. Such a cycle
    waits for the garbage collector, which counts objects and not bytes, so may not come for hours.
    """
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            pending += filter(None, [link.__cause__, link.__context__, *members])


def describe_exit(code: int) -> str:
    """Say how a process ended, given its `returncode`."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
