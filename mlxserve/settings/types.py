"""The types that a setting's value can have. Each reads its value from text, and writes it back."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mlxserve.settings.units import format_duration, format_size, parse_duration, parse_size

# The highest frame rate and temperature that a setting or a request may ask for.
MAX_FPS = 120
# These hold for a request's options too. OpenAI's temperature ends at 2, but other servers' do not.
MAX_TEMPERATURE = 100
MAX_PENALTY = 2
MIN_FACTOR, MAX_FACTOR = 0.01, 10
# What might become a stop string is held back, and searched again with each token.
LONGEST_STOP = 1000
_MAX_STOP_STRINGS = 64


@dataclass(frozen=True)
class ValueType:
    """A kind of value, with its range."""

    # The word that stands for a value in --help.
    placeholder: str
    # Raises a ValueError that says what is valid.
    parse: Callable[[str], Any]
    # Writes a value as one would type it.
    format: Callable[[Any], str] = str
    # Every valid value, if there are few enough for a form to list.
    choices: tuple[str, ...] | None = None
    # A file or a folder, which may be relative.
    is_path: bool = False
    # A size or a duration, which is written as text so that it keeps its unit.
    has_unit: bool = False


def text(placeholder: str) -> ValueType:
    """Any text."""
    return ValueType(placeholder, str)


def integer(low: int, high: int | None = None, placeholder: str = "N") -> ValueType:
    """A whole number in a range."""

    def parse(typed: str) -> int:
        if typed.strip().removeprefix("-").isdecimal():
            value = int(typed)
            if value >= low and (high is None or value <= high):
                return value
        if high is None:
            raise ValueError(f"expected a whole number from {low} upwards")
        raise ValueError(f"expected a whole number from {low} to {high}")

    return ValueType(placeholder, parse)


def number(low: float, high: float) -> ValueType:
    """A real number in a range."""

    def parse(typed: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= float(typed) <= high:
                return float(typed)
        raise ValueError(f"expected a number from {low:g} to {high:g}")

    return ValueType("N", parse, _format_number)


def duration(at_least: float, requirement: str) -> ValueType:
    """A duration with a lower bound, which `requirement` puts in words."""

    def parse(typed: str) -> float:
        seconds = parse_duration(typed)
        if seconds < at_least:
            raise ValueError(f"expected {requirement}")
        return seconds

    return replace(DURATION, parse=parse)


def one_of(*choices: str, placeholder: str = "MODE") -> ValueType:
    """One of a few words, in any case."""

    def parse(typed: str) -> str:
        if typed.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return typed.lower()

    return ValueType(placeholder, parse, choices=choices)


def _format_number(value: float) -> str:
    return str(value).removesuffix(".0")


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parse_switch(typed: str) -> bool:
    on, off = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    return one_of(*on, *off).parse(typed) in on


def _parse_key(typed: str) -> str | None:
    return typed.strip() or None


def _parse_json_object(typed: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(typed)
        if isinstance(value, dict):
            return value
    raise ValueError('expected a JSON object, such as {"name": true}')


def _parse_stop_strings(typed: str) -> list[str]:
    """A JSON list of strings, or else one string as it is."""
    try:
        strings = json.loads(typed)
    except ValueError:
        strings = None
    if not isinstance(strings, list):
        strings = [typed]
    if not all(isinstance(string, str) and len(string) <= LONGEST_STOP for string in strings):
        raise ValueError(f"expected strings of up to {LONGEST_STOP} characters")
    if len(strings) > _MAX_STOP_STRINGS:
        raise ValueError(f"expected at most {_MAX_STOP_STRINGS} strings")
    return [string for string in strings if string]


def _parse_messages(typed: str) -> list[dict[str, str]]:
    """A JSON list of the user's and the assistant's messages, with only text."""
    with contextlib.suppress(ValueError):
        messages = json.loads(typed)
        if isinstance(messages, list) and all(map(_is_message, messages)):
            return messages
    raise ValueError(
        "expected a list of messages, each with only a `role` (user or assistant) and its `content`"
    )


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.keys() != {"role", "content"}:
        return False
    return message["role"] in ("user", "assistant") and isinstance(message["content"], str)


def _parse_alias_rule(typed: str) -> tuple[str, str]:
    pattern, _, model = (part.strip() for part in typed.partition("="))
    if not pattern or not model:
        raise ValueError("expected PATTERN=MODEL, such as claude-*=Qwen3-4B")
    return pattern, model


def _parse_frame_rate(typed: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(typed) <= MAX_FPS:
            return float(typed)
    raise ValueError(f"expected a number above 0, up to {MAX_FPS}")


def _parse_kv_bits(typed: str) -> int | None:
    """0 turns quantization off."""
    return int(one_of("8", "4", "0").parse(typed)) or None


SWITCH = ValueType("SWITCH", _parse_switch, _format_json)
COUNT = integer(1)
PORT = integer(0, 65535, "PORT")
SIZE = ValueType("SIZE", parse_size, format_size, has_unit=True)
DURATION = ValueType("TIME", parse_duration, format_duration, has_unit=True)
POSITIVE_DURATION = duration(1e-9, "more than no time")
FILE = ValueType("FILE", str, is_path=True)
FOLDER = ValueType("DIR", str, is_path=True)
# A model's name, its Hugging Face id or its folder.
MODEL = ValueType("MODEL", str)
# An error never quotes one.
SECRET = ValueType("KEY", _parse_key)
JSON_OBJECT = ValueType("JSON", _parse_json_object, _format_json)
STOP_STRINGS = ValueType("LIST", _parse_stop_strings, _format_json)
MESSAGES = ValueType("JSON", _parse_messages, _format_json)
ALIAS_RULE = ValueType("PATTERN=MODEL", _parse_alias_rule)
FRAME_RATE = ValueType("N", _parse_frame_rate, _format_number)
KV_BITS = ValueType("BITS", _parse_kv_bits)
