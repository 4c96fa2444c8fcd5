"""Reads documents: a text file, or a PDF's text, with pictures of the pages that have none.

PDFium is not thread-safe, even across documents. So all of this runs on one thread, and closes
what it opens, rather than leave that to a garbage collection on another.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import pypdfium2 as pdfium
from pypdfium2 import raw as pdfium_c

from mlxserve.media.budget import check_size
from mlxserve.media.pixels import Bounds, Pixels, check_source_size
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings

# PDF readers look this far into a file for its signature.
_HEADER_BYTES = 1024
_SIGNATURE = re.compile(rb"%PDF-\d\.\d\s*[\r\n%]|^%PDF-")
# 144 dots to the inch, at which small print is legible. A PDF's unit is 1/72 inch.
_SCALE = 2
# A decoded scan, or the page's bitmap, and a conversion of it, at four bytes a pixel.
_WORKING_BYTES = 8
_ENCRYPTED = (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)
_UNSEEN_PAGE = "[This page has no text, and you take no pictures.]"


@dataclass(frozen=True)
class PagePicture:
    """A page that is to be rendered."""

    width: int
    height: int
    # The largest image that rendering it decodes.
    source_pixels: int


@dataclass(frozen=True)
class DocumentPlan:
    """A document's text and the pages still to be rendered, with the memory that they take."""

    pages: list[str | PagePicture]

    @property
    def text_bytes(self) -> int:
        return sum(page.__sizeof__() for page in self.pages if isinstance(page, str))

    @property
    def kept_pixels(self) -> int:
        return sum(page.width * page.height for page in self._pictures)

    @property
    def working_bytes(self) -> int:
        sizes = (page.width * page.height + page.source_pixels for page in self._pictures)
        return max(sizes, default=0) * _WORKING_BYTES

    @property
    def _pictures(self) -> list[PagePicture]:
        return [page for page in self.pages if isinstance(page, PagePicture)]


def plan(
    file: BinaryIO, bounds: Bounds | None, settings: Settings, token: CancelToken
) -> DocumentPlan:
    """Read a document's text. `bounds` is None for a model that takes no pictures."""
    file.seek(0)
    if not _SIGNATURE.search(file.read(_HEADER_BYTES)):
        return DocumentPlan([_plain_text(file, settings)])
    pages: list[str | PagePicture] = []
    characters = 0
    with _open(file) as pdf:
        if len(pdf) > settings.pdf_max_pages:
            limit = settings.pdf_max_pages
            raise ServeError(f"it has {len(pdf)} pages, and --pdf-max-pages is {limit}")
        for index in range(len(pdf)):
            token.check()
            with _page(pdf, index) as page:
                text = _text(page)
                # A small file can draw the same compressed text on every page.
                check_size(characters := characters + len(text), settings)
                is_blank = not pdfium_c.FPDFPage_CountObjects(page)
                if text or is_blank:
                    pages.append(text)
                else:
                    pages.append(_picture(page, bounds) if bounds else _UNSEEN_PAGE)
    if not characters and _UNSEEN_PAGE in pages:
        raise ServeError("it is a PDF with no text, and this model takes no pictures")
    return DocumentPlan(pages)


def decode(file: BinaryIO, document_plan: DocumentPlan, token: CancelToken) -> list[str | Pixels]:
    """Return each page as its text, or else rendered."""
    decoded: list[str | Pixels] = []
    with _open(file) if document_plan.kept_pixels else contextlib.nullcontext() as pdf:
        for index, page in enumerate(document_plan.pages):
            token.check()
            decoded.append(page if isinstance(page, str) else _render(pdf, index, page))
    return decoded


def _plain_text(file: BinaryIO, settings: Settings) -> str:
    check_size(file.seek(0, io.SEEK_END), settings)
    file.seek(0)
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := file.read().decode("utf-8-sig")):
            return text
    raise ServeError("it is neither a PDF nor text in UTF-8")


def _open(file: BinaryIO) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            raise ServeError("it is an encrypted PDF: save a copy without a password") from None
        raise ServeError("it is a truncated or damaged PDF") from None


@contextlib.contextmanager
def _page(pdf: pdfium.PdfDocument, index: int) -> Iterator[pdfium.PdfPage]:
    """Load a page, with what was typed into its form fields and text boxes as part of it."""
    page = pdf[index]
    if pdfium_c.FPDFPage_Flatten(page, pdfium_c.FLAT_NORMALDISPLAY) == pdfium_c.FLATTEN_SUCCESS:
        page.close()
        page = pdf[index]
    with contextlib.closing(page):
        yield page


def _text(page: pdfium.PdfPage) -> str:
    with contextlib.closing(page.get_textpage()) as text_page:
        text: str = text_page.get_text_bounded()
    # PDFium joins a word that is hyphenated at a line's end, and marks the place with U+0002.
    return text.replace("\r\n", "\n").replace("\x02", "-").strip()


def _picture(page: pdfium.PdfPage, bounds: Bounds) -> PagePicture:
    images = page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE])
    sizes = [image.get_px_size() for image in images]
    for size in sizes:
        check_source_size(*size)
    largest = max((width * height for width, height in sizes), default=0)
    return PagePicture(*bounds.fit(*(_SCALE * side for side in page.get_size())), largest)


def _render(pdf: pdfium.PdfDocument, index: int, picture: PagePicture) -> Pixels:
    with _page(pdf, index) as page:
        width, height = page.get_size()
        scale = min(picture.width / width, picture.height / height)
        with contextlib.closing(page.render(scale)) as bitmap:
            return Pixels.of(bitmap.to_pil())
