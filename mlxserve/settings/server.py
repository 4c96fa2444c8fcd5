"""The settings of a whole server. `settings.py` adds those that each model may have."""

from dataclasses import dataclass

from mlxserve.settings.options import (
    alias_rule,
    backlog,
    integer,
    limit,
    one_of,
    positive_duration,
    setting,
    switch,
)
from mlxserve.settings.units import parse_duration, parse_size


@dataclass(frozen=True)
class ServerSettings:
    """The settings that no model's section can change."""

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
    allow_management: bool = setting(
        False,
        "let any admitted client pull and delete models, and not only the owner",
        switch,
        None,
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
    isolate_clients: bool = setting(
        True,
        "give each other machine and site its own cached prefixes and stored responses",
        switch,
        None,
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
    max_json_values: int | None = setting(
        None,
        "the most values in a JSON body, where a string, list or object counts as five (default: "
        "250 for each of --max-messages, and at least 2500000)",
        integer(1000),
        "N",
        server_only=True,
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

    @property
    def json_values(self) -> int:
        """The limit on a body's values, which by default leaves room for --max-messages."""
        return self.max_json_values or 250 * max(self.max_messages, ServerSettings.max_messages)
