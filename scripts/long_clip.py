"""Measure what 16 frames of a 10-minute 1080p clip cost the front process.

uv run scripts/long_clip.py [-m MODEL] [--clip FILE]
"""

import argparse
import base64
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from PIL import Image
from responsiveness import COMMAND, health_during, peak_megabytes, post, timed

from mlxserve.bench.process import free_port, launch
from mlxserve.bench.report import machine
from mlxserve.cli.resolve import resolve_model
from mlxserve.settings.declared import Settings

RATE, SECONDS = 30, 600
# x264's default distance between key frames.
GROUP = 250


def make_clip(path: Path) -> None:
    """Write an H.264 pan over a texture. One group of frames is encoded, and then repeated."""
    cells = np.random.default_rng(0).integers(0, 256, (90, 220, 3), dtype=np.uint8)
    texture = Image.fromarray(cells).resize((2640, 1080), Image.Resampling.BICUBIC)
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "g": str(GROUP), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=RATE, options=options)
        stream.width, stream.height, stream.bit_rate = 1920, 1080, 4_000_000
        packets = []
        for number in range(GROUP):
            frame = av.VideoFrame.from_image(texture.crop((2 * number, 0, 2 * number + 1920, 1080)))
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for first in range(0, RATE * SECONDS, GROUP):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts, copy.dts = packet.pts + first, packet.dts + first
                copy.is_keyframe = packet.is_keyframe
                container.mux(copy)


def decode_all(path: Path) -> None:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass


def body(url: str) -> bytes:
    content = [{"type": "video_url", "video_url": {"url": url}}]
    return json.dumps({"messages": [{"role": "user", "content": content}]}).encode()


def measure(http: httpx.Client, front: psutil.Process, content: bytes, repeats: int) -> str:
    """Report the front process's decoding time, peak memory and /health latency.

    /apply-template only decodes the frames. input_tokens also sends them to the worker.
    """
    with peak_megabytes(front) as sizes:
        times = [timed(lambda: post(http, "/apply-template", content)) for _ in range(repeats)]
        health = health_during(http, "/v1/chat/completions/input_tokens", content)
    return (
        f"{statistics.median(times) / 1000:.2f} s, front's peak {max(sizes):.0f} MB, "
        f"/health {statistics.median(health):.1f} ms and at worst {max(health):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--clip", type=Path, help="a clip of your own")
    parser.add_argument("--repeats", type=int, default=3, metavar="N")
    arguments = parser.parse_args()
    entry, port = resolve_model(Settings(model=arguments.model)), free_port()
    with tempfile.TemporaryDirectory() as scratch:
        clip = (arguments.clip or Path(scratch) / "clip.mp4").resolve()
        if not arguments.clip:
            make_clip(clip)
        print(f"{machine()}\na clip of {clip.stat().st_size / 2**20:.0f} MB")
        print(f"every frame: {timed(lambda: decode_all(clip)) / 1000:.1f} s")
        command = [COMMAND, "serve", "-m", str(entry.path), "--port", str(port)]
        settings = {"MLXSERVE_CONFIG": os.devnull, "MLXSERVE_VIDEO_DIR_ALLOWLIST": str(clip.parent)}
        with (
            launch(command, port, settings) as pid,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http,
        ):
            http.post("/models/load", json={}).raise_for_status()
            time.sleep(1)
            front = psutil.Process(pid)
            print(f"idle: front {front.memory_info().rss / 2**20:.0f} MB")
            print("as a file:", measure(http, front, body(str(clip)), arguments.repeats))
            inline = body("data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode())
            print("as a data URI:", measure(http, front, inline, arguments.repeats))


if __name__ == "__main__":
    main()
