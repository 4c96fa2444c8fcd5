"""What the front and the PDF reader send each other, after the file's own bytes."""

from msgspec import Struct


class Describe(Struct, tag=True):
    """Asks for a Summary, and then each page's Content."""


class Render(Struct, tag=True):
    """Asks for a Bitmap of each of these pages."""

    # By each page's index, the most pixels across and down.
    sizes: dict[int, tuple[int, int]]


class Summary(Struct, tag=True):
    """What a PDF holds."""

    num_pages: int
    num_attachments: int


class Content(Struct, tag=True):
    """What one page holds. Lengths are in points, of 1/72 inch."""

    text: str
    width: float
    height: float
    is_blank: bool
    # How much of it is pictures and drawings, which its text does not convey.
    figure_area: float
    # The largest image that rendering it decodes, in pixels.
    largest_image: tuple[int, int]


class Bitmap(Struct, tag=True):
    """A rendered page."""

    width: int
    height: int
    rgb: bytes


class Refusal(Struct, tag=True):
    """Why the file cannot be read."""

    message: str


Order = Describe | Render
Reply = Summary | Content | Bitmap | Refusal
