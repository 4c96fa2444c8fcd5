"""Reads documents: a text file, or a PDF's text with pictures of the pages that need them."""

import contextlib
import io
import itertools
import json
import re
from dataclasses import dataclass
from typing import BinaryIO

from mlxserve.media.budget import check_size
from mlxserve.media.pdf.messages import Bitmap, Content, Describe, Render, Summary
from mlxserve.media.pdf.process import read_pdf
from mlxserve.media.pixels import Bounds, Pixels, check_source_size
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Part, Picture
from mlxserve.settings.declared import Settings

# PDF readers look this far into a file for its signature.
_HEADER_BYTES = 1024
_SIGNATURE = re.compile(rb"%PDF-\d\.\d\s*[\r\n%]|^%PDF-")
# 144 dots to the inch, at which small print is legible. A PDF's unit is 1/72 inch.
_SCALE = 2
# A decoded scan, or the page's bitmap, and a conversion of it, at four bytes a pixel.
_WORKING_BYTES = 8
# A third of an inch squared. Less than this is bullets and ornaments.
_SMALLEST_FIGURE = 24 * 24
# High estimates of what text and a page's picture take in a prompt, in any family.
_CHARACTERS_PER_TOKEN, _PIXELS_PER_TOKEN, _MIN_PICTURE_TOKENS = 3, 28 * 28, 1200
_BLIND = "this model takes no pictures"


@dataclass(frozen=True)
class PagePicture:
    """How a page is to be rendered."""

    width: int
    height: int
    # The largest image that rendering it decodes.
    source_pixels: int

    @property
    def pixels(self) -> int:
        return self.width * self.height


@dataclass
class Page:
    """A page's text, and its picture if the text is not all of it."""

    text: str
    picture: PagePicture | None = None
    figure_area: float = 0.0
    # Why it has no picture, though it needs one.
    unseen_because: str | None = None

    def drop_picture(self, cause: str) -> None:
        self.picture, self.unseen_because = None, cause


@dataclass(frozen=True)
class DocumentPlan:
    """A document's text and the pages still to be rendered, with the memory that they take."""

    pages: list[Page]
    num_attachments: int = 0

    @property
    def text_bytes(self) -> int:
        return sum(page.text.__sizeof__() for page in self.pages)

    @property
    def kept_pixels(self) -> int:
        return sum(picture.pixels for picture in self._pictures)

    @property
    def working_bytes(self) -> int:
        sizes = (picture.pixels + picture.source_pixels for picture in self._pictures)
        return max(sizes, default=0) * _WORKING_BYTES

    @property
    def estimated_tokens(self) -> int:
        text = sum(len(page.text) for page in self.pages) // _CHARACTERS_PER_TOKEN
        return text + sum(
            max(picture.pixels // _PIXELS_PER_TOKEN, _MIN_PICTURE_TOKENS)
            for picture in self._pictures
        )

    @property
    def _pictures(self) -> list[PagePicture]:
        return [page.picture for page in self.pages if page.picture]

    def notices(self, label: str) -> list[str]:
        """Say what the model will not get of the document that has this name."""
        unseen: dict[str, list[int]] = {}
        for number, page in enumerate(self.pages, 1):
            if page.unseen_because:
                unseen.setdefault(page.unseen_because, []).append(number)
        notices = [
            f"left out the pictures on {_page_list(numbers)} of {label}: {cause}"
            for cause, numbers in unseen.items()
        ]
        if self.num_attachments:
            notices.append(f"left out the files that are attached to {label}: send them as well")
        return notices


def plan(
    file: BinaryIO, bounds: Bounds | None, settings: Settings, allowance: int, token: CancelToken
) -> DocumentPlan:
    """Read a document's text. `bounds` is None for a model that takes no pictures."""
    file.seek(0)
    if not _SIGNATURE.search(file.read(_HEADER_BYTES)):
        return DocumentPlan([Page(_plain_text(file, settings))])
    pages: list[Page] = []
    characters = 0
    with read_pdf(file, Describe(), allowance, token) as reader:
        summary = reader.receive(Summary)
        if summary.num_pages > settings.pdf_max_pages:
            limit = settings.pdf_max_pages
            raise ServeError(f"it has {summary.num_pages} pages, and --pdf-max-pages is {limit}")
        for _ in range(summary.num_pages):
            pages.append(_plan_page(reader.receive(Content), bounds))
            # A small file can draw the same compressed text on every page.
            characters += len(pages[-1].text)
            check_size(characters, settings)
    if not characters and any(page.unseen_because for page in pages):
        raise ServeError(f"it is a PDF with no text, and {_BLIND}")
    return DocumentPlan(pages, summary.num_attachments)


def decode(
    file: BinaryIO, document_plan: DocumentPlan, allowance: int, token: CancelToken
) -> dict[int, Pixels]:
    """Render the pages that have a picture, and return them by index."""
    sizes = {
        index: (page.picture.width, page.picture.height)
        for index, page in enumerate(document_plan.pages)
        if page.picture
    }
    rendered: dict[int, Pixels] = {}
    if sizes:
        with read_pdf(file, Render(sizes), allowance, token) as reader:
            for index in sizes:
                bitmap = reader.receive(Bitmap)
                rendered[index] = Pixels.of_rgb(bitmap.width, bitmap.height, bitmap.rgb)
    return rendered


def lay_out(name: str | None, pages: list[Page], pictures: dict[int, Picture]) -> list[Part]:
    """Lay out a document for the model, with its name and the number of each page."""
    parts: list[Part] = ["<file>\n"]
    if name:
        parts = [f"<file name={json.dumps(name, ensure_ascii=False)}>\n"]
    for index, page in enumerate(pages):
        if len(pages) > 1:
            parts.append(f"[Page {index + 1}]\n")
        if page.text:
            parts += [page.text, "\n"]
        if index in pictures:
            parts += [pictures[index], "\n"]
        elif page.unseen_because and page.text:
            parts.append("[This page also has a picture or a drawing, which you cannot see.]\n")
        elif page.unseen_because:
            parts.append("[This page has no text, and you take no pictures.]\n")
        elif not page.text:
            parts.append("\n")
    return [*parts, "</file>\n\n"]


def _plan_page(content: Content, bounds: Bounds | None) -> Page:
    page = Page(content.text, figure_area=content.figure_area)
    if content.is_blank or (content.text and content.figure_area < _SMALLEST_FIGURE):
        return page
    if bounds is None:
        page.drop_picture(_BLIND)
        return page
    image_width, image_height = content.largest_image
    check_source_size(image_width, image_height)
    size = bounds.fit(_SCALE * content.width, _SCALE * content.height)
    page.picture = PagePicture(*size, image_width * image_height)
    return page


def _plain_text(file: BinaryIO, settings: Settings) -> str:
    check_size(file.seek(0, io.SEEK_END), settings)
    file.seek(0)
    with contextlib.suppress(UnicodeDecodeError):
        text = file.read().decode("utf-8-sig")
        if "\0" not in text:
            return text
    raise ServeError("it is neither a PDF nor text in UTF-8")


def _page_list(numbers: list[int]) -> str:
    """Name ascending page numbers, as in "pages 1, 3-5"."""
    if len(numbers) == 1:
        return f"page {numbers[0]}"
    runs = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return f"pages {', '.join(runs)}"
