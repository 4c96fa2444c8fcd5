"""Decodes still images, whose format is told from their content."""

import io
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from mlxserve.media.colour import ColourTags, from_profile, from_tags
from mlxserve.media.pixels import Bounds, Pixels, check_source_size
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Our own limit is a clear error, where Pillow's starts as a warning.
Image.MAX_IMAGE_PIXELS = None

# Not all that Pillow reads: for EPS, it runs another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
# In these, further images are a photo's depth map or gain map, and not further content.
_PHOTOS = ("MPO", "HEIF")
# The decoder's buffer, and two conversions of it, at four bytes a pixel.
_WORKING_BYTES = 12
_HEADER_BYTES = 2**16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImagePlan:
    """What decoding an image will produce, and the memory that it will take."""

    bounds: Bounds
    source_size: tuple[int, int]
    kept_pixels: int
    working_bytes: int
    # A HEIF file may be a burst or an album, of which only the primary picture is decoded.
    num_pictures: int = 1

    def notices(self, label: str) -> list[str]:
        if self.num_pictures == 1:
            return []
        return [f"left out all but the main one of the {self.num_pictures} images in {label}"]


def plan(file: BinaryIO, bounds: Bounds) -> ImagePlan | None:
    """Plan the decoding from the header alone. Returns None for an animated GIF, a video."""
    stored = file.seek(0, io.SEEK_END)
    with _open(file) as image:
        if getattr(image, "is_animated", False) and image.format not in _PHOTOS:
            if image.format == "GIF":
                return None
            raise ServeError(
                f"this {image.format} file holds several pictures: send each as a part of its own, "
                "or all as a video"
            )
        source_size = image.size
        width, height = bounds.fit(*source_size)
        image.draft(None, (width, height))
        working = image.width * image.height * _WORKING_BYTES + stored
        num_pictures = getattr(image, "n_frames", 1) if image.format == "HEIF" else 1
        return ImagePlan(bounds, source_size, width * height, working, num_pictures)


def decode(file: BinaryIO, image_plan: ImagePlan, token: CancelToken) -> Pixels:
    """Decode an image to upright sRGB, scaled to the plan's bounds."""
    with _open(file) as opened:
        if opened.size != image_plan.source_size:
            raise ServeError("the file changed while it was read")
        size = image_plan.bounds.fit(*opened.size)
        # A JPEG decodes straight to a half, a quarter or an eighth of its size.
        opened.draft(None, size)
        opened.load()
        token.check()
        transpose = _UPRIGHT.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        image: Image.Image = opened
        if opened.mode[0] in "IF":
            image = _eight_bits(opened)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        profile = opened.info.get("icc_profile")
        if image.mode != mode and not (image.mode == "CMYK" and profile):
            image = image.convert(mode)
        image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
        tags = _colour_tags(file, opened)
    if tags and tags.need_conversion:
        image = from_tags(np.asarray(image.convert("RGBA"), np.uint16) * np.uint16(257), tags)
    elif profile:
        image = from_profile(image, profile)
    if transpose is not None:
        image = image.transpose(transpose)
    return Pixels.of(image)


def is_picture(file: BinaryIO) -> bool:
    """Whether a file starts as a picture in a format that is read."""
    file.seek(0)
    try:
        Image.open(file, formats=_FORMATS)
    except (OSError, ValueError):
        return False
    return True


def _open(file: BinaryIO) -> Image.Image:
    file.seek(0)
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ServeError(
            f"it is damaged, or not a picture in a format that is read ({', '.join(_FORMATS)})"
        ) from None
    check_source_size(*image.size)
    return image


def _colour_tags(file: BinaryIO, image: Image.Image) -> ColourTags | None:
    """Read the tags that a file may have in the place of a profile. Pillow knows only HEIF's."""
    if nclx := image.info.get("nclx_profile"):
        return ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"])
    file.seek(0)
    head = file.read(_HEADER_BYTES)
    if image.format == "PNG":
        found = head.partition(b"IDAT")[0].partition(b"\0\0\0\4cICP")[2]
        if len(found) >= 2:
            return ColourTags(*found[:2])
    if image.format == "AVIF" and "icc_profile" not in image.info:
        found = head.partition(b"colrnclx")[2]
        if len(found) >= 4:
            return ColourTags(*struct.unpack_from(">HH", found))
    return None


def _eight_bits(grey: Image.Image) -> Image.Image:
    """Scale a 16-bit or float image to 8 bits. Pillow would clip it, to nearly all white."""
    values = np.asarray(grey)
    ranges = (65535,) if grey.mode.startswith("I;16") else (1, 255, 65535)
    peak = values.max()
    white = next((top for top in ranges if peak <= top), peak)
    scaled = np.nan_to_num(values * np.float32(255 / white), copy=False).clip(0, 255).round()
    if "transparency" in grey.info:
        scaled[values == grey.info["transparency"]] = 255
    return Image.fromarray(scaled.astype(np.uint8))
