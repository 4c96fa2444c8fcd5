"""Converts colours to sRGB, which models are trained on: from HDR, a wide gamut or a profile.

FFmpeg can convert HDR too, but it takes seconds to build its table, and clips the highlights.
"""

import functools
import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Floats = NDArray[np.float32]

# The codes of ITU-T H.273, which video, HEIF, AVIF and PNG all use.
_PQ, _HLG = 16, 18
_BT2020, _DCI_P3, _DISPLAY_P3 = 9, 11, 12
_P3_TO_SRGB = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
_TO_SRGB = {
    _BT2020: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],
    _DCI_P3: _P3_TO_SRGB,
    _DISPLAY_P3: _P3_TO_SRGB,
}
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# In HDR, a white sheet of paper has this brightness, and the peak of HLG has the second.
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
# Light above this share of white is compressed, so that highlights keep their detail.
_KNEE = 0.8
_LEVELS = 2**16
# A few rows are converted at a time, to bound the memory that their floats take.
_STRIP_PIXELS = 2**16


class ColourTags(NamedTuple):
    """How a picture's values are to be read, as codes of ITU-T H.273."""

    primaries: int
    transfer: int

    @property
    def need_conversion(self) -> bool:
        return self.transfer in (_PQ, _HLG) or self.primaries in _TO_SRGB


def from_tags(rgba: NDArray[np.uint16], tags: ColourTags) -> Image.Image:
    """Convert rows of 16-bit RGBA to an image in sRGB."""
    result = (rgba >> 8).astype(np.uint8)
    matrix = np.array(_TO_SRGB.get(tags.primaries, np.eye(3)), np.float32)
    rows = max(_STRIP_PIXELS // rgba.shape[1], 1)
    for top in range(0, len(rgba), rows):
        light = _light_table(tags.transfer)[rgba[top : top + rows, :, :3]]
        if tags.transfer == _HLG:
            # HLG records the scene's light, which a display shows with a gamma of 1.2.
            luminance = (light @ _BT2020_LUMINANCE)[..., None]
            light *= luminance**0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
        light = light @ matrix.T
        if tags.transfer in (_PQ, _HLG):
            light = _compress_highlights(light)
        levels = (light.clip(0, 1) * (_LEVELS - 1)).astype(np.uint16)
        result[top : top + rows, :, :3] = _srgb_table()[levels]
    return Image.fromarray(result)


def from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an image with an ICC profile to sRGB. Like a browser, this ignores a bad profile."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
        if (mode == "CMYK") != (image.mode == "CMYK"):
            return image
        converted = ImageCms.profileToProfile(
            image.convert(mode), source, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except (OSError, ImageCms.PyCMSError):
        return image
    assert converted is not None
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


def _compress_highlights(light: Floats) -> Floats:
    """Bring any brightness under white. A pixel's channels scale together, to keep its hue."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    compressed: Floats = light * (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
    return compressed


@functools.cache
def _light_table(transfer: int) -> Floats:
    """The linear light of each 16-bit value, by ITU-R BT.2100 or else as sRGB."""
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    elif transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@functools.cache
def _srgb_table() -> NDArray[np.uint8]:
    """The sRGB value of each 16-bit level of linear light."""
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return (signal * 255).round().astype(np.uint8)
