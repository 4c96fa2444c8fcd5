"""Seeded clips with known events: slides, a screen, a fixed camera, and steady motion.

The thresholds in `media/scenes.py` and `media/scan.py` were chosen on other clips, of another size
and drawn by other code. Keep it so: these are the ones that are scored.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tests.support.media import clip

WIDTH, HEIGHT, RATE, SECONDS = 256, 144, 4, 48
KINDS = ("slides", "screen", "camera", "motion")
# The codec, its container, its options, and whether the frame rate varies.
ENCODINGS = [
    ("libx264", "mp4", {"preset": "veryfast", "g": "33"}, False),
    ("libx264", "matroska", {"preset": "veryfast", "g": "4"}, False),
    ("libx264", "mp4", {"preset": "veryfast", "g": "60", "sc_threshold": "0"}, True),
    ("libx264", "mpegts", {"preset": "ultrafast", "g": "16"}, False),
    ("libx265", "mov", {"preset": "ultrafast", "g": "24", "x265-params": "log-level=none"}, False),
    ("libvpx-vp9", "webm", {"deadline": "realtime", "cpu-used": "8", "g": "40"}, True),
    ("libvpx", "webm", {"deadline": "realtime", "cpu-used": "8", "g": "20"}, True),
    ("mpeg4", "avi", {"g": "12", "qmax": "6"}, False),
]


@dataclass
class Footage:
    content: bytes
    # When each slide, dialog or visitor is in full view.
    events: list[tuple[float, float]]


def footage(kind, number):
    """The clip of this kind in the encoding that has this number."""
    codec, format, options, is_variable = ENCODINGS[number]
    rng = np.random.default_rng([9000, KINDS.index(kind), number])
    draw, events = globals()[kind](rng)
    times = np.arange(SECONDS * RATE) / RATE
    if is_variable:
        times = [0, *(time + 0.1 * rng.random() for time in times[1:] if rng.random() < 0.7)]

    def setup(_, stream):
        stream.codec_context.options = options

    images = [draw(time) for time in times]
    content = clip(images, RATE, codec, format, times if is_variable else None, setup)
    return Footage(content, events)


def _lettering(rng, length):
    return "".join(rng.choice(list("abcdefghiklmnoprstuvw   "), length))


def _texture(rng, width, height, cell):
    cells = rng.integers(40, 220, (height // cell, width // cell, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)


def _two_events(rng):
    starts = rng.uniform(3, 16), rng.uniform(26, 40)
    return [(start, start + rng.uniform(3, 5)) for start in starts]


def slides(rng):
    """Five slides of one design, each pushed off by the next, wiped or cut."""
    paper, ink = [("ivory", "dimgray"), ("midnightblue", "white")][rng.integers(2)]
    deck = []
    for _ in range(5):
        slide = Image.new("RGB", (WIDTH, HEIGHT), paper)
        pen = ImageDraw.Draw(slide)
        pen.text((16, 10), _lettering(rng, 14), ink, ImageFont.load_default(14))
        heights = rng.integers(10, 70, 4)
        for index, height in enumerate(heights):
            pen.rectangle((40 + 30 * index, 125 - height, 58 + 30 * index, 125), "teal")
        deck.append(slide)
    lengths = 4 + (SECONDS - 20) * rng.dirichlet(np.ones(5))
    starts = [0, *np.cumsum(lengths)]
    transition, is_push = rng.choice([0.01, 0.5, 0.9]), rng.random() < 0.5

    def draw(time):
        index = np.searchsorted(starts, time, "right") - 1
        edge = int(WIDTH * (time - starts[index]) / transition)
        if index == 0 or edge >= WIDTH:
            return deck[index]
        image = deck[index].copy()
        old = (0, 0, WIDTH - edge, HEIGHT) if is_push else (edge, 0, WIDTH, HEIGHT)
        image.paste(deck[index - 1].crop(old), (edge, 0))
        return image

    # The last of a transition changes only the margin.
    return draw, [
        (start and start + 0.7 * transition, end) for start, end in itertools.pairwise(starts)
    ]


def screen(rng):
    """A light document with a clock and a blinking cursor, and two brief dialogs."""
    page, font = Image.new("RGB", (WIDTH, HEIGHT), "white"), ImageFont.load_default(7)
    ImageDraw.Draw(page).text(
        (8, 4), "\n".join(_lettering(rng, 50) for _ in range(11)), "black", font
    )
    events = _two_events(rng)
    dialogs = [(rng.integers(10, 170), rng.integers(10, 100), _lettering(rng, 12)) for _ in events]

    def draw(time):
        image = page.copy()
        pen = ImageDraw.Draw(image)
        pen.text((WIDTH - 24, HEIGHT - 10), f"9:{int(time):02}", "black", font)
        if time % 1 < 0.5:
            pen.line((120, 60, 120, 66), "black")
        for (start, end), (x, y, text) in zip(events, dialogs, strict=True):
            if start <= time < end:
                pen.rectangle((x, y, x + 60, y + 24), "gainsboro", "gray")
                pen.text((x + 4, y + 8), text, "darkred", font)
        return image

    return draw, events


def camera(rng):
    """A fixed view with coloured noise and flicker, through which two visitors walk."""
    view = _texture(rng, WIDTH, HEIGHT, 16)
    grain = rng.normal(0, rng.uniform(3, 9), (2 * HEIGHT, 2 * WIDTH, 3)).astype(np.int16)
    events = _two_events(rng)
    coats = [tuple(rng.integers(0, 90, 3).tolist()) for _ in events]

    def draw(time):
        image = view.copy()
        for (start, end), coat in zip(events, coats, strict=True):
            if start <= time < end:
                x = 200 - 160 * (time - start) / (end - start)
                ImageDraw.Draw(image).ellipse((x, 70, x + 14, 110), coat)
        top, left = rng.integers(HEIGHT), rng.integers(WIDTH)
        noisy = np.asarray(image) + grain[top : top + HEIGHT, left : left + WIDTH]
        return Image.fromarray((noisy + rng.integers(-2, 3)).clip(0, 255).astype(np.uint8))

    return draw, events


def motion(rng):
    """A view that turns steadily, or a ball that circles in front of a still one."""
    view, speed, turns = _texture(rng, 320, 320, 20), rng.uniform(8, 20), rng.random() < 0.5

    def draw(time):
        if turns:
            return view.rotate(speed * time).crop((32, 88, 32 + WIDTH, 88 + HEIGHT))
        image = view.crop((0, 0, WIDTH, HEIGHT))
        x, y = 120 + 100 * np.cos(speed * time / 20), 64 + 50 * np.sin(speed * time / 20)
        ImageDraw.Draw(image).ellipse((x, y, x + 18, y + 18), "white", "black")
        return image

    return draw, []
