"""Expands each media marker into its placeholder tokens, and records where they fall.

Markers are expanded as text, since the tokens at their edges can merge with a neighbour.
"""

import bisect
import itertools
import re
from collections.abc import Mapping

from mlxserve.chat.prompt.clips import expand_media
from mlxserve.chat.prompt.escape import MARK
from mlxserve.models.placement import EncoderInputs, MediaLayout, Placement
from mlxserve.models.processor import Processor
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.protocol.parts import Clip, Media, Part, Sound, kind_of

Placed = tuple[list[int], list[Placement]]


class MediaPlacer:
    """Places the media of one prompt."""

    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, pixels: Mapping[bytes, bytes]
    ) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._pixels = pixels
        self._described: list[tuple[Media, MediaLayout, EncoderInputs]] = []

    def in_text(self, text: str, media: list[Media]) -> Placed:
        """Expand the markers in a chat that we rendered, and tokenize it."""
        markers, opening = self._processor.markers, self._processor.opening
        # Some templates leave the start token to the processor.
        text = opening + text.removeprefix(opening)
        pieces = re.split(f"({'|'.join(map(re.escape, markers.values()))})", text)
        if pieces[1::2] != [markers[kind_of(item)] for item in media]:
            raise _mismatch()
        pieces[1::2] = map(self._expand_marker, media)
        text = self._processor.joined(pieces)
        return self._locate(self._tokenizer.encode_apart(text.split(MARK)), _mismatch())

    def in_tokens(self, tokens: list[int], media: list[Part], markers: Mapping[str, str]) -> Placed:
        """Expand the markers in a caller's tokens. Only tokens that touch a marker change."""
        pieces = list(map(self._tokenizer.piece, tokens))
        text = b"".join(pieces)
        # Where each token starts in the text, and where the last one ends.
        edges = [0, *itertools.accumulate(map(len, pieces))]
        # SmolVLM's marker for a clip is plain text, which a prompt with no clip may well hold.
        has_clip = any(isinstance(item, Clip) for item in media)
        wanted = [marker for kind, marker in markers.items() if kind != "video" or has_clip]
        pattern = re.compile("|".join(map(re.escape, wanted)).encode())
        _check_markers([marker.decode() for marker in pattern.findall(text)], media, markers)

        # The runs of tokens to encode again: those of each marker, and any white space beside it.
        spans: list[tuple[int, int]] = []
        for found in pattern.finditer(text):
            first = bisect.bisect(edges, found.start()) - 1
            last = bisect.bisect_left(edges, found.end())
            if first > 0 and pieces[first - 1].isspace():
                first -= 1
            if last < len(pieces) and pieces[last].isspace():
                last += 1
            if spans and first <= spans[-1][1]:
                first, _ = spans.pop()
            spans.append((first, last))

        written = (self._expand_part(item).encode() for item in media)
        placed = []
        num_copied = 0
        for first, last in spans:
            stretch = pattern.sub(lambda _: next(written), text[edges[first] : edges[last]])
            expanded = self._tokenizer.encode_within(stretch.decode(errors="replace"))
            placed += tokens[num_copied:first] + expanded
            num_copied = last
        problem = "`prompt` ends with a placeholder, or has one that is expanded or incomplete"
        return self._locate(placed + tokens[num_copied:], ServeError(problem, field="prompt"))

    def _expand_part(self, item: Part) -> str:
        parts = expand_media(
            [item], self._processor.smolvlm_video, self._processor.writes_timestamps
        )
        return "".join(
            self._expand_marker(part) if isinstance(part, Media) else str(part) for part in parts
        )

    def _expand_marker(self, item: Media) -> str:
        layout, source = self._processor.describe(item, self._pixels)
        self._described.append((item, layout, source))
        return self._processor.expansion(layout, len(self._described) - 1)

    def _locate(self, tokens: list[int], mismatch: ServeError) -> Placed:
        """Find each item's placeholder tokens. Raises `mismatch` if they are not as expected."""
        processor = self._processor
        found = [index for index, token in enumerate(tokens) if token in processor.placeholders]
        if len(found) != sum(len(layout.slots) for _, layout, _ in self._described):
            raise mismatch
        placements = []
        num_placed = 0
        for item, layout, source in self._described:
            start = found[num_placed]
            num_placed += len(layout.slots)
            end = found[num_placed - 1] + 1
            # The prompt's last token is decoded, and a decode step takes no media.
            if end - start != layout.length or end == len(tokens):
                raise mismatch
            bidirectional = processor.bidirectional and not isinstance(item, Sound)
            placements.append(Placement(start, end, bidirectional, layout, source))
        return tokens, placements


def _check_markers(found: list[str], media: list[Part], markers: Mapping[str, str]) -> None:
    """Refuse a prompt whose markers differ from its media in number or kind."""
    if len(found) != len(media):
        listed = ", ".join(f"{marker} for {kind}" for kind, marker in markers.items())
        cause = f"has {len(media)} item(s), and the prompt {len(found)} placeholder(s)"
        raise field_error("media", f"{cause}: this model's are {listed}")
    for index, (marker, item) in enumerate(zip(found, media, strict=True)):
        kind = kind_of(item)
        # An animated picture becomes a clip.
        if marker != markers[kind] and (kind, marker) != ("video", markers.get("image")):
            cause = f"is {kind}, but its placeholder is {marker}"
            raise field_error(f"media[{index}]", f"{cause} and not {markers[kind]}")


def _mismatch() -> ServeError:
    return ServeError(
        "the prompt does not have one place for each media part: "
        "its template takes none in that role",
        field="messages",
    )
