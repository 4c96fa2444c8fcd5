"""How a setting is declared, and the parsers for its values."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mlxserve.settings.units import parse_duration

# The highest frame rate that a setting or a request may ask for.
MAX_FPS = 120
# How hard a model reasons, from the least.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True)
class Option:
    """A setting's metadata: its help text, its parser, and where it applies."""

    help: str
    parse: Callable[[str], Any]
    metavar: str | None
    short: str | None = None
    repeatable: bool = False
    per_model: bool = False
    server_only: bool = False


def setting(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Declare a field of Settings. The arguments after `default` are Option's."""
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    """Make a parser for a whole number in a range."""

    def parse(text: str) -> int:
        if text.strip().isdecimal() and low <= int(text) and (high is None or int(text) <= high):
            return int(text)
        raise ValueError(
            f"expected a whole number from {low} " + (f"to {high}" if high else "upwards")
        )

    return parse


@dataclass(frozen=True)
class Choice:
    """A parser for one of a few words, in any case. A form can list them."""

    choices: tuple[str, ...]

    def __call__(self, text: str) -> str:
        if text.lower() not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}")
        return text.lower()


def one_of(*choices: str) -> Choice:
    return Choice(choices)


def number(low: float, high: float) -> Callable[[str], float]:
    """Make a parser for a real number in a range."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= float(text) <= high:
                return float(text)
        raise ValueError(f"expected a number from {low:g} to {high:g}")

    return parse


def positive_duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("expected more than no time")
    return seconds


def frame_rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= MAX_FPS:
            return float(text)
    raise ValueError(f"expected a number above 0, up to {MAX_FPS}")


def backlog(text: str) -> float:
    """Parse `audio_backlog`, which must exceed a speech model's 30-second window."""
    if (seconds := parse_duration(text)) < 31:
        raise ValueError("expected more than one window, so 31 s or more")
    return seconds


def bits(text: str) -> int | None:
    """Parse `kv_bits`, where 0 turns quantization off."""
    return int(one_of("8", "4", "0")(text)) or None


def alias_rule(text: str) -> tuple[str, str]:
    """Parse PATTERN=MODEL."""
    pattern, _, model = (part.strip() for part in text.partition("="))
    if not pattern or not model:
        raise ValueError("expected PATTERN=MODEL, such as claude-*=Qwen3-4B")
    return pattern, model


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError('expected a JSON object, such as {"name": true}')


def switch(text: str) -> bool:
    """Parse a boolean."""
    on, off = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    return one_of(*on, *off)(text) in on


def limit(default: int, meaning: str) -> Any:
    """Declare a server-wide limit on a count."""
    return setting(default, meaning, integer(1), "N", server_only=True)


def sampling_default(meaning: str, parse: Callable[[str], float]) -> Any:
    """Declare a model's default for a sampling parameter."""
    text = f"{meaning}, for a request that sets none (default: the checkpoint's)"
    return setting(None, text, parse, "N", per_model=True)
