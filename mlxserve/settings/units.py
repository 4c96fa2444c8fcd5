"""Parses and formats sizes and durations, such as 16GB and 5m."""

import re

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
# GB and GiB both mean 2**30, as they do when a Mac reports its memory.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "ib")
}


def parse_size(text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise ValueError("expected a size such as 512MB or 16GB")
    return int(float(match[1]) * _BYTES[match[2].lower()])


def parse_duration(text: str) -> float:
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS:
        raise ValueError("expected a duration such as 30, 30s or 5m")
    return float(match[1]) * _SECONDS[match[2].lower()]


def format_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GB"
    if size >= 2**20:
        return f"{size / 2**20:.0f} MB"
    return f"{size / 2**10:.0f} KB"


def format_duration(seconds: float) -> str:
    """Format in the largest unit that gives a whole number above 1, or else in seconds."""
    for unit in ("h", "m"):
        count = seconds / _SECONDS[unit]
        if count > 1 and count.is_integer():
            return f"{count:g}{unit}"
    return f"{seconds:g}s"
