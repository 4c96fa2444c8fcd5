"""Writes small PDFs by hand, so that the reader under test has no part in making them."""

import base64

_PAGE = (
    b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 100] /Contents %d 0 R %b "
    b"/Resources << /Font << /F 3 0 R >> /XObject << /X 4 0 R >> >> >>"
)
_FONT = b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"
# Its hashes match no password, not even the empty one that readers try.
_ENCRYPT = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%b) /U (%b) >> /ID [(a) (a)]" % (
    b"o" * 32,
    b"u" * 32,
)


def pdf(*pages, field=None, comment=None, form=b"", encrypted=False):
    """A PDF with a page for each argument: its text, or for a scan its colour as (r, g, b).

    A page may also be drawing operators as bytes, or a list of any of these. `field` is what was
    typed into a form field on each page, `comment` a sticky note, and `form` what `/X Do` draws.
    """
    objects = [b"<< /Type /Catalog /Pages 2 0 R >>", b"", _FONT]
    objects.append(_stream(form, b"/Subtype /Form /BBox [0 0 200 100]"))
    widget = b""
    if comment:
        widget = b"/Annots [<< /Subtype /Text /Rect [0 0 9 9] /Contents (%b) >>]" % comment.encode()
    if field:
        entries = b"/Subtype /Form /BBox [0 0 180 40] /Resources << /Font << /F 3 0 R >> >>"
        objects.append(_stream(_drawing(field, height=10), entries))
        widget = b"/Annots [<< /Subtype /Widget /FT /Tx /Rect [0 0 180 40] /AP << /N 5 0 R >> >>]"
    kids = []
    for page in pages:
        objects += [_stream(_drawing(page)), _PAGE % (len(objects) + 1, widget)]
        kids.append(b"%d 0 R" % len(objects))
    objects[1] = b"<< /Type /Pages /Count %d /Kids [%b] >>" % (len(kids), b" ".join(kids))

    content, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(content)
        content += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R %b >>\n" % (len(objects) + 1, _ENCRYPT * encrypted)
    return content + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(content)


def bomb():
    """A small PDF that takes PDFium gigabytes, since each use of a form is a copy of it."""
    return pdf(b"/X Do " * 30_000, form=b"0 0 9 9 re f " * 300)


def encoded(content):
    return base64.b64encode(content).decode()


def data_uri(content):
    return f"data:application/pdf;base64,{encoded(content)}"


def _drawing(page, height=70):
    if isinstance(page, bytes):
        return page
    if isinstance(page, list):
        return b"\n".join(b"q %b Q" % _drawing(layer) for layer in page)
    if isinstance(page, tuple):
        pixel = bytes(page).hex().encode()
        return b"200 0 0 100 0 0 cm BI /W 1 /H 1 /CS /RGB /BPC 8 /F /AHx ID %b> EI" % pixel
    lines = b" ".join(b"(%b) Tj 0 -14 Td" % line.encode("cp1252") for line in page.splitlines())
    return b"BT /F 12 Tf 10 %d Td %b ET" % (height, lines) if page else b""


def _stream(content, entries=b""):
    return b"<< /Length %d %b >>\nstream\n%b\nendstream" % (len(content), entries, content)
