"""Soak test: many clients send mixed requests, while some disconnect and workers are killed.

uv run scripts/soak.py [--requests 2000] [--clients 32] [--faults 20]

It starts a server of its own on tiny checkpoints, and signals only that server's workers. It exits
with 1 unless every request ended in its right answer or a well-formed error, and nothing leaked.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from mlxserve.worker.device import load_fast_blas

load_fast_blas()

import httpx  # noqa: E402
import psutil  # noqa: E402
import websockets  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from tests.support import checkpoints, media, speech, vision  # noqa: E402
from tests.support.server import Server, eventually  # noqa: E402

CHAT_MODELS = ["llama", "qwen3-vl", "gemma4-vl"]
SPEECH_MODEL = "voxtral"
KINDS = ["text"] * 10 + ["picture"] * 4 + ["clip", "clip", "sound", "sound", "file", "socket"]
VARIANTS = 3
DISCONNECT_SHARE = 0.2
# A request that takes longer than this has hung.
HANG_SECONDS = 240
EXPECTED_ERRORS = {"internal_error", "unavailable"}
GAUGES = ("leases", "media_reserved_bytes", "requests_in_progress", "sockets", "waiting_for_room")


class RefusedError(Exception):
    """A well-formed error."""

    def __init__(self, error):
        assert error["message"] and error["code"] in EXPECTED_ERRORS, error
        super().__init__(error["code"])


class Soak:
    """Sends requests to one server, and tallies their outcomes and any problems."""

    def __init__(self, server, http):
        self.server, self.http = server, http
        self.outcomes, self.answers, self.problems = Counter(), {}, []
        self.sounds = [speech.chirps(0.4, seed) for seed in range(VARIANTS)]
        self.parts = {
            "text": [f"Question {seed}" for seed in range(VARIANTS)],
            "picture": [media.picture(media.noise(seed)) for seed in range(VARIANTS)],
            "clip": [
                media.video(media.clip([media.noise(seed), media.noise(seed + 9)]))
                for seed in range(VARIANTS)
            ],
            "sound": [media.part("audio", speech.recording(samples)) for samples in self.sounds],
        }

    async def run(self, jobs, clients):
        async def client():
            while jobs:
                await self.attempt(*jobs.pop())

        await asyncio.gather(*(client() for _ in range(clients)))

    async def attempt(self, number, kind, model, variant, disconnect_after):
        try:
            async with asyncio.timeout(disconnect_after or HANG_SECONDS):
                await self.check(number, kind, model, variant)
            self.outcomes["right"] += 1
        except RefusedError as error:
            self.outcomes[str(error)] += 1
        except Exception as error:
            if disconnect_after and isinstance(error, TimeoutError):
                self.outcomes["disconnected"] += 1
            else:
                self.problems.append(f"request {number} ({kind}, {model}): {error!r}")

    async def check(self, number, kind, model, variant):
        """Send one request, and check its answer.

        Either a grammar forces it to repeat its own number, or it must match the first such answer.
        """
        if kind in ("file", "socket"):
            text = await (self.upload if kind == "file" else self.transcribe_live)(
                self.sounds[variant]
            )
        elif number % 3 == 0:
            own = f"request {number} " * 3
            text = await self.chat(model, kind, variant, number, guided_choice=[own], max_tokens=99)
            assert text == own, f"it said {text!r}"
            return
        else:
            text = await self.chat(model, kind, variant, number, seed=1, max_tokens=12)
        first = self.answers.setdefault((kind, model, variant), text)
        assert text == first, f"it said {text!r}, and before that {first!r}"

    async def chat(self, model, kind, variant, number, **options):
        messages = media.asking(self.parts[kind][variant], "Well?")
        body = {"model": model, "messages": messages, "stream": bool(number % 2)} | options
        response = await self.http.post("/v1/chat/completions", json=body)
        if response.is_error:
            raise RefusedError(response.json()["error"])
        if not body["stream"]:
            return response.json()["choices"][0]["message"]["content"]
        *chunks, last = [line[6:] for line in response.text.split("\n\n") if line]
        if last != "[DONE]":
            raise RefusedError(json.loads(last)["error"])
        return "".join(
            json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks
        )

    async def upload(self, samples):
        form = {"data": {"model": SPEECH_MODEL}, "files": {"file": speech.recording(samples)}}
        response = await self.http.post("/v1/audio/transcriptions", **form)
        if response.is_error:
            raise RefusedError(response.json()["error"])
        return response.json()["text"]

    async def transcribe_live(self, samples):
        url = f"{self.server.url.replace('http', 'ws')}/v1/realtime?model={SPEECH_MODEL}"
        audio = base64.b64encode(samples.tobytes()).decode()
        async with websockets.connect(url, proxy=None) as socket:
            await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            await socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            while "error" not in (event := json.loads(await socket.recv())):
                if event["type"].endswith("transcription.completed"):
                    return event["transcript"]
        raise RefusedError(event["error"])

    async def inject_faults(self, jobs, faults, rng):
        """Kill or freeze random workers, at even intervals through the jobs."""
        total = len(jobs)
        for number in range(1, faults + 1):
            while True:
                await asyncio.sleep(0.05)
                workers = psutil.Process(self.server.process.pid).children()
                if workers and len(jobs) <= total * (1 - number / (faults + 1)):
                    break
            fault = signal.SIGKILL if number % 2 else signal.SIGSTOP
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(workers).send_signal(fault)
            self.outcomes[fault.name] += 1


def random_job(number, rng, disconnect_share):
    """The arguments of one `Soak.attempt`."""
    kind = rng.choice(KINDS)
    usable = CHAT_MODELS[{"text": 0, "sound": 2}.get(kind, 1) :]
    model = SPEECH_MODEL if kind in ("file", "socket") else rng.choice(usable)
    disconnect_after = rng.uniform(0.002, 0.1) if rng.random() < disconnect_share else None
    return number, kind, model, rng.randrange(VARIANTS), disconnect_after


def idle_resources(server):
    """The idle front process's memory and open files, and any gauges that are not zero."""

    def held():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        values = {family.name: family.samples[0].value for family in families if family.samples}
        return {name: values[f"mlxserve_{name}"] for name in GAUGES if values[f"mlxserve_{name}"]}

    with contextlib.suppress(AssertionError):
        eventually(lambda: not held(), 30)
    front = psutil.Process(server.process.pid)
    # Each worker has a socket, and how many there are depends on who was killed last.
    return front.memory_info().rss, front.num_fds() - len(front.children()), held()


async def phase(soak, jobs, clients, faults, rng):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    options = {"base_url": soak.server.url, "timeout": None, "trust_env": False}
    async with httpx.AsyncClient(**options, limits=limits) as soak.http:
        await asyncio.gather(soak.inject_faults(jobs, faults, rng), soak.run(jobs, clients))


def run_soak(models, arguments, scratch):
    """Warm the server up, run the soak, and return the problems found."""
    rng = random.Random(arguments.seed)
    flags = ["--models-dir", models, "--models-max", 2, "--stall-timeout", 5]
    flags += ["--realtime-sample-rate", 16000, "--cache-dir", scratch, "--disk-cache-size", "20MB"]
    with Server(*flags, OPENBLAS_NUM_THREADS=1) as server:
        soak = Soak(server, None)
        warm_up = [random_job(number, rng, 0) for number in range(max(arguments.requests // 8, 60))]
        warm_up.sort(key=lambda request: request[2])
        asyncio.run(phase(soak, warm_up, arguments.clients, 0, rng))
        before = idle_resources(server)
        soak.outcomes.clear()
        jobs = [random_job(number, rng, DISCONNECT_SHARE) for number in range(arguments.requests)]
        asyncio.run(phase(soak, jobs, arguments.clients, arguments.faults, rng))
        after = idle_resources(server)
    if after[2]:
        soak.problems.append(f"still held: {after[2]}")
    for name, first, last in zip(("memory", "open files"), before, after, strict=False):
        print(f"the front's {name}: {first} warmed up, {last} at the end")
        if last > 1.1 * first:
            soak.problems.append(f"its {name} grew by over 10%")
    if soak.outcomes["right"] < arguments.requests / 2:
        soak.problems.append("fewer than half of the requests were answered")
    print(dict(soak.outcomes))
    return soak.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"requests": 2000, "clients": 32, "faults": 20, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    parser.add_argument("--models-dir", type=Path, help="the tests' checkpoints, if already built")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = arguments.models_dir or Path(scratch, "models")
        for kind in () if arguments.models_dir else (checkpoints, vision, speech):
            kind.build_all(models)
        problems = run_soak(models, arguments, scratch)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
