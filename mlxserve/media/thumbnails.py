"""Small copies of a video's frames, and where two of them differ by more than noise."""

from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

# In 1080p a cell is 15 pixels square, so a line of text shows, and a sensor's noise averages out.
WIDTH, HEIGHT = 128, 72
# A cell has changed if it moved by this many levels of 255, or by up to the second in heavy noise.
_MIN_LEVELS, _MAX_LEVELS = 10, 22
# A camera's exposure may move the whole picture by this much.
_EXPOSURE_LEVELS = 12


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """A frame in YUV 4:2:0, and the time from which and until which it is on screen."""

    time: float
    until: float
    luma: NDArray[np.uint8]
    chroma: NDArray[np.uint8]

    @classmethod
    def of(
        cls, frame: av.VideoFrame, time: float, until: float, scaler: VideoReformatter
    ) -> "Thumbnail":
        small = scaler.reformat(frame, WIDTH, HEIGHT, "yuv420p", interpolation="AREA", threads=1)
        planes = small.to_ndarray().astype(np.uint8)
        return cls(time, until, planes[:HEIGHT], planes[HEIGHT:].reshape(2, HEIGHT // 2, -1))

    def colours(self) -> NDArray[np.float64]:
        """The share of the picture in each of 512 colours, which motion hardly changes."""
        luma, (blue, red) = self.luma[::2, ::2].astype(int), self.chroma.astype(int)
        # The offset puts grey in the middle of a bin.
        bins = luma // 32 * 64 + (blue + 16) // 32 % 8 * 8 + (red + 16) // 32 % 8
        shares: NDArray[np.float64] = np.bincount(bins.ravel(), minlength=512) / bins.size
        return shares


def changed_cells(first: Thumbnail, second: Thumbnail) -> Mask:
    """The cells in which two thumbnails differ."""
    luma = second.luma.astype(np.int16) - first.luma
    exposure = np.clip(np.median(luma[::4, ::4]), -_EXPOSURE_LEVELS, _EXPOSURE_LEVELS)
    luma = np.abs(luma - int(exposure))
    threshold = np.clip(6 * np.median(luma[::4, ::4]), _MIN_LEVELS, _MAX_LEVELS)
    chroma = np.abs(second.chroma.astype(np.int16) - first.chroma).max(axis=0)
    changed: Mask = (luma > threshold) | (chroma > threshold).repeat(2, 0).repeat(2, 1)
    return changed


def is_blend(before: Thumbnail, middle: Thumbnail, after: Thumbnail) -> bool:
    """Whether a thumbnail shows nothing but a mix of two others, as in a dissolve or a wipe."""
    low, high = np.minimum(before.luma, after.luma), np.maximum(before.luma, after.luma)
    low_chroma = np.minimum(before.chroma, after.chroma)
    high_chroma = np.maximum(before.chroma, after.chroma)
    nearest_mix = Thumbnail(
        0, 0, middle.luma.clip(low, high), middle.chroma.clip(low_chroma, high_chroma)
    )
    return bool(changed_cells(nearest_mix, middle).mean() < 0.001)


def widened(mask: Mask, rows: int, columns: int) -> Mask:
    """A mask that also has the cells within this many rows and columns of the given one's."""
    padded = np.pad(mask, ((rows, rows), (columns, columns)))
    taller = np.any([padded[row : row + HEIGHT] for row in range(2 * rows + 1)], axis=0)
    shifted = [taller[:, column : column + WIDTH] for column in range(2 * columns + 1)]
    wider: Mask = np.any(shifted, axis=0)
    return wider
