"""The PDF reader's process. It carries out one order, on the socket that its argument names."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

import msgspec
import pypdfium2 as pdfium
from pypdfium2 import raw as pdfium_c

from mlxserve.media.pdf.figures import FigureFinder
from mlxserve.media.pdf.messages import Bitmap, Content, Order, Refusal, Render, Reply, Summary

_ENCRYPTED = (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)
# These are drawn on the page, or repeat another annotation, or describe a link.
_NOT_COMMENTS = (
    pdfium_c.FPDF_ANNOT_FREETEXT,
    pdfium_c.FPDF_ANNOT_WIDGET,
    pdfium_c.FPDF_ANNOT_POPUP,
    pdfium_c.FPDF_ANNOT_LINK,
)


def main() -> None:
    front = Connection(int(sys.argv[1]))
    file = io.BytesIO()
    while piece := front.recv_bytes():
        file.write(piece)
    order = msgspec.msgpack.decode(front.recv_bytes(), type=Order)
    threading.Thread(target=_end_with, args=[front], daemon=True).start()
    for reply in _replies(file.getvalue(), order):
        front.send_bytes(msgspec.msgpack.encode(reply))


def _end_with(front: Connection) -> None:
    """Exit when the front does, even in the middle of a page that never ends."""
    front.poll(None)
    os._exit(1)


def _replies(content: bytes, order: Order) -> Iterator[Reply]:
    try:
        pdf = pdfium.PdfDocument(content)
        if isinstance(order, Render):
            for index, size in order.sizes.items():
                yield _render(pdf, index, size)
            return
        yield Summary(len(pdf), pdf.count_attachments())
        figures = FigureFinder()
        for index in range(len(pdf)):
            yield _describe(pdf, index, figures)
    except pdfium.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            yield Refusal("it is an encrypted PDF: save a copy without a password")
        else:
            yield Refusal("it is a truncated or damaged PDF")


def _describe(pdf: pdfium.PdfDocument, index: int, figures: FigureFinder) -> Content:
    page = pdf[index]
    comments = [f"[Comment: {comment}]" for comment in _comments(page)]
    page = _flattened(pdf, index, page)
    text_page = page.get_textpage()
    # PDFium joins a word that is hyphenated at a line's end, and marks the place with U+0002.
    text = text_page.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    figure_area, largest_image = figures.measure(page, text_page)
    content = Content(
        text="\n".join(filter(None, [text, *comments])),
        width=page.get_width(),
        height=page.get_height(),
        is_blank=not pdfium_c.FPDFPage_CountObjects(page),
        figure_area=figure_area,
        largest_image=largest_image,
    )
    page.close()
    return content


def _render(pdf: pdfium.PdfDocument, index: int, size: tuple[int, int]) -> Bitmap:
    page = _flattened(pdf, index, pdf[index])
    width, height = page.get_size()
    image = page.render(min(size[0] / width, size[1] / height)).to_pil().convert("RGB")
    page.close()
    return Bitmap(image.width, image.height, image.tobytes())


def _flattened(pdf: pdfium.PdfDocument, index: int, page: pdfium.PdfPage) -> pdfium.PdfPage:
    """The page, with what was typed into its form fields and text boxes as part of it."""
    if pdfium_c.FPDFPage_Flatten(page, pdfium_c.FLAT_NORMALDISPLAY) != pdfium_c.FLATTEN_SUCCESS:
        return page
    page.close()
    return pdf[index]


def _comments(page: pdfium.PdfPage) -> Iterator[str]:
    """The text of a page's sticky notes and other comments, which is not drawn."""
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium_c.FPDFPage_GetAnnot(page, index)
        size = pdfium_c.FPDFAnnot_GetStringValue(annotation, b"Contents", None, 0)
        buffer = (pdfium_c.FPDF_WCHAR * (size // 2))()
        pdfium_c.FPDFAnnot_GetStringValue(annotation, b"Contents", buffer, size)
        kind = pdfium_c.FPDFAnnot_GetSubtype(annotation)
        pdfium_c.FPDFPage_CloseAnnot(annotation)
        comment = bytes(buffer).decode("utf-16-le", errors="replace").rstrip("\0").strip()
        if comment and kind not in _NOT_COMMENTS:
            yield comment


if __name__ == "__main__":
    main()
