"""Every setting, declared once. A field is a flag, an MLXSERVE_* variable and a TOML key."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from mlxserve.core.options import (
    Option,
    alias_rule,
    backlog,
    bits,
    frame_rate,
    integer,
    limit,
    number,
    one_of,
    positive_duration,
    sampling_default,
    setting,
    switch,
)
from mlxserve.core.units import format_duration, format_size, parse_duration, parse_size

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
)


@dataclass(frozen=True)
class Settings:
    """The resolved settings of a server, or of one of its models."""

    model: str | None = setting(
        None,
        "a model's folder, its name in a models folder, or a Hugging Face id",
        str,
        "MODEL",
        short="-m",
    )
    models_dir: tuple[str, ...] = setting(
        (),
        "a folder of models; may be repeated (default: the Hugging Face cache, LM Studio's)",
        str,
        "DIR",
        repeatable=True,
    )
    alias: tuple[tuple[str, str], ...] = setting(
        (),
        "answer with MODEL to any name that matches PATTERN; may be repeated",
        alias_rule,
        "PATTERN=MODEL",
        repeatable=True,
        server_only=True,
    )
    host: str = setting("127.0.0.1", "the address to listen on", str, "HOST", server_only=True)
    port: int = setting(
        8080,
        "the port to listen on; 0 picks a free one",
        integer(0, 65535),
        "PORT",
        server_only=True,
    )
    grpc_port: int | None = setting(
        None,
        "serve OpenEngine over gRPC on this port too; 0 picks a free one (default: off)",
        integer(0, 65535),
        "PORT",
        server_only=True,
    )
    api_key: str | None = setting(
        None,
        "a key that clients must send",
        lambda text: text.strip() or None,
        "KEY",
        server_only=True,
    )
    cors_origin: tuple[str, ...] = setting(
        (),
        "a further origin whose pages may call; may be repeated",
        str,
        "PATTERN",
        repeatable=True,
        server_only=True,
    )
    allowed_host: tuple[str, ...] = setting(
        (),
        "a further name that the server goes by; may be repeated",
        str,
        "PATTERN",
        repeatable=True,
        server_only=True,
    )
    models_max: int | None = setting(
        None,
        "the most models in memory at once (default, or 0: as many as fit)",
        integer(0),
        "N",
        server_only=True,
    )
    memory_limit: int | None = setting(
        None,
        "for all weights, caches and media (default: from what the device recommends)",
        parse_size,
        "SIZE",
    )
    cache_dir: str = setting("~/.cache/mlxserve", "where the disk cache is kept", str, "DIR")
    disk_cache_size: int | None = setting(
        None,
        "for cached prompts on disk; 0 for none (default: 10GB, or a tenth of the free space)",
        parse_size,
        "SIZE",
    )
    queue_timeout: float = setting(
        60.0,
        "how long a request waits for a busy model to make room for its own",
        parse_duration,
        "TIME",
        server_only=True,
    )
    stall_timeout: float = setting(
        120.0,
        "how long a model may have work and make no progress before it is ended",
        positive_duration,
        "TIME",
        server_only=True,
    )
    drain_timeout: float = setting(
        10.0,
        "how long requests get to finish after SIGTERM",
        parse_duration,
        "TIME",
        server_only=True,
    )
    client_timeout: float = setting(
        60.0,
        "how long a client may stall, sending or reading",
        positive_duration,
        "TIME",
        server_only=True,
    )
    max_requests: int = limit(256, "the most requests in progress; more get a 429")
    max_sockets: int = limit(64, "the most open WebSockets")
    max_body_size: int = setting(
        768 * 2**20, "the largest body", parse_size, "SIZE", server_only=True
    )
    max_json_depth: int = setting(
        64, "how deeply JSON may nest", integer(8, 128), "N", server_only=True
    )
    max_messages: int = limit(10_000, "the most messages in a request")
    max_media_parts: int = limit(256, "the most pictures, clips and sounds in a request")
    max_choices: int = limit(128, "the most prompts times `n` in a request")
    max_inputs: int = limit(4096, "the most texts to embed or rank in a request")
    max_stop_strings: int = limit(64, "the most stop strings in a request")
    max_schema_size: int = setting(
        2 * 2**20,
        "the most bytes of tools, schemas and grammars in a request",
        parse_size,
        "SIZE",
        server_only=True,
    )
    response_store_size: int = setting(
        256 * 2**20,
        "memory for the conversations that `previous_response_id` can name; 0 for none",
        parse_size,
        "SIZE",
        server_only=True,
    )
    video_dir_allowlist: tuple[str, ...] = setting(
        (),
        "a folder whose clips and pictures a request may name; may be repeated (default: none)",
        str,
        "DIR",
        repeatable=True,
        server_only=True,
    )
    allow_private_urls: bool = setting(
        False,
        "download media from loopback, private and link-local addresses too",
        switch,
        None,
        server_only=True,
    )
    media_memory: int | None = setting(
        None,
        "memory for all requests' decoded media (default: a quarter of the memory limit)",
        parse_size,
        "SIZE",
    )
    media_max_size: int = setting(
        512 * 2**20, "the most bytes in one data URI, upload or download", parse_size, "SIZE"
    )
    media_timeout: float = setting(60.0, "how long one download may take", parse_duration, "TIME")
    audio_max_duration: float = setting(
        8 * 3600.0, "how long one recording may last", parse_duration, "TIME"
    )
    audio_backlog: float = setting(
        600.0,
        "how far a speech model may fall behind before its sender is slowed",
        backlog,
        "TIME",
    )
    realtime_sample_rate: int = setting(
        24000,
        "the rate that /v1/realtime assumes until a session states one",
        integer(8000, 192000),
        "HZ",
        server_only=True,
    )
    video_transcriber: str | None = setting(
        None, "a speech model, whose transcript of a clip follows its frames", str, "MODEL"
    )
    log_level: str = setting(
        "info",
        "debug, info, warning or error",
        one_of("debug", "info", "warning", "error"),
        "LEVEL",
    )
    pin: bool = setting(
        False, "never evict the model", switch, None, per_model=True, server_only=True
    )
    preload: bool = setting(
        False, "load the model at the start", switch, None, per_model=True, server_only=True
    )
    idle_timeout: float = setting(
        900.0,
        "how long an unused model stays loaded; 0 for no limit",
        parse_duration,
        "TIME",
        per_model=True,
        server_only=True,
    )
    temperature: float | None = sampling_default("the temperature", number(0, 2))
    top_p: float | None = sampling_default("top-p", number(0, 1))
    top_k: int | None = sampling_default("top-k", integer(0, 2**31))
    min_p: float | None = sampling_default("min-p", number(0, 1))
    repetition_penalty: float | None = sampling_default("the repetition penalty", number(0.01, 10))
    presence_penalty: float | None = sampling_default("the presence penalty", number(-2, 2))
    frequency_penalty: float | None = sampling_default("the frequency penalty", number(-2, 2))
    context_length: int | None = setting(
        None,
        "the most tokens in a prompt and its reply together (default: all that fit)",
        integer(2),
        "N",
        per_model=True,
    )
    max_batch: int = setting(
        32, "the most sequences that a model runs at once", integer(1), "N", per_model=True
    )
    prefix_cache_size: int | None = setting(
        None,
        "memory for a model's prefix cache; 0 for none (default: all that is spare)",
        parse_size,
        "SIZE",
        per_model=True,
    )
    speculation: bool = setting(
        True,
        "use speculative decoding where it is faster",
        switch,
        None,
        per_model=True,
    )
    draft_model: str | None = setting(
        None,
        "a small model with the same vocabulary, to propose draft tokens",
        str,
        "MODEL",
        per_model=True,
    )
    adapter: tuple[str, ...] = setting(
        (),
        "an mlx-lm LoRA adapter's folder, served as MODEL:FOLDER; may be repeated",
        str,
        "DIR",
        repeatable=True,
        per_model=True,
    )
    kv_bits: int | None = setting(
        None,
        "8 or 4: quantize the KV cache, which changes answers (default, or 0: off)",
        bits,
        "BITS",
        per_model=True,
    )
    hostfile: str | None = setting(
        None, "shard the model over the machines in this MLX hostfile", str, "FILE", per_model=True
    )
    sharding: str = setting(
        "auto",
        "tensor, pipeline, or auto: tensor if the model can be split that way",
        one_of("auto", "tensor", "pipeline"),
        "MODE",
        per_model=True,
    )
    tool_format: str = setting(
        "auto",
        f"how the model writes tool calls: {', '.join(TOOL_FORMATS)}, or auto",
        one_of("auto", *TOOL_FORMATS),
        "FORMAT",
        per_model=True,
    )
    pooling: str = setting(
        "auto",
        "how tokens become one embedding: mean, cls, max, last, or auto: as the checkpoint says",
        one_of("auto", "mean", "cls", "max", "last"),
        "MODE",
        per_model=True,
    )
    dtype: str = setting(
        "auto",
        "checkpoint, float32, or auto: float32 on a CPU if it fits, else the checkpoint's",
        one_of("auto", "checkpoint", "float32"),
        "TYPE",
        per_model=True,
    )
    wired_limit: int | None = setting(
        None,
        "memory that macOS may not page out, for each model (default: its weights + 64 MiB)",
        parse_size,
        "SIZE",
        per_model=True,
    )
    image_max_pixels: int = setting(
        4_000_000, "larger pictures are scaled down to this", integer(1024), "N", per_model=True
    )
    fps: float = setting(
        2.0, "frames sampled from each second of a clip", frame_rate, "N", per_model=True
    )
    video_max_frames: int = setting(
        16,
        "a clip's frames are thinned evenly to this many",
        integer(1, MAX_FRAMES),
        "N",
        per_model=True,
    )
    video_mode: str = setting(
        "auto",
        "frames: show clips as pictures; auto: as video, to a model that takes it",
        one_of("auto", "frames"),
        "MODE",
        per_model=True,
    )
    trust_remote_code: bool = setting(
        False, "run Python code that comes with a checkpoint", switch, None, per_model=True
    )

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
        return min(recommended, int(ram * 0.6)) if ram <= 16 * 2**30 else recommended

    @property
    def media_bytes(self) -> int:
        """The memory that all requests' decoded media may take."""
        return self.memory_bytes // 4 if self.media_memory is None else self.media_memory


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(Settings)}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "MLXSERVE_" + name.upper()


def help_for(name: str) -> str:
    """A setting's help text, with its default appended if it has one."""
    option, default = OPTIONS[name], getattr(Settings, name)
    write: dict[str | None, Callable[[Any], str]] = {
        "SIZE": format_size,
        "TIME": format_duration,
        None: lambda _: "on",
    }
    shown = default and write.get(option.metavar, str)(default)
    return f"{option.help} (default: {shown})" if shown else option.help
