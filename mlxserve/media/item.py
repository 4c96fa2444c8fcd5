"""One source on its way through the loader, and how a request's sources are made to fit."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlxserve.media.budget import BudgetPreempted
from mlxserve.media.document import DocumentPlan
from mlxserve.media.sources import Opener
from mlxserve.media.timeline import DEFAULT_FRAMES
from mlxserve.media.video_plan import VideoPlan
from mlxserve.protocol.errors import ServeError, Wording, plain_cause
from mlxserve.protocol.parts import Media, Part, Source

# Pillow's decoders are imported on the pool, when first needed: they would slow every launch.
if TYPE_CHECKING:
    from mlxserve.media.image import ImagePlan

    Plan = DocumentPlan | ImagePlan | VideoPlan

# A kept pixel is three bytes here and in the worker, and three floats once it is processed.
_KEPT_BYTES = 15
# Documents' figures may fill the context this far. The rest is for the conversation.
_DOCUMENTS_SHARE = 0.75

# What a source becomes. A document is several parts, and an optional source may be its error.
Loaded = Media | list[Part] | ServeError


@dataclass
class Item:
    """A source, and what each stage has made of it. One that is left out has no opener."""

    source: Source
    opener: Opener | None = None
    fingerprint: Hashable = None
    # Audio has no plan: its length is known only once it is decoded.
    plan: "Plan | None" = None
    result: Loaded | None = None

    @property
    def kept_bytes(self) -> int:
        if self.plan is None:
            return 0
        size = self.plan.kept_pixels * _KEPT_BYTES
        if isinstance(self.plan, DocumentPlan):
            size += self.plan.text_bytes
        return size

    def leave_out(self, cause: ServeError) -> None:
        self.opener, self.plan, self.result = None, None, cause

    @contextlib.contextmanager
    def handling_errors(self) -> Iterator[None]:
        """Raise any failure as a `ServeError` that names the part, or leave an optional one out."""
        try:
            yield
        except BudgetPreempted:
            raise
        except Exception as error:
            cause = as_serve_error(error)
            if not self.source.optional:
                wording = Wording(self.source.subject, f": {cause}")
                raise ServeError(wording, cause.fault, self.source.where) from None
            self.leave_out(cause)


def as_serve_error(error: Exception) -> ServeError:
    """Decoders raise all kinds of things at a damaged file."""
    if isinstance(error, ServeError):
        return error
    return ServeError(f"it is truncated or damaged ({plain_cause(error)})")


def needed_bytes(items: list[Item]) -> int:
    """The memory that decoding takes: all that is kept, and one decoder at a time."""
    working = (item.plan.working_bytes for item in items if item.plan)
    return sum(item.kept_bytes for item in items) + max(working, default=0)


def fit(items: list[Item], room: int, context_length: int | None) -> None:
    """Give up what can be spared, until the rest fits in `room` bytes."""
    _drop_figures(items, room, context_length)
    _drop_frames(items, room)
    _drop_optional(items, room)


def _drop_figures(items: list[Item], room: int, context_length: int | None) -> None:
    """Show pages as their text alone, those with the least to see first."""
    plans = [item.plan for item in items if isinstance(item.plan, DocumentPlan)]
    pages = [page for plan in plans for page in reversed(plan.pages) if page.text and page.picture]
    max_tokens = _DOCUMENTS_SHARE * (context_length or math.inf)
    for page in sorted(pages, key=lambda page: page.figure_area):
        if sum(plan.estimated_tokens for plan in plans) > max_tokens:
            page.drop_picture("the context has no room for them")
        elif needed_bytes(items) > room:
            page.drop_picture("they do not fit in --media-memory")
        else:
            return


def _drop_frames(items: list[Item], room: int) -> None:
    """Halve the frames of the clips that have more than the default."""
    while needed_bytes(items) > room:
        plans = [
            (item, item.plan)
            for item in items
            if isinstance(item.plan, VideoPlan) and item.plan.max_frames > DEFAULT_FRAMES
        ]
        if not plans:
            return
        item, plan = max(plans, key=lambda pair: pair[1].max_frames)
        fewer = max(plan.max_frames // 2, DEFAULT_FRAMES)
        item.plan = dataclasses.replace(plan, frames_in_memory=fewer)


def _drop_optional(items: list[Item], room: int) -> None:
    """Leave out optional sources, the largest first."""
    optional = [item for item in items if item.source.optional and item.plan]
    for item in sorted(optional, key=lambda item: -needed_bytes([item])):
        if needed_bytes(items) <= room:
            return
        item.leave_out(ServeError("it does not fit in --media-memory"))
