"""Makes the long 1080p clips of the `video` workload. Each repeats a few seconds of frames."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, RATE = 1920, 1080, 30
# x264's default distance between key frames.
_GROUP = 250
# Within its group, which is at this share of the clip. So no key frame shows the dialog.
_DIALOG_FRAMES, _DIALOG_PLACE = range(60, 180), 0.63
DIALOG_TEXT = "Error: the disk is full"


def write_pan(path: Path, seconds: int) -> None:
    """Write steady motion at 4 Mbit/s: a pan over a texture."""
    cells = np.random.default_rng(0).integers(0, 256, (90, 220, 3), dtype=np.uint8)
    texture = Image.fromarray(cells).resize((2640, HEIGHT), Image.Resampling.BICUBIC)

    def draw(number: int) -> Image.Image:
        shift = 2 * (number % _GROUP)
        return texture.crop((shift, 0, shift + WIDTH, HEIGHT))

    _write(path, draw, [0] * _num_groups(seconds), {"b": "4M"})


def write_screen(path: Path, seconds: int) -> None:
    """Write an editor with a blinking cursor, which a dialog covers at `dialog_times`."""
    editor = Image.new("RGB", (WIDTH, HEIGHT), (30, 30, 36))
    pen, font = ImageDraw.Draw(editor), ImageFont.load_default(26)
    for line in range(28):
        pen.text((60, 40 + 36 * line), f"total_{line} = add({line}, {line * 7})", "silver", font)

    def draw(number: int) -> Image.Image:
        image = editor.copy()
        pen = ImageDraw.Draw(image)
        if number % RATE < RATE // 2:
            pen.rectangle((520, 400, 532, 430), "white")
        if number - _GROUP in _DIALOG_FRAMES:
            pen.rectangle((460, 380, 1460, 700), "white", "red", 12)
            pen.text((960, 540), DIALOG_TEXT, "black", ImageFont.load_default(84), "mm")
        return image

    groups = [0] * _num_groups(seconds)
    groups[int(_DIALOG_PLACE * len(groups))] = 1
    _write(path, draw, groups, {})


def dialog_times(seconds: int) -> tuple[float, float]:
    """When the dialog opens and closes, in a screen recording of this length."""
    first = int(_DIALOG_PLACE * _num_groups(seconds)) * _GROUP
    return (first + _DIALOG_FRAMES.start) / RATE, (first + _DIALOG_FRAMES.stop) / RATE


def _num_groups(seconds: int) -> int:
    return max(seconds * RATE // _GROUP, 1)


def _write(
    path: Path, draw: Callable[[int], Image.Image], groups: list[int], options: dict[str, str]
) -> None:
    """Encode each distinct group once, as H.264, and then write them in the order of `groups`."""
    with av.open(path, "w", format="mp4") as container:
        options = options | {"preset": "veryfast", "g": str(_GROUP), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=RATE, options=options)
        stream.width, stream.height = WIDTH, HEIGHT
        packets = []
        for number in range(_GROUP * (max(groups) + 1)):
            frame = av.VideoFrame.from_ndarray(np.asarray(draw(number)), "rgb24")
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for place, group in enumerate(groups):
            shift = (place - group) * _GROUP
            for packet in packets[group * _GROUP : (group + 1) * _GROUP]:
                assert packet.pts is not None and packet.dts is not None
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = stream, Fraction(1, RATE)
                copy.pts, copy.dts = packet.pts + shift, packet.dts + shift
                copy.is_keyframe = packet.is_keyframe
                container.mux(copy)
