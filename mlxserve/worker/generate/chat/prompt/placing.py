"""Puts each picture's tokens in the place of its marker, and notes where they fall.

Markers are expanded as text, since the tokens at their edges can merge with a neighbour.
"""

import bisect
import itertools
import re
from collections.abc import Mapping

from mlxserve.core.errors import ServeError
from mlxserve.core.parts import Clip, Media, Part, Sound, kind_of
from mlxserve.worker.generate.chat.prompt.clips import spell_out
from mlxserve.worker.generate.chat.prompt.escape import MARK
from mlxserve.worker.models.placement import Placement
from mlxserve.worker.models.processor import Processor, Shape, Supply
from mlxserve.worker.models.tokenizer import Tokenizer

Placed = tuple[list[int], list[Placement]]


class Placer:
    """For one prompt."""

    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, pixels: Mapping[bytes, bytes]
    ) -> None:
        self._processor, self._tokenizer, self._pixels = processor, tokenizer, pixels
        self._described: list[tuple[Media, Shape, Supply]] = []

    def in_text(self, text: str, media: list[Media]) -> Placed:
        """As our own rendering of a chat has them."""
        markers = self._processor.markers
        pieces = re.split(f"({'|'.join(map(re.escape, markers.values()))})", text)
        if pieces[1::2] != [markers[kind_of(each)] for each in media]:
            raise _mismatch()
        pieces[1::2] = map(self._expanded, media)
        return self._located(self._tokenizer.encode_apart("".join(pieces).split(MARK)), _mismatch())

    def in_tokens(self, tokens: list[int], media: list[Part], markers: Mapping[str, str]) -> Placed:
        """As a caller has them. Its tokens stay as they are, except those that touch a marker."""
        pieces = list(map(self._tokenizer.piece, tokens))
        text, edges = b"".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
        # SmolVLM's marker for a clip is plain text, which a prompt with no clip may well hold.
        has_clip = any(isinstance(each, Clip) for each in media)
        sought = [marker for kind, marker in markers.items() if kind != "video" or has_clip]
        pattern = re.compile("|".join(map(re.escape, sought)).encode())
        _check_markers([each.decode() for each in pattern.findall(text)], media, markers)

        spans: list[list[int]] = []
        for found in pattern.finditer(text):
            first = bisect.bisect(edges, found.start()) - 1
            last = bisect.bisect_left(edges, found.end())
            first -= first > 0 and pieces[first - 1].isspace()
            last += last < len(pieces) and pieces[last].isspace()
            if spans and first <= spans[-1][1]:
                first = spans.pop()[0]
            spans.append([first, last])

        written = (self._spelled(each).encode() for each in media)
        placed, done = [], 0
        for first, last in spans:
            stretch = pattern.sub(lambda _: next(written), text[edges[first] : edges[last]])
            expanded = self._tokenizer.encode_within(stretch.decode(errors="replace"))
            placed += tokens[done:first] + expanded
            done = last
        problem = "`prompt` ends with a placeholder, or has one that is expanded or incomplete"
        return self._located(placed + tokens[done:], ServeError(problem, field="prompt"))

    def _spelled(self, item: Part) -> str:
        parts = spell_out([item], self._processor.smolvlm_video, self._processor.tells_time)
        return "".join(self._expanded(p) if isinstance(p, Media) else str(p) for p in parts)

    def _expanded(self, item: Media) -> str:
        shape, supply = self._processor.describe(item, self._pixels)
        self._described.append((item, shape, supply))
        return shape.text

    def _located(self, tokens: list[int], mismatch: ServeError) -> Placed:
        processor = self._processor
        found = [index for index, token in enumerate(tokens) if token in processor.placeholders]
        if len(found) != sum(len(shape.slots) for _, shape, _ in self._described):
            raise mismatch
        placements, taken = [], 0
        for item, shape, supply in self._described:
            start = found[taken]
            taken += len(shape.slots)
            end = found[taken - 1] + 1
            # The prompt's last token is decoded, and decoding takes no pictures.
            if end - start != shape.length or end == len(tokens):
                raise mismatch
            whole = processor.bidirectional and not isinstance(item, Sound)
            placements.append(Placement(start, end, shape.key, whole, shape, supply, supply.size))
        return tokens, placements


def _check_markers(found: list[str], media: list[Part], markers: Mapping[str, str]) -> None:
    if len(found) != len(media):
        listed = ", ".join(f"{marker} for {kind}" for kind, marker in markers.items())
        message = f"`media` has {len(media)} item(s), and the prompt {len(found)} placeholder(s)"
        raise ServeError(f"{message}: this model's are {listed}", field="media")
    for index, (marker, item) in enumerate(zip(found, media, strict=True)):
        kind = kind_of(item)
        # An animated picture becomes a clip.
        if marker != markers[kind] and (kind, marker) != ("video", markers.get("image")):
            message = f"`media[{index}]` is {kind}, but its placeholder is {marker}"
            raise ServeError(f"{message} and not {markers[kind]}", field=f"media[{index}]")


def _mismatch() -> ServeError:
    return ServeError(
        "the prompt does not have one place for each media part: "
        "its template takes none in that role",
        field="messages",
    )
