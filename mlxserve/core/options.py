"""What a setting is, and how each kind of value is read."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlxserve.core.units import parse_duration

# The most frames a second that anyone may ask for.
MAX_FPS = 120


@dataclass(frozen=True)
class Option:
    help: str
    parse: Callable[[str], Any]
    metavar: str | None
    short: str | None = None
    repeatable: bool = False
    per_model: bool = False
    server_only: bool = False


def setting(default: Any, *args: Any, **kwargs: Any) -> Any:
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.strip().isdecimal() and low <= int(text) and (high is None or int(text) <= high):
            return int(text)
        raise ValueError(
            f"expected a whole number from {low} " + (f"to {high}" if high else "upwards")
        )

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def number(low: float, high: float) -> Callable[[str], float]:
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
    if (seconds := parse_duration(text)) < 31:
        raise ValueError("expected more than one window, so 31 s or more")
    return seconds


def bits(text: str) -> int | None:
    return int(one_of("8", "4", "0")(text)) or None


def alias_rule(text: str) -> tuple[str, str]:
    pattern, _, model = (each.strip() for each in text.partition("="))
    if not pattern or not model:
        raise ValueError("expected PATTERN=MODEL, such as claude-*=Qwen3-4B")
    return pattern, model


def switch(text: str) -> bool:
    on, off = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    return one_of(*on, *off)(text) in on


def limit(default: int, meaning: str) -> Any:
    return setting(default, meaning, integer(1), "N", server_only=True)


def sampling_default(meaning: str, parse: Callable[[str], float]) -> Any:
    text = f"{meaning}, for a request that sets none (default: the checkpoint's)"
    return setting(None, text, parse, "N", per_model=True)
