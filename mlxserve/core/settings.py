"""Every setting, declared once. A field is a flag, an MLXSERVE_* variable and a TOML key."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from mlxserve.core.units import parse_duration, parse_size

# The most frames of one clip, and the most frames a second, that anyone may ask for.
MAX_FRAMES = 256
MAX_FPS = 120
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
class Option:
    help: str
    parse: Callable[[str], Any]
    metavar: str | None
    short: str | None = None
    repeatable: bool = False
    per_model: bool = False
    server_only: bool = False


def _setting(default: Any, *args: Any, **kwargs: Any) -> Any:
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.strip().isdecimal() and low <= int(text) and (high is None or int(text) <= high):
            return int(text)
        raise ValueError(
            f"expected a whole number from {low} " + (f"to {high}" if high else "upwards")
        )

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= MAX_FPS:
            return float(text)
    raise ValueError(f"expected a number above 0, up to {MAX_FPS}")


def _backlog(text: str) -> float:
    if (seconds := parse_duration(text)) < 31:
        raise ValueError("expected more than one window, so 31 s or more")
    return seconds


def _bits(text: str) -> int | None:
    return int(_one_of("8", "4", "0")(text)) or None


def _alias(text: str) -> tuple[str, str]:
    pattern, _, model = (each.strip() for each in text.partition("="))
    if not pattern or not model:
        raise ValueError("expected PATTERN=MODEL, such as claude-*=Qwen3-4B")
    return pattern, model


def _switch(text: str) -> bool:
    on, off = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    return _one_of(*on, *off)(text) in on


@dataclass(frozen=True)
class Settings:
    model: str | None = _setting(
        None,
        "a model's folder, its name in a models folder, or a Hugging Face id",
        str,
        "MODEL",
        short="-m",
    )
    models_dir: tuple[str, ...] = _setting(
        (),
        "a folder of models; may be repeated (default: the Hugging Face cache)",
        str,
        "DIR",
        repeatable=True,
    )
    alias: tuple[tuple[str, str], ...] = _setting(
        (),
        "answer with MODEL to any name that matches PATTERN; may be repeated",
        _alias,
        "PATTERN=MODEL",
        repeatable=True,
        server_only=True,
    )
    host: str = _setting("127.0.0.1", "the address to listen on", str, "HOST", server_only=True)
    port: int = _setting(
        8080,
        "the port to listen on; 0 picks a free one",
        integer(0, 65535),
        "PORT",
        server_only=True,
    )
    models_max: int | None = _setting(
        None,
        "the most models in memory at once (default, or 0: as many as fit)",
        integer(0),
        "N",
        server_only=True,
    )
    memory_limit: int | None = _setting(
        None,
        "the memory that models are fitted into (default: 60% of RAM up to 16 GB, else 66%)",
        parse_size,
        "SIZE",
    )
    cache_dir: str = _setting("~/.cache/mlxserve", "where the disk cache is kept", str, "DIR")
    disk_cache_size: int | None = _setting(
        None,
        "for cached prompts on disk; 0 for none (default: 10GB, or a tenth of the free space)",
        parse_size,
        "SIZE",
    )
    queue_timeout: float = _setting(
        60.0,
        "seconds that a request waits for a busy model to make room for its own",
        parse_duration,
        "TIME",
        server_only=True,
    )
    stall_timeout: float = _setting(
        120.0,
        "seconds that a model may have work and make no progress before /health fails",
        parse_duration,
        "TIME",
        server_only=True,
    )
    response_store_size: int = _setting(
        256 * 2**20,
        "memory for the conversations that `previous_response_id` can name; 0 for none",
        parse_size,
        "SIZE",
        server_only=True,
    )
    video_dir_allowlist: tuple[str, ...] = _setting(
        (),
        "a folder whose clips and pictures a request may name; may be repeated (default: none)",
        str,
        "DIR",
        repeatable=True,
        server_only=True,
    )
    allow_private_urls: bool = _setting(
        False,
        "download media from loopback, private and link-local addresses too",
        _switch,
        None,
        server_only=True,
    )
    media_memory: int | None = _setting(
        None,
        "memory for all requests' decoded media (default: a quarter of the memory limit)",
        parse_size,
        "SIZE",
    )
    media_max_size: int = _setting(
        512 * 2**20, "the most bytes in one data URI, upload or download", parse_size, "SIZE"
    )
    media_timeout: float = _setting(
        60.0, "seconds that one download may take", parse_duration, "TIME"
    )
    audio_max_duration: float = _setting(
        8 * 3600.0, "seconds that one recording may last", parse_duration, "TIME"
    )
    audio_backlog: float = _setting(
        600.0,
        "seconds of sound that a speech model may be behind before its sender is slowed",
        _backlog,
        "TIME",
    )
    realtime_sample_rate: int = _setting(
        24000,
        "the rate that /v1/realtime assumes until a session states one",
        integer(8000, 192000),
        "HZ",
        server_only=True,
    )
    video_transcriber: str | None = _setting(
        None, "a speech model, whose transcript of a clip follows its frames", str, "MODEL"
    )
    log_level: str = _setting(
        "info",
        "debug, info, warning or error",
        _one_of("debug", "info", "warning", "error"),
        "LEVEL",
    )
    context_length: int | None = _setting(
        None,
        "the most tokens in a prompt and its reply together (default: the checkpoint's)",
        integer(2),
        "N",
        per_model=True,
    )
    max_batch: int = _setting(
        32, "the most sequences that a model runs at once", integer(1), "N", per_model=True
    )
    prefix_cache_size: int | None = _setting(
        None,
        "memory for a model's cached prompts; 0 for none (default: from the memory limit)",
        parse_size,
        "SIZE",
        per_model=True,
    )
    speculation: bool = _setting(
        True,
        "guess tokens ahead and check them together, where that is faster",
        _switch,
        None,
        per_model=True,
    )
    draft_model: str | None = _setting(
        None, "a small model with the same vocabulary, to guess ahead", str, "MODEL", per_model=True
    )
    kv_bits: int | None = _setting(
        None,
        "8 or 4: quantize the attention cache, which changes answers (default, or 0: off)",
        _bits,
        "BITS",
        per_model=True,
    )
    tool_format: str = _setting(
        "auto",
        f"how the model writes tool calls: {', '.join(TOOL_FORMATS)}, or auto",
        _one_of("auto", *TOOL_FORMATS),
        "FORMAT",
        per_model=True,
    )
    dtype: str = _setting(
        "auto",
        "checkpoint, float32, or auto: float32 on a CPU if it fits, else the checkpoint's",
        _one_of("auto", "checkpoint", "float32"),
        "TYPE",
        per_model=True,
    )
    wired_limit: int | None = _setting(
        None,
        "memory that macOS may not page out, for each model (default: its weights)",
        parse_size,
        "SIZE",
        per_model=True,
    )
    image_max_pixels: int = _setting(
        4_000_000, "larger pictures are scaled down to this", integer(1024), "N", per_model=True
    )
    fps: float = _setting(
        2.0, "frames sampled from each second of a clip", _rate, "N", per_model=True
    )
    video_max_frames: int = _setting(
        16,
        "a clip's frames are thinned evenly to this many",
        integer(1, MAX_FRAMES),
        "N",
        per_model=True,
    )
    video_mode: str = _setting(
        "auto",
        "frames: show clips as pictures; auto: as video, to a model that takes it",
        _one_of("auto", "frames"),
        "MODE",
        per_model=True,
    )
    trust_remote_code: bool = _setting(
        False, "run Python code that comes with a checkpoint", _switch, None, per_model=True
    )

    @property
    def memory_bytes(self) -> int:
        if self.memory_limit is not None:
            return self.memory_limit
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return int(ram * (0.6 if ram <= 16 * 2**30 else 0.66))

    @property
    def media_bytes(self) -> int:
        return self.memory_bytes // 4 if self.media_memory is None else self.media_memory


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "MLXSERVE_" + name.upper()
