"""Every setting, declared once. A field is a flag, an MLXSERVE_* variable and a TOML key."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, get_args

from mlxserve.protocol.capabilities import TaskName
from mlxserve.settings.options import (
    EFFORTS,
    Effort,
    Option,
    bits,
    frame_rate,
    integer,
    json_object,
    number,
    one_of,
    sampling_default,
    setting,
    switch,
)
from mlxserve.settings.server import ServerSettings
from mlxserve.settings.units import format_duration, format_size, parse_duration, parse_size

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


@dataclass(frozen=True)
class Settings(ServerSettings):
    """The resolved settings of a server, or of one of its models."""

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
    # `run` has flags of its own for the next three.
    max_tokens: int | None = setting(
        None,
        "the longest reply, for a request that sets no limit",
        integer(1, 2**31 - 1),
        "N",
        per_model=True,
        server_only=True,
    )
    system_prompt: str | None = setting(
        None,
        "the system prompt, for a chat that starts without one",
        str,
        "TEXT",
        per_model=True,
        server_only=True,
    )
    thinking: bool | None = setting(
        None,
        "whether the model reasons, for a request that does not say (default: its own choice)",
        switch,
        None,
        per_model=True,
        server_only=True,
    )
    reasoning_effort: Effort | None = setting(
        None,
        f"{', '.join(EFFORTS)}, for a request that sets none (default: the template's)",
        one_of(*EFFORTS),
        "LEVEL",
        per_model=True,
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        "variables for the chat template, which a request's own override",
        json_object,
        "JSON",
        per_model=True,
    )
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
        "a drafter or a small model, or '' for none (default: its own, or a published one)",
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
    chat_template: str | None = setting(
        None,
        "a Jinja chat template to use instead of the checkpoint's",
        str,
        "FILE",
        per_model=True,
    )
    tool_format: str = setting(
        "auto",
        f"how the model writes tool calls: {', '.join(TOOL_FORMATS)}, or auto",
        one_of("auto", *TOOL_FORMATS),
        "FORMAT",
        per_model=True,
    )
    task: str = setting(
        "auto",
        f"what the model does: {', '.join(_TASKS)}, or auto: as its files and name suggest",
        one_of("auto", *_TASKS),
        "TASK",
        per_model=True,
    )
    pooling: str = setting(
        "auto",
        "how tokens become one embedding: mean, cls, max, last, or auto: as the checkpoint says",
        one_of("auto", "mean", "cls", "max", "last"),
        "MODE",
        per_model=True,
    )
    truncate_inputs: bool = setting(
        False,
        "cut long inputs to embed or rerank, and not refuse them",
        switch,
        None,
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
    pdf_max_pages: int = setting(100, "the most pages in a PDF", integer(1), "N", per_model=True)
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
