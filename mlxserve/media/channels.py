"""Mixes a track's channels into one without losing any of them, or takes them apart."""

import av
import numpy as np
from numpy.typing import NDArray

# How long the mixer remembers how the channels agree.
_MEMORY_SECONDS = 1.0
# Channels that are correlated less than this are one sound with opposite signs.
_INVERTED = -0.5


class ChannelMixer:
    """Averages channels, having turned over any that is inverted and would cancel another.

    FFmpeg's own downmix would also take a recorder's fourth microphone for a subwoofer, and drop
    it.
    """

    def __init__(self) -> None:
        self._covariance = np.zeros((0, 0))
        self._signs = np.zeros(0, np.float32)

    def mix(self, frame: av.AudioFrame) -> av.AudioFrame:
        count = frame.layout.nb_channels
        if count == 1:
            return frame
        if count != len(self._signs):
            self._covariance, self._signs = np.zeros((count, count)), np.ones(count, np.float32)
        channels = _channels(frame)
        self._covariance *= np.exp(-frame.samples / frame.sample_rate / _MEMORY_SECONDS)
        self._covariance += channels @ channels.T
        self._update_signs()
        return _mono((self._signs / count) @ channels, frame.sample_rate)

    def _update_signs(self) -> None:
        powers = self._covariance.diagonal()
        loudest = powers.argmax()
        is_inverted = self._covariance[loudest] < _INVERTED * np.sqrt(powers * powers[loudest])
        signs = np.where(is_inverted, -1, 1).astype(np.float32)
        # The mix keeps its own sign when another channel becomes the loudest, or it would click.
        if self._signs @ self._covariance @ signs < 0:
            signs = -signs
        self._signs = signs


def split_channels(frame: av.AudioFrame) -> list[av.AudioFrame]:
    return [_mono(samples, frame.sample_rate) for samples in _channels(frame)]


def _mono(samples: NDArray[np.floating], rate: int) -> av.AudioFrame:
    plane = np.ascontiguousarray(samples[None], np.float32)
    frame = av.AudioFrame.from_ndarray(plane, format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def _channels(frame: av.AudioFrame) -> NDArray[np.float32]:
    """A frame's samples from -1 to 1, with a row for each channel."""
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(-1, frame.layout.nb_channels).T
    samples = values.astype(np.float32)
    if values.dtype.kind == "f":
        return np.nan_to_num(samples, copy=False, posinf=1, neginf=-1)
    samples /= 2 ** (frame.format.bits - 1)
    if values.dtype.kind == "u":
        samples -= 1
    return samples
