"""What images and video frames share: size limits, and the decoded RGB."""

import hashlib
import math
from dataclasses import dataclass

from PIL import Image

from mlxserve.protocol.errors import ServeError

# Enough for a 108-megapixel phone. Judged from the header, before anything is decoded.
MAX_SOURCE_PIXELS = 120_000_000


@dataclass(frozen=True)
class Bounds:
    """Limits on an image's pixel count and on its longest edge."""

    pixels: int
    edge: int | None = None

    def fit(self, width: float, height: float) -> tuple[int, int]:
        """Return the largest size within the bounds that keeps the aspect ratio.

        It never enlarges.
        """
        longest = max(width, height)
        scale = min(1, math.sqrt(self.pixels / (width * height)), (self.edge or longest) / longest)
        return max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6))


@dataclass(frozen=True)
class Pixels:
    """A decoded image in RGB, with a digest of its content."""

    width: int
    height: int
    rgb: bytes
    digest: bytes

    @classmethod
    def of(cls, image: Image.Image) -> "Pixels":
        """Convert an image, putting any transparency on white so that dark text stays readable."""
        if image.mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return cls.of_rgb(*image.size, image.convert("RGB").tobytes())

    @classmethod
    def of_rgb(cls, width: int, height: int, rgb: bytes) -> "Pixels":
        digest = hashlib.sha256(b"%dx%d" % (width, height))
        digest.update(rgb)
        return cls(width, height, rgb, digest.digest())


def check_source_size(width: int, height: int) -> None:
    if width * height > MAX_SOURCE_PIXELS:
        raise ServeError(
            f"it has {width} x {height} pixels, over the {MAX_SOURCE_PIXELS // 10**6} megapixels "
            "that are decoded"
        )
