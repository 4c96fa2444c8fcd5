"""What every request to the Hub's API shares: when it is retried, and the words for its failure."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from mlxserve.protocol.errors import plain_cause
from mlxserve.settings.declared import Settings

T = TypeVar("T")

LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

_RETRY_SECONDS = (1, 2, 4)
_TEMPORARY_ERRORS = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


def quiet_library(settings: Settings) -> None:
    """Keep huggingface_hub's warnings out of the terminal, unless the log is for debugging."""
    if settings.log_level != "debug":
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)


def retried(ask: Callable[[], T]) -> T:
    """Make a request, and again for a few seconds while the Hub says that it is busy.

    huggingface_hub either does not retry, or sleeps through a whole window of the rate limit, which
    is five minutes.
    """
    for seconds in _RETRY_SECONDS:
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            is_temporary = error.response.status_code in _TEMPORARY_ERRORS
            if not is_temporary or _seconds_to_wait(error) > sum(_RETRY_SECONDS):
                raise
        time.sleep(seconds)
    return ask()


def explain(error: Exception, name: str = "", then: str = "try again") -> str:
    """The cause of a failed request about the repository `name`, and what to do about it."""
    name, _, revision = name.partition("@")
    match error:
        case errors.RevisionNotFoundError():
            return f"it has no branch, tag or commit {revision!r}: see {constants.ENDPOINT}/{name}"
        case errors.GatedRepoError():
            return f"it is gated: ask for access at {constants.ENDPOINT}/{name}, then {LOG_IN}"
        case errors.RepositoryNotFoundError() if name:
            return f"Hugging Face has no such model: check the name or, if it is private, {LOG_IN}"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set: unset it"
        case errors.HfHubHTTPError():
            return _explain_status(error)
        case ValueError() | errors.FileMetadataError():
            return f"{plain_cause(error)}: check the name, and HF_ENDPOINT if you set it"
    cause = plain_cause(error, 120)
    return f"no answer from {constants.ENDPOINT} ({cause}): check the network, and {then}"


def _explain_status(error: errors.HfHubHTTPError) -> str:
    status = error.response.status_code
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"access was refused ({status}): {LOG_IN}"
    seconds = _seconds_to_wait(error)
    when = f"in {seconds} s" if seconds else "later"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{constants.ENDPOINT} has had too many requests (429): try again {when}"
    return f"{constants.ENDPOINT} answered {status}: try again {when}"


def _seconds_to_wait(error: errors.HfHubHTTPError) -> int:
    """How long the Hub says that it will go on refusing, or 0 if it does not say."""
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0
