"""Makes test images and videos, and the message parts that carry them."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def noise(seed, width=48, height=32):
    """An image of random colours, in cells coarse enough to survive scaling and pooling."""
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def encoded(image, format="PNG", **options):
    """An image as the bytes of a file."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def clip(*arguments, **options):
    """Encode images as a video file. The arguments are `_clip`'s.

    It runs on a thread of its own. As root, SVT-AV1 gives its caller's thread real-time priority,
    which every later server would inherit, and a sharded one would then starve the machine.
    """
    with ThreadPoolExecutor(1) as aside:
        return aside.submit(_clip, *arguments, **options).result()


def _clip(images, rate=2, codec="libx264rgb", format="mp4", times=None, setup=None, **muxer):
    """Encode images, losslessly by default. `times` gives each frame a timestamp, in seconds."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, options=_ENCODERS.get(codec, {}))
        stream.width, stream.height = images[0].size
        stream.pix_fmt = {"libx264rgb": "rgb24", "gif": "rgb8"}.get(codec, "yuv420p")
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(container, stream)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(times[number] * 1000) if times else number
            frame.time_base = Fraction(1, 1000 if times else rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def with_sound(seconds, samples=None, start=0):
    """A `setup` for `clip` that adds an audio track of these 16 kHz samples, or of silence."""

    def setup(container, stream):
        sound = container.add_stream("aac", rate=16000, layout="mono")
        plane = np.zeros(16000 * seconds, "<i2") if samples is None else samples
        frame = av.AudioFrame.from_ndarray(plane[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = 16000, 16000 * start
        container.mux([*sound.encode(frame), *sound.encode()])

    return setup


_ENCODERS = {
    "libx264rgb": {"qp": "0"},
    "libx264": {"g": "10"},
    "libx265": {"g": "10", "x265-params": "log-level=none"},
    "libvpx-vp9": {"g": "10"},
    "libsvtav1": {"g": "10"},
}


def data_uri(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def part(kind, source, **options):
    """A content part for an image, bytes, a path or a URL."""
    if isinstance(source, Image.Image):
        source = encoded(source)
    url = data_uri(source) if isinstance(source, bytes) else str(source)
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **options}}


def picture(source, **options):
    return part("image", source, **options)


def video(source, **options):
    return part("video", source, **options)


def asking(*parts, role="user"):
    """A conversation of one message, made of these parts. A string becomes a text part."""
    content = [{"type": "text", "text": item} if isinstance(item, str) else item for item in parts]
    return [{"role": role, "content": content}]
