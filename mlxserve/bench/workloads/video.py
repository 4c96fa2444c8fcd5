"""The workload that times choosing the frames of a long clip, and using that clip again."""

import asyncio
import time
from pathlib import Path

import psutil

from mlxserve.bench.trial import Trial

_POLL_SECONDS = 0.02


async def long_clips(trial: Trial) -> None:
    """Measure the front on 1080p clips, through /apply-template, which runs no model."""
    # PyAV is slow to import.
    from mlxserve.bench import footage

    seconds = trial.plan.video_seconds
    scratch = Path(trial.server.variables["MLXSERVE_CACHE_DIR"]).parent
    folder = (trial.plan.clips_folder or scratch / "clips").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    trial.server.variables["MLXSERVE_VIDEO_DIR_ALLOWLIST"] = str(folder)
    for name, file, write, length in (
        ("a pan", "pan", footage.write_pan, seconds),
        ("a screen", "screen", footage.write_screen, seconds),
        ("a screen, 10 times as long", "screen", footage.write_screen, 10 * seconds),
    ):
        path = folder / f"{file}-{length}.mp4"
        if not path.exists():
            await asyncio.to_thread(write, path.with_suffix(".partial"), length)
            path.with_suffix(".partial").rename(path)
        await _measure(trial, name, path)


async def _measure(trial: Trial, name: str, path: Path) -> None:
    # A new server has cached nothing, and its peak memory is this clip's alone.
    trial.server.stop()
    trial.server.start()
    await trial.client.until_ready()
    # The first clip of all also pays for imports.
    await _prepare(trial, path, end=0.1)

    front = psutil.Process(trial.server.pid)
    choosing = asyncio.create_task(_prepare(trial, path, sampling="scenes"))
    peak = 0
    while not choosing.done():
        peak = max(peak, front.memory_info().rss)
        await asyncio.wait([choosing], timeout=_POLL_SECONDS)
    trial.record(f"{name}: frames by scene", "s", choosing.result())
    trial.record(f"{name}: even frames", "s", await _prepare(trial, path, sampling="even"))
    trial.record(f"{name}: seen before", "s", await _prepare(trial, path, sampling="scenes"))
    trial.record(f"{name}: front's peak", "MB", peak / 2**20)


async def _prepare(trial: Trial, path: Path, **options: str | float) -> float:
    """Return the seconds until a clip is in a prompt."""
    part = {"type": "video_url", "video_url": {"url": str(path), **options}}
    started = time.perf_counter()
    await trial.client.post("/apply-template", {"messages": [{"role": "user", "content": [part]}]})
    return time.perf_counter() - started
