"""Decoding still images."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mlxserve.media import image
from mlxserve.media.pixels import Bounds
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError
from tests.support.media import BLUE, RED, WHITE, encoded, noise


def decoded(content, bounds=None):
    file = io.BytesIO(content)
    pixels = image.decode(file, image.plan(file, bounds or Bounds(4_000_000)), CancelToken())
    return Image.frombytes("RGB", (pixels.width, pixels.height), pixels.rgb)


def near(colour):
    return pytest.approx(colour, abs=6)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF"])
def test_each_format(format):
    picture = decoded(encoded(Image.new("RGB", (64, 40), RED), format))
    assert (picture.size, picture.getpixel((9, 9))) == ((64, 40), near(RED))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    stored = noise(0, 64, 128)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(stored)
    picture = decoded(encoded(stored, format, exif=stored.getexif().tobytes(), quality=95))
    assert picture.size == upright.size
    assert np.abs(np.asarray(picture, int) - np.asarray(upright)).mean() < 8


def test_a_photograph_stored_on_its_side():
    stored = noise(0, 1200, 1800)
    stored.getexif()[ExifTags.Base.Orientation] = 6
    assert decoded(encoded(stored, "JPEG", exif=stored.getexif().tobytes())).size == (1800, 1200)


@pytest.mark.parametrize(
    ("mode", "clear", "ink", "options"),
    [
        ("RGBA", (0, 0, 0, 0), (9, 9, 9, 255), {}),
        ("LA", (0, 0), (9, 255), {}),
        ("P", (0, 0, 0), (9, 9, 9), {"transparency": 0}),
        ("RGB", (0, 0, 0), (9, 9, 9), {"transparency": (0, 0, 0)}),
        ("L", 0, 9, {"transparency": 0}),
        ("I;16", 0, 9 * 257, {"transparency": 0}),
    ],
)
def test_transparency_is_white(mode, clear, ink, options):
    drawing = Image.new(mode, (8, 8), clear)
    drawing.putpixel((1, 1), ink)
    picture = decoded(encoded(drawing, **options))
    assert (picture.getpixel((0, 0)), picture.getpixel((1, 1))) == (WHITE, (9, 9, 9))


@pytest.mark.parametrize(
    ("mode", "value", "format"),
    [("I;16", 2**15, "PNG"), ("I;16B", 2**15, "TIFF"), ("F", 0.5, "TIFF")],
)
def test_high_bit_depth_grey_is_scaled_not_clipped(mode, value, format):
    dtype = {"I;16": "<u2", "I;16B": ">u2", "F": "f4"}[mode]
    grey = Image.fromarray(np.full((8, 8), value, dtype))
    assert decoded(encoded(grey, format)).getpixel((0, 0)) == near((128, 128, 128))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_red_stays_red(format):
    red = Image.new("CMYK", (16, 16), (0, 255, 255, 0))
    assert decoded(encoded(red, format)).getpixel((0, 0)) == near(RED)


@pytest.mark.parametrize(
    ("size", "bounds", "scaled"),
    [
        ((6000, 4000), Bounds(4_000_000), (2449, 1632)),
        ((2560, 1440), Bounds(4_000_000), (2560, 1440)),
        ((3000, 1500), Bounds(4_000_000, 2048), (2048, 1024)),
        ((9000, 2), Bounds(4_000_000, 512), (512, 1)),
    ],
)
def test_scaling_keeps_the_shape_and_never_enlarges(size, bounds, scaled):
    assert decoded(encoded(Image.new("RGB", size, BLUE), "JPEG"), bounds).size == scaled


def test_a_phones_jpeg_with_a_second_image_is_its_first():
    photo, gain_map = Image.new("RGB", (32, 32), RED), Image.new("RGB", (16, 16), BLUE)
    content = encoded(photo, "MPO", save_all=True, append_images=[gain_map])
    assert decoded(content).getpixel((0, 0)) == near(RED)


@pytest.mark.parametrize("format", ["WEBP", "PNG", "TIFF"])
def test_further_frames_are_not_dropped_in_silence(format):
    with pytest.raises(ServeError, match="several pictures"):
        decoded(encoded(noise(0), format, save_all=True, append_images=[noise(1)]))


def test_a_format_that_would_run_another_program_is_not_read():
    with pytest.raises(ServeError, match="not a picture"):
        decoded(encoded(noise(0), "EPS"))
