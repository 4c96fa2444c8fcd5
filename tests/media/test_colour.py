"""Frames and pictures have the colours that a player or a browser shows."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.media.test_image import decoded
from tests.media.test_video import frames
from tests.support.media import RED, WHITE, encoded

BRICK = (200, 60, 40)
# BRICK's values in Display P3.
BRICK_IN_P3 = (185, 71, 51)
SRGB_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
BT2020_LUMA, BT709_LUMA = np.array([0.2627, 0.678, 0.0593]), np.array([0.2126, 0.7152, 0.0722])


def nits(colour):
    """The light of an sRGB colour on an HDR display, in BT.2020's primaries."""
    return SRGB_TO_BT2020 @ ((np.array(colour) / 255 + 0.055) / 1.055) ** 2.4 * 203


def pq(light):
    power = (light / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(light):
    scene = light / 1000 * (light @ BT2020_LUMA / 1000) ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def shown(signals, luma, **tags):
    """Encode a 10-bit frame of each R'G'B' signal, and return the colours that are sampled."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=2, width=64, height=64)
        stream.pix_fmt = "yuv420p10le"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number, signal in enumerate(signals):
            y = signal @ luma
            cb, cr = (signal[2] - y) / (2 - 2 * luma[2]), (signal[0] - y) / (2 - 2 * luma[0])
            frame = av.VideoFrame(64, 64, "yuv420p10le")
            levels = 64 + 876 * y, 512 + 896 * cb, 512 + 896 * cr
            for plane, level in zip(frame.planes, levels, strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(level), "<u2").tobytes())
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return [image.getpixel((9, 9)) for image in frames(buffer.getvalue()).values()]


@pytest.mark.parametrize(("curve", "code"), [(pq, 16), (hlg, 18)])
def test_an_hdr_clip_keeps_its_colours_and_its_highlights(curve, code):
    colours = [BRICK, (40, 160, 60), (50, 80, 200), (128, 128, 128), (30, 30, 30)]
    lights = [*map(nits, colours), nits(WHITE), 2 * nits(WHITE), 4 * nits(WHITE)]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": code}
    *seen, white, bright, brighter = shown(map(curve, lights), BT2020_LUMA, **tags)
    assert np.array(seen) == pytest.approx(np.array(colours), abs=5)
    assert 235 < white[1] < bright[1] < brighter[1]


def test_a_clips_own_matrix_is_used():
    (green,) = shown([np.array([40, 200, 60]) / 255], BT709_LUMA, colorspace=1)
    assert green == pytest.approx((40, 200, 60), abs=4)


def display_p3():
    """An ICC profile of Display P3: that of sRGB, with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_a_colour_profile_is_applied(format):
    content = encoded(Image.new("RGB", (64, 64), BRICK_IN_P3), format, icc_profile=display_p3())
    assert decoded(content).getpixel((9, 9)) == pytest.approx(BRICK, abs=5)


def test_colour_tags_are_applied():
    picture, chunks = Image.new("RGB", (64, 64), BRICK_IN_P3), PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    avif = encoded(picture, "AVIF").replace(b"colrnclx\0\1", b"colrnclx\0\x0c")
    heif = encoded(picture, "HEIF", color_primaries=12, transfer_characteristics=13)
    for content in (encoded(picture, pnginfo=chunks), avif, heif):
        assert decoded(content).getpixel((9, 9)) == pytest.approx(BRICK, abs=5)


def test_a_profile_keeps_transparency_and_a_bad_one_is_ignored():
    clear = encoded(Image.new("RGBA", (8, 8)), icc_profile=display_p3())
    assert decoded(clear).getpixel((1, 1)) == WHITE
    for mode, profile in (("RGB", b"nonsense"), ("CMYK", display_p3())):
        red = encoded(Image.new("RGB", (8, 8), RED).convert(mode), "TIFF", icc_profile=profile)
        assert decoded(red).getpixel((1, 1)) == RED
