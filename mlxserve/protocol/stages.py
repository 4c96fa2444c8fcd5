"""The stages of a request. At any moment it is in exactly one, so their times add up."""

from enum import StrEnum


class Stage(StrEnum):
    """What a request is doing."""

    # All that is none of the others, such as waiting for room or for a place in the batch.
    WAITING = "waiting"
    LOADING = "loading"
    MEDIA = "media"
    PREFILL = "prefill"
    DECODING = "decoding"
    # A socket, which does many things at once. Each of its responses has stages of its own.
    LIVE = "live"
