"""The prompts and the picture that the checks use. They are the same on every run."""

import random
from collections.abc import Callable

import numpy as np
from PIL import Image

from mlxserve.engine.kv_cache.disk.store import MIN_TOKENS
from mlxserve.engine.limits import GROUP_SLACK
from mlxserve.models.arrays import LONG_TOKENS
from mlxserve.protocol.errors import Fault, ServeError

REPLY_TOKENS = 24
# The fewest that leave the check of drafts a few steps.
BRIEF_REPLY_TOKENS = 8
# What the next turn of a conversation adds, after the reply.
TURN_TOKENS = 20
_SHORT_TOKENS = (11, 30, 53)
# Long enough for the disk cache.
_MEDIUM_TOKENS = MIN_TOKENS + 23
# Long enough to get a group of its own, to hand its buffers on, and to wrap a window of 1,024.
_LONG_TOKENS = max(LONG_TOKENS, GROUP_SLACK) + 101
# For a reply, the next turn and its reply, or for a reply and the widest draft.
_ROOM_TOKENS = 80
_MIN_CONTEXT = 256

_PEOPLE = ("the clerk", "a sailor", "my aunt", "the old baker", "a student", "the mayor")
_DEEDS = ("carried", "sold", "counted", "lost", "painted", "borrowed", "found")
_THINGS = ("barrels of salt", "lamps", "letters", "red chairs", "maps", "sacks of flour")
_PLACES = ("near the harbour", "in the market", "behind the school", "on the bridge", "at home")


class Prompts:
    """Token prompts of several lengths, each from a text of its own."""

    def __init__(self, encode: Callable[[str], list[int]], context_length: int) -> None:
        if context_length < _MIN_CONTEXT:
            message = f"verify needs a context of {_MIN_CONTEXT} tokens, not {context_length}"
            raise ServeError(message, Fault.UNSUPPORTED)
        self._encode = encode
        self._random = random.Random(0)
        self.short = [self.new(count) for count in _SHORT_TOKENS]
        self.medium = self.new(_MEDIUM_TOKENS)
        self.long = self.new(min(_LONG_TOKENS, context_length - _ROOM_TOKENS))
        # The end of a text, so that it has no start token.
        self.turn = self.new(2 * TURN_TOKENS)[TURN_TOKENS:]

    def new(self, count: int) -> list[int]:
        """A prompt of this many tokens. It is prose, since noise is not what a model is run on."""
        # A sentence has at least eight words, and so as many tokens.
        return self._encode(" ".join(self._sentence() for _ in range(count // 8 + 1)))[:count]

    def _sentence(self) -> str:
        person, deed, things, place = map(self._random.choice, (_PEOPLE, _DEEDS, _THINGS, _PLACES))
        year, count = self._random.randrange(1700, 2000), self._random.randrange(2, 99)
        return f"In {year} {person} {deed} {count} {things} {place}."


def picture() -> Image.Image:
    """A disc on a gradient. No two parts are alike, and it is not square, so positions matter."""
    y, x = np.mgrid[:168, :224]
    disc = (x - 70) ** 2 + (y - 60) ** 2 < 40**2
    channels = np.where(disc, 255, x), np.where(disc, 0, y), np.where(disc, 0, 255 - x)
    return Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))
