"""llama-server's `timings` and `prompt_progress`, which the other dialects carry too."""

import msgspec

from mlxserve.api.dialects.answer import Json
from mlxserve.protocol.events import Done, Progressed, StageChanged


def timings(done: Done) -> Json:
    """Return the `timings` of a reply. Its five times add up to the whole request's."""
    fields: Json = {
        "queue_ms": round(done.queue_seconds * 1000, 3),
        "load_ms": round(done.load_seconds * 1000, 3),
        "media_ms": round(done.media_seconds * 1000, 3),
        "cache_n": done.cached_tokens,
        "cache_memory_n": done.cached_tokens - done.disk_cached_tokens,
        "cache_disk_n": done.disk_cached_tokens,
        **_timing("prompt", done.prompt_tokens - done.cached_tokens, done.prompt_seconds),
        **_timing("predicted", done.completion_tokens, done.completion_seconds),
        "draft_n": done.drafted_tokens,
        "draft_n_accepted": done.accepted_tokens,
    }
    if done.near_miss:
        fields["near_miss"] = msgspec.to_builtins(done.near_miss)
    return fields


def progress_field(event: Progressed) -> Json:
    """Return what `return_progress` adds to an empty chunk. `stage` is our own addition."""
    if isinstance(event, StageChanged):
        return {"stage": event.stage}
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    return {"prompt_progress": counts | {"time_ms": round(event.seconds * 1000)}}


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(seconds * 1000, 3),
        f"{phase}_per_token_ms": round(seconds * 1000 / tokens, 3) if tokens else 0.0,
        f"{phase}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }
