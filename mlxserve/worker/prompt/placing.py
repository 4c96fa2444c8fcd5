"""Puts each picture's tokens in the place of its marker, and notes where they fall."""

import re
from collections.abc import Mapping

from mlxserve.core.errors import ServeError
from mlxserve.core.parts import Media, Sound
from mlxserve.worker.engine.sequence import Placement
from mlxserve.worker.models.processor import Processor
from mlxserve.worker.prompt.chat import kind_of
from mlxserve.worker.prompt.escape import MARK
from mlxserve.worker.prompt.tokenizer import Tokenizer


def place(
    text: str,
    media: list[Media],
    pixels: Mapping[bytes, bytes],
    processor: Processor,
    tokenizer: Tokenizer,
) -> tuple[list[int], list[Placement]]:
    """Markers are expanded as text, since the tokens at their edges can merge with a neighbour."""
    pieces = re.split(f"({'|'.join(map(re.escape, processor.markers.values()))})", text)
    if pieces[1::2] != [processor.markers[kind_of(each)] for each in media]:
        raise _mismatch()
    described = [processor.describe(each, pixels) for each in media]
    pieces[1::2] = [shape.text for shape, _ in described]
    tokens = tokenizer.encode_apart("".join(pieces).split(MARK))

    found = [index for index, token in enumerate(tokens) if token in processor.placeholders]
    if len(found) != sum(len(shape.slots) for shape, _ in described):
        raise _mismatch()
    placements, taken = [], 0
    for item, (shape, supply) in zip(media, described, strict=True):
        start = found[taken]
        taken += len(shape.slots)
        end = found[taken - 1] + 1
        # The prompt's last token is decoded, and decoding takes no pictures.
        if end - start != shape.length or end == len(tokens):
            raise _mismatch()
        whole = processor.bidirectional and not isinstance(item, Sound)
        placements.append(Placement(start, end, shape.key, whole, shape, supply, supply.size))
    return tokens, placements


def _mismatch() -> ServeError:
    return ServeError(
        "the prompt does not have one place for each media part: "
        "its template takes none in that role",
        field="messages",
    )
