"""Every setting, declared once. A field is a flag, an MLXSERVE_* variable and a TOML key."""

import os
from dataclasses import dataclass, fields
from typing import Any, get_args

from mlxserve.protocol.capabilities import TaskName
from mlxserve.settings.options import (
    EFFORTS,
    Affects,
    Edit,
    Effort,
    Option,
    model_setting,
    server_setting,
)
from mlxserve.settings.types import (
    ALIAS_RULE,
    COUNT,
    DURATION,
    FILE,
    FOLDER,
    FRAME_RATE,
    JSON_OBJECT,
    KV_BITS,
    MAX_FACTOR,
    MAX_PENALTY,
    MAX_TEMPERATURE,
    MESSAGES,
    MIN_FACTOR,
    MODEL,
    PORT,
    POSITIVE_DURATION,
    SECRET,
    SIZE,
    STOP_STRINGS,
    SWITCH,
    ValueType,
    duration,
    integer,
    number,
    one_of,
    text,
)

# The most frames of one clip that a setting or a request may ask for.
MAX_FRAMES = 256
TOOL_FORMATS = (
    "hermes",
    "qwen-xml",
    "llama3",
    "mistral",
    "mistral-list",
    "gemma4",
    "glm",
    "harmony",
    "lfm2",
)
_TASKS = [task for task in get_args(TaskName) if task != "drafter"]
_CHAT = ("chat",)
_ENCODERS = ("embedding", "rerank")


def _limit(default: int, help: str) -> Any:
    """Declare a server-wide limit on a count."""
    return server_setting(default, help, COUNT, server_only=True)


def _chat_default(default: Any, help: str, type: ValueType, **more: Any) -> Any:
    """Declare a chat model's setting that the front applies to each request. A preset has these."""
    return model_setting(
        default, help, type, edit=Edit.NOTHING, affects=Affects.ANSWERS, tasks=_CHAT, **more
    )


def _sampling_default(what: str, type: ValueType) -> Any:
    """Declare a model's default for a sampling parameter that a checkpoint may have."""
    help = f"{what}, for a request that sets none"
    return _chat_default(None, help, type, default_help="the checkpoint's")


@dataclass(frozen=True)
class Settings:
    """The resolved settings of a server, or of one of its models."""

    model: str | None = server_setting(
        None,
        "a model's folder, its name in a models folder, or a Hugging Face id",
        MODEL,
        edit=Edit.RESTART,
    )
    models_dir: tuple[str, ...] = server_setting(
        (),
        "a folder of models; may be repeated",
        FOLDER,
        default_help="the Hugging Face cache, and LM Studio's and `convert`'s folders",
        repeatable=True,
    )
    alias: tuple[tuple[str, str], ...] = server_setting(
        (),
        "answer with MODEL to any name that matches PATTERN; may be repeated",
        ALIAS_RULE,
        repeatable=True,
        server_only=True,
    )
    host: str = server_setting(
        "127.0.0.1", "the address to listen on", text("HOST"), edit=Edit.RESTART, server_only=True
    )
    port: int = server_setting(
        8080, "the port to listen on; 0 picks a free one", PORT, edit=Edit.RESTART, server_only=True
    )
    grpc_port: int | None = server_setting(
        None,
        "serve OpenEngine over gRPC on this port too; 0 picks a free one",
        PORT,
        edit=Edit.RESTART,
        default_help="off",
        server_only=True,
    )
    api_key: str | None = server_setting(
        None, "a key that clients must send", SECRET, server_only=True
    )
    named_keys: bool = server_setting(
        True,
        "use the settings file's `[keys]`, if it has that table",
        SWITCH,
        edit=Edit.RESTART,
        server_only=True,
    )
    allow_management: bool = server_setting(
        False,
        "let clients without a named key, and not only the owner, manage models and presets",
        SWITCH,
        server_only=True,
    )
    cors_origin: tuple[str, ...] = server_setting(
        (),
        "another origin whose pages may call the API; may be repeated",
        text("PATTERN"),
        repeatable=True,
        server_only=True,
    )
    allowed_host: tuple[str, ...] = server_setting(
        (),
        "another host name that clients may use for the server; may be repeated",
        text("PATTERN"),
        repeatable=True,
        server_only=True,
    )
    isolate_clients: bool = server_setting(
        True,
        "give each other machine and site its own cached prefixes and stored responses",
        SWITCH,
        server_only=True,
    )
    models_max: int | None = server_setting(
        None,
        "the most models in memory at once; 0 for no limit",
        integer(0),
        default_help="as many as fit",
        server_only=True,
    )
    memory_limit: int | None = server_setting(
        None,
        "memory for all weights, caches and media",
        SIZE,
        edit=Edit.RELOAD,
        default_help="from what the device recommends",
    )
    cache_dir: str = server_setting(
        "~/.cache/mlxserve", "where the disk cache is kept", FOLDER, edit=Edit.RELOAD, tasks=_CHAT
    )
    disk_cache_size: int | None = server_setting(
        None,
        "disk space for cached prompts; 0 for none",
        SIZE,
        edit=Edit.RELOAD,
        tasks=_CHAT,
        default_help="10GB, or a tenth of the free space",
    )
    queue_timeout: float = server_setting(
        60.0,
        "how long a request waits for a busy model to make room for its own",
        DURATION,
        server_only=True,
    )
    stall_timeout: float = server_setting(
        120.0,
        "how long a model may have work and make no progress before it is ended",
        POSITIVE_DURATION,
        server_only=True,
    )
    drain_timeout: float = server_setting(
        10.0, "how long requests get to finish after SIGTERM", DURATION, server_only=True
    )
    client_timeout: float = server_setting(
        60.0,
        "how long a client may stall, sending or reading",
        POSITIVE_DURATION,
        edit=Edit.RESTART,
        server_only=True,
    )
    max_requests: int = _limit(256, "the most requests in progress; more get a 429")
    max_sockets: int = _limit(64, "the most open WebSockets")
    max_body_size: int = server_setting(
        768 * 2**20, "the largest request body", SIZE, server_only=True
    )
    max_json_depth: int = server_setting(
        64, "how deeply JSON may nest", integer(8, 128), server_only=True
    )
    max_json_values: int | None = server_setting(
        None,
        "the most values in a JSON body, where a string, list or object counts as five",
        integer(1000),
        default_help="250 for each of --max-messages, and at least 2500000",
        server_only=True,
    )
    max_messages: int = _limit(10_000, "the most messages in a request")
    max_media_parts: int = _limit(256, "the most pictures, clips and sounds in a request")
    max_choices: int = _limit(128, "the most prompts times `n` in a request")
    max_inputs: int = _limit(4096, "the most texts to embed or rank in a request")
    max_stop_strings: int = _limit(64, "the most stop strings in a request")
    max_schema_size: int = server_setting(
        2 * 2**20,
        "the most bytes of tools, schemas and grammars in a request",
        SIZE,
        server_only=True,
    )
    response_store_size: int = server_setting(
        256 * 2**20,
        "memory for the conversations that `previous_response_id` can name; 0 for none",
        SIZE,
        edit=Edit.RESTART,
        server_only=True,
    )
    video_dir_allowlist: tuple[str, ...] = server_setting(
        (),
        "a folder whose clips and pictures a request may name; may be repeated",
        FOLDER,
        affects=Affects.ACCEPTED_MEDIA,
        repeatable=True,
        server_only=True,
    )
    allow_private_urls: bool = server_setting(
        False,
        "download media from loopback, private and link-local addresses too",
        SWITCH,
        affects=Affects.ACCEPTED_MEDIA,
        server_only=True,
    )
    media_memory: int | None = server_setting(
        None,
        "memory for all requests' decoded media",
        SIZE,
        default_help="a quarter of the memory limit",
    )
    media_max_size: int = server_setting(
        512 * 2**20,
        "the most bytes in one data URI, upload or download",
        SIZE,
        affects=Affects.ACCEPTED_MEDIA,
    )
    media_timeout: float = server_setting(60.0, "how long one download may take", DURATION)
    audio_max_duration: float = server_setting(
        8 * 3600.0, "how long one recording may last", DURATION, affects=Affects.ACCEPTED_MEDIA
    )
    audio_backlog: float = server_setting(
        600.0,
        "how far a speech model may fall behind before its sender is slowed",
        duration(31, "more than one window, so 31 s or more"),
    )
    realtime_sample_rate: int = server_setting(
        24000,
        "the rate that /v1/realtime assumes until a session states one",
        integer(8000, 192000, placeholder="HZ"),
        server_only=True,
    )
    video_transcriber: str | None = server_setting(
        None,
        "the speech model that transcribes clips (default: one that is on disk)",
        MODEL,
        edit=Edit.RESTART,
        affects=Affects.ANSWERS,
        tasks=_CHAT,
    )
    log_level: str = server_setting(
        "info",
        "debug, info, warning or error",
        one_of("debug", "info", "warning", "error", placeholder="LEVEL"),
    )

    # The settings that a model's section of the file may have.
    pin: bool = model_setting(
        False,
        "never evict the model",
        SWITCH,
        edit=Edit.NOTHING,
        affects=Affects.SERVER,
        server_only=True,
        inherited=False,
    )
    preload: bool = model_setting(
        False,
        "load the model at the start",
        SWITCH,
        edit=Edit.NOTHING,
        affects=Affects.SERVER,
        server_only=True,
        inherited=False,
    )
    idle_timeout: float = model_setting(
        900.0,
        "how long an unused model stays loaded; 0 for no limit",
        DURATION,
        edit=Edit.NOTHING,
        affects=Affects.SERVER,
        server_only=True,
    )
    temperature: float | None = _sampling_default("the temperature", number(0, MAX_TEMPERATURE))
    top_p: float | None = _sampling_default("top-p", number(0, 1))
    top_k: int | None = _sampling_default("top-k", integer(0, 2**31))
    min_p: float | None = _sampling_default("min-p", number(0, 1))
    typical_p: float | None = _sampling_default("typical-p", number(0, 1))
    repetition_penalty: float | None = _sampling_default(
        "the repetition penalty", number(MIN_FACTOR, MAX_FACTOR)
    )
    presence_penalty: float | None = _sampling_default(
        "the presence penalty", number(-MAX_PENALTY, MAX_PENALTY)
    )
    frequency_penalty: float | None = _sampling_default(
        "the frequency penalty", number(-MAX_PENALTY, MAX_PENALTY)
    )
    repeat_last_n: int | None = _chat_default(
        None,
        "how many of the last tokens the penalties count, for a request that does not say; "
        "-1 for all",
        integer(-1, 2**31 - 1),
        default_help="all",
    )
    stop: list[str] | None = _chat_default(
        None, "a stop string, or a JSON list of them, for a request that sets none", STOP_STRINGS
    )
    # `run` has flags of its own for the next four.
    seed: int | None = _chat_default(
        None,
        "the seed, for a request that sets none; -1 for a random one",
        integer(-(2**63), 2**63 - 1),
        default_help="a random one",
        server_only=True,
    )
    max_tokens: int | None = _chat_default(
        None,
        "the longest reply, for a request that sets no limit",
        integer(1, 2**31 - 1),
        server_only=True,
    )
    system_prompt: str | None = _chat_default(
        None,
        "the system prompt, for a chat that starts without one",
        text("TEXT"),
        server_only=True,
    )
    thinking: bool | None = _chat_default(
        None,
        "whether the model reasons, for a request that does not say",
        SWITCH,
        default_help="its own choice",
        server_only=True,
    )
    example_messages: list[dict[str, str]] | None = _chat_default(
        None, "messages to put before each chat's own, each with a `role` and `content`", MESSAGES
    )
    reasoning_effort: Effort | None = _chat_default(
        None,
        f"{', '.join(EFFORTS)}, for a request that sets none",
        one_of(*EFFORTS, placeholder="LEVEL"),
        default_help="the template's",
    )
    chat_template_kwargs: dict[str, Any] | None = _chat_default(
        None, "variables for the chat template, which a request's own override", JSON_OBJECT
    )
    context_length: int | None = model_setting(
        None,
        "the most tokens in a prompt and its reply together",
        integer(2),
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_CHAT + _ENCODERS,
        default_help="all that fit",
    )
    max_batch: int = model_setting(
        32,
        "the most sequences that a model runs at once",
        COUNT,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
    )
    prefix_cache_size: int | None = model_setting(
        None,
        "memory for a model's prefix cache; 0 for none",
        SIZE,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
        default_help="all that is spare",
    )
    speculation: bool = model_setting(
        True,
        "use speculative decoding where it is faster",
        SWITCH,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
    )
    draft_model: str | None = model_setting(
        None,
        "a drafter or a small model, or '' for none",
        MODEL,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
        default_help="its own, or a published one",
    )
    adapter: tuple[str, ...] = model_setting(
        (),
        "a LoRA adapter's folder, served as MODEL:FOLDER; may be repeated",
        FOLDER,
        edit=Edit.NOTHING,
        affects=Affects.ANSWERS,
        repeatable=True,
        for_one_model=True,
    )
    kv_bits: int | None = model_setting(
        None,
        "8 or 4: quantize the KV cache, which changes answers; 0 for off",
        KV_BITS,
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_CHAT,
        default_help="off",
    )
    hostfile: str | None = model_setting(
        None,
        "shard the model over the machines in this MLX hostfile",
        FILE,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        for_one_model=True,
    )
    sharding: str = model_setting(
        "auto",
        "tensor, pipeline, or auto: tensor if the model can be split that way",
        one_of("auto", "tensor", "pipeline"),
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
    )
    chat_template: str | None = model_setting(
        None,
        "a Jinja chat template to use instead of the checkpoint's",
        FILE,
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_CHAT,
    )
    tool_format: str = model_setting(
        "auto",
        f"how the model writes tool calls: {', '.join(TOOL_FORMATS)}, or auto",
        one_of("auto", *TOOL_FORMATS, placeholder="FORMAT"),
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_CHAT,
    )
    task: str = model_setting(
        "auto",
        f"what the model does: {', '.join(_TASKS)}, or auto: as its files and name suggest",
        one_of("auto", *_TASKS, placeholder="TASK"),
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
    )
    pooling: str = model_setting(
        "auto",
        "how tokens become one embedding: mean, cls, max, last, or auto: as the checkpoint says",
        one_of("auto", "mean", "cls", "max", "last"),
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_ENCODERS,
    )
    truncate_inputs: bool = model_setting(
        False,
        "cut inputs that are too long to embed or rerank, instead of refusing them",
        SWITCH,
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
        tasks=_ENCODERS,
    )
    dtype: str = model_setting(
        "auto",
        "checkpoint, float32, float16 (for a chat model in bfloat16, on an M1 or M2), or auto: "
        "float32 on a CPU if it fits, else the checkpoint's",
        one_of("auto", "checkpoint", "float32", "float16", placeholder="TYPE"),
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
    )
    optimizations: bool = model_setting(
        True,
        "use the default optimizations, and those that `mlxserve tune` has chosen",
        SWITCH,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        tasks=_CHAT,
    )
    wired_limit: int | None = model_setting(
        None,
        "memory that macOS may not page out, for each model",
        SIZE,
        edit=Edit.RELOAD,
        affects=Affects.SPEED,
        default_help="its weights + 64 MiB",
    )
    image_max_pixels: int = _chat_default(
        4_000_000, "larger pictures are scaled down to this", integer(1024)
    )
    video_sampling: str = _chat_default(
        "auto",
        "scenes: a frame for each scene; even: evenly spaced; auto: scenes, if the model can",
        one_of("auto", "scenes", "even"),
    )
    video_sound: str = _chat_default(
        "auto",
        "auto: put a clip's speech between its frames; off: leave its sound out",
        one_of("auto", "off"),
    )
    fps: float | None = _chat_default(
        None,
        "take this many even frames from each second of a clip (default: go by scenes)",
        FRAME_RATE,
    )
    video_max_frames: int | None = _chat_default(
        None,
        f"the most frames of a clip (default: 16, or {MAX_FRAMES} at a given rate)",
        integer(1, MAX_FRAMES),
    )
    video_mode: str = _chat_default(
        "auto",
        "frames: show clips as pictures; auto: as video, to a model that takes it",
        one_of("auto", "frames"),
    )
    pdf_max_pages: int = _chat_default(100, "the most pages in a PDF", COUNT)
    trust_remote_code: bool = model_setting(
        False,
        "run Python code that comes with a checkpoint",
        SWITCH,
        edit=Edit.RELOAD,
        affects=Affects.ANSWERS,
    )

    @property
    def json_values(self) -> int:
        """The limit on a body's values, which by default leaves room for --max-messages."""
        return self.max_json_values or 250 * max(self.max_messages, Settings.max_messages)

    @property
    def memory_bytes(self) -> int:
        """The memory limit, for a process that does not know Metal's working set."""
        return self.memory_for(working_set=None)

    def memory_for(self, working_set: int | None) -> int:
        """The memory limit, given Metal's recommended working set if that is known.

        Only a worker can ask Metal. The recommendation is at least 2/3 of RAM, so that is the
        fallback.
        """
        if self.memory_limit is not None:
            return self.memory_limit
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        recommended = working_set or ram * 2 // 3
        if ram <= 16 * 2**30:
            return min(recommended, int(ram * 0.6))
        return recommended

    @property
    def media_bytes(self) -> int:
        """The memory that all requests' decoded media may take."""
        if self.media_memory is not None:
            return self.media_memory
        return self.memory_bytes // 4


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(Settings)}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "MLXSERVE_" + name.upper()


def names_affecting(*effects: Affects) -> set[str]:
    """The names of the settings that have one of these effects on a request."""
    return {name for name, option in OPTIONS.items() if option.affects in effects}


def describe_default(name: str) -> str | None:
    """A setting's default in words. None if it is off or empty."""
    option, default = OPTIONS[name], getattr(Settings, name)
    if option.default_help:
        return option.default_help
    if not default:
        return None
    if option.type is SWITCH:
        return "on"
    return option.type.format(default)
