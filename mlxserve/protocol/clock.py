"""Times within a recording, as people write them."""

import re

_CLOCK = re.compile(
    r"(?:(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,6}):(?=[0-5]\d(?!\d)))?(\d{1,9}(?:\.\d+)?)"
)
CLOCK_FORMS = "seconds, or a time such as 10:05 or 1:02:03.5"


def parse_clock(text: str) -> float | None:
    """The seconds that `605`, `10:05` or `0:10:05.0` mean, or None for any other text."""
    match = _CLOCK.fullmatch(text.strip())
    if match is None:
        return None
    hours, minutes, seconds = match.groups(default="0")
    return int(hours) * 3600 + int(minutes) * 60 + float(seconds)


def format_clock(seconds: float, decimals: int = 0) -> str:
    """Write a time as `10:05` or `1:02:03`."""
    whole, _, fraction = f"{seconds:.3f}".partition(".")
    minutes, second = divmod(int(whole), 60)
    text = f"{minutes}:{second:02}"
    if minutes >= 60:
        text = f"{minutes // 60}:{minutes % 60:02}:{second:02}"
    return f"{text}.{fraction[:decimals]}" if decimals else text
