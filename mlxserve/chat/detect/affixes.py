"""What two renderings share at their start or their end, never cut inside a tag or a word."""

import re

from mlxserve.chat.formats import TAG

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Split a text into tags, words and single characters."""
    return _ATOM.findall(text)


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(atoms(first)[::-1], atoms(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared
