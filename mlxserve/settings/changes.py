"""What an edit of each setting costs a running server: nothing, a model's reload, or a restart."""

from mlxserve.protocol.capabilities import TaskName
from mlxserve.settings.declared import OPTIONS, Settings

# The server's sockets, its stores or its choice of models are built from these at the start.
NEEDS_RESTART = (
    "model",
    "host",
    "port",
    "grpc_port",
    "client_timeout",
    "response_store_size",
    "video_transcriber",
)
# A model's settings that the front applies to each request. Its worker holds the others.
_APPLIED_BY_FRONT = {
    "pin",
    "preload",
    "idle_timeout",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_tokens",
    "system_prompt",
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "image_max_pixels",
    "fps",
    "video_max_frames",
    "video_mode",
    "pdf_max_pages",
}
# The server's settings that a worker holds too.
_GIVEN_TO_WORKERS = {"memory_limit", "cache_dir", "disk_cache_size"}
_ENCODERS: tuple[TaskName, ...] = ("embedding", "rerank")
# The tasks that a setting bears on, for those that do not bear on all.
_TASKS: dict[str, tuple[TaskName, ...]] = {
    **dict.fromkeys(_APPLIED_BY_FRONT - {"pin", "preload", "idle_timeout"}, ("chat",)),
    "context_length": ("chat", *_ENCODERS),
    "pooling": _ENCODERS,
    "truncate_inputs": _ENCODERS,
    "max_batch": ("chat",),
    "prefix_cache_size": ("chat",),
    "speculation": ("chat",),
    "draft_model": ("chat",),
    "kv_bits": ("chat",),
    "sharding": ("chat",),
    "chat_template": ("chat",),
    "tool_format": ("chat",),
    "cache_dir": ("chat",),
    "disk_cache_size": ("chat",),
}


def bears_on(name: str, task: TaskName) -> bool:
    """Whether a setting makes any difference to a model of this task."""
    return task in _TASKS.get(name, (task,))


def is_held_by_worker(name: str) -> bool:
    """Whether a worker reads this setting once, as it starts."""
    return name in _GIVEN_TO_WORKERS or (OPTIONS[name].per_model and name not in _APPLIED_BY_FRONT)


def changed(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ."""
    return [name for name in OPTIONS if getattr(old, name) != getattr(new, name)]


def needs_reload(old: Settings, new: Settings, task: TaskName) -> bool:
    """Whether a worker that was started with the old settings cannot serve with the new."""
    return any(is_held_by_worker(name) and bears_on(name, task) for name in changed(old, new))
