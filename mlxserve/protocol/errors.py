"""The one error type that users see, whichever dialect or command they came through."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

_WRAPPERS = 8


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
    # By the server's owner.
    CANCELLED = "cancelled"
    BROKEN_CHECKPOINT = "broken_checkpoint"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal_error"


# Not a msgspec Struct, since `mlxserve --help` imports this module and must stay quick.
@dataclass(frozen=True)
class Wording:
    """A message in parts, so that a command or the page can call its subject by another name.

    Where the API says `` `input` is empty``, `mlxserve speak` says "the text is empty".
    """

    # What the message is about, which is usually a request's field.
    subject: str
    # What follows the subject, with the space or the colon that joins them.
    cause: str
    # What comes before the subject.
    lead: str = ""

    def naming(self, name: str) -> str:
        return self.lead + name + self.cause

    def __str__(self) -> str:
        return self.naming(self.subject)


class ServeError(Exception):
    """An error to show to the user.

    Its message names the field or file, the cause, and any setting that lifts the limit.
    """

    def __init__(
        self, message: str | Wording, fault: Fault = Fault.INVALID, field: str | None = None
    ) -> None:
        super().__init__(str(message))
        self.message = str(message)
        self.wording = message if isinstance(message, Wording) else None
        self.fault = fault
        self.field = field
        self.retry_seconds = 1

    def naming(self, name: str | None) -> str:
        """The message with its subject called `name`, if it has a subject and there is a name."""
        if self.wording is None or name is None:
            return self.message
        return self.wording.naming(name)

    def hide_paths(self, names: Mapping[str, str]) -> None:
        """Apply `without_paths` to the message."""
        hidden = without_paths(self.message, names)
        if hidden != self.message:
            self.message, self.args, self.wording = hidden, (hidden,), None


def field_error(field: str, cause: str, fault: Fault = Fault.INVALID) -> ServeError:
    """The error about one field of a request.

    `cause` goes on from the field's name: "is empty", or with a colon, ": it has no sound".
    """
    if not cause.startswith(":"):
        cause = f" {cause}"
    return ServeError(Wording(f"`{field}`", cause), fault, field)


def unsupported_by_model(field: str) -> ServeError:
    """The error for an option that other models of the same task take."""
    wording = Wording(f"`{field}`", "", lead="this model does not support ")
    return ServeError(wording, Fault.UNSUPPORTED, field)


def without_paths(text: str, names: Mapping[str, str]) -> str:
    """Put a name in the place of each of these paths, which a library's message may quote."""
    # The longest first, since one folder may lie inside another.
    for path in sorted(names, key=len, reverse=True):
        text = text.replace(path, names[path])
    return text


def describe(error: BaseException, limit: int = 400) -> str:
    """Format any exception as one line. A library's gets its type, and is cut to `limit`."""
    if isinstance(error, ServeError):
        return " ".join(error.message.split())
    if not str(error).strip():
        return type(error).__name__
    return _one_line(f"{type(error).__name__}: {error}", limit)


def plain_cause(error: BaseException, limit: int = 200) -> str:
    """Like `describe`, for a failure that users can expect, such as a damaged file or no network.

    It leaves out Python's name for the error and the system's number, which tell them nothing.
    """
    link: BaseException | None = error
    # An HTTP client wraps the system's error in several of its own.
    for _ in range(_WRAPPERS):
        if link is None:
            break
        if strerror := getattr(link, "strerror", None):
            return _one_line(str(strerror), limit)
        link = link.__cause__ or link.__context__
    return _one_line(str(error), limit) or type(error).__name__


def _one_line(text: str, limit: int) -> str:
    line = " ".join(text.split())
    if len(line) > limit:
        return line[:limit] + "..."
    return line


def drop_tracebacks(error: BaseException) -> None:
    """Free the frames that a handled error and its causes refer to, and so their request's body.

    One of those frames often refers back to the error, or to a task that holds it. Such a cycle
    waits for the garbage collector, which counts objects and not bytes, so may not come for hours.
    """
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        link.__traceback__ = None
        pending += [link.__cause__, link.__context__]
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions


def describe_exit(code: int) -> str:
    """Say how a process ended, given its `returncode`."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
