"""Finds the pictures and drawings on a page, and tells them from rules, shading and logos."""

import ctypes
import hashlib
import itertools
from collections.abc import Iterator

import pypdfium2 as pdfium
from pypdfium2 import raw as pdfium_c

# A shape no thicker than this, in points, is a rule or an underline.
_RULE_POINTS = 3
# A page with more shapes than this is a drawing, whatever they are.
_MANY_SHAPES = 2000
_MAX_DEPTH = 64
# Its four corners, and perhaps the first again.
_RECTANGLE_POINTS = 5
_WHITE = 245

# Left, bottom, right and top.
Box = tuple[float, float, float, float]


class FigureFinder:
    """Measures the figures of a document's pages, in order."""

    def __init__(self) -> None:
        # An image that an earlier page had is a logo or a background.
        self._earlier_images: set[bytes] = set()

    def measure(
        self, page: pdfium.PdfPage, text: pdfium.PdfTextPage
    ) -> tuple[float, tuple[int, int]]:
        """Return the area of a page's figures, and the size in pixels of its largest image."""
        page_area = page.get_width() * page.get_height()
        area, largest, images = 0.0, (0, 0), set()
        for count, shape in enumerate(_shapes(page)):
            if count >= _MANY_SHAPES:
                area = page_area
                break
            left, bottom, right, top = box = _box_on_page(shape)
            if isinstance(shape, pdfium.PdfImage):
                largest = max(largest, shape.get_px_size(), key=lambda size: size[0] * size[1])
                digest = hashlib.sha256(shape.get_data()).digest()
                images.add(digest)
                is_figure = digest not in self._earlier_images
            else:
                is_rule = min(right - left, top - bottom) <= _RULE_POINTS
                is_figure = not is_rule and not _is_backdrop(shape, box, text)
            if is_figure:
                area += (right - left) * (top - bottom)
        self._earlier_images |= images
        return min(area, page_area), largest


def _shapes(page: pdfium.PdfPage) -> Iterator[pdfium.PdfObject]:
    kinds = [pdfium_c.FPDF_PAGEOBJ_IMAGE, pdfium_c.FPDF_PAGEOBJ_PATH, pdfium_c.FPDF_PAGEOBJ_SHADING]
    yield from page.get_objects(kinds, max_depth=_MAX_DEPTH)


def _box_on_page(shape: pdfium.PdfObject) -> Box:
    """A shape's bounds, which PDFium gives in the space of the form that holds it."""
    box: Box = shape.get_bounds()
    form = shape.container
    while form is not None:
        box, form = form.get_matrix().on_rect(*box), form.container
    return box


def _is_backdrop(shape: pdfium.PdfObject, box: Box, text: pdfium.PdfTextPage) -> bool:
    """Whether a shape is a rectangle that is white, or that frames or shades some text."""
    if shape.type != pdfium_c.FPDF_PAGEOBJ_PATH or not _is_rectangle(shape):
        return False
    fill_mode, is_stroked = ctypes.c_int(), ctypes.c_int()
    pdfium_c.FPDFPath_GetDrawMode(shape, fill_mode, is_stroked)
    rgba = [ctypes.c_uint() for _ in range(4)]
    pdfium_c.FPDFPageObj_GetFillColor(shape, *rgba)
    is_white = not is_stroked.value and min(channel.value for channel in rgba[:3]) >= _WHITE
    return is_white or bool(text.get_text_bounded(*box).strip())


def _is_rectangle(path: pdfium.PdfObject) -> bool:
    count = pdfium_c.FPDFPath_CountSegments(path)
    if not _RECTANGLE_POINTS - 1 <= count <= _RECTANGLE_POINTS:
        return False
    points = []
    for index in range(count):
        x, y = ctypes.c_float(), ctypes.c_float()
        pdfium_c.FPDFPathSegment_GetPoint(pdfium_c.FPDFPath_GetPathSegment(path, index), x, y)
        points.append((x.value, y.value))
    return all(a[0] == b[0] or a[1] == b[1] for a, b in itertools.pairwise(points))
