"""Clients that send ordinary requests, and check every answer."""

import asyncio
import base64
import json
import time
from collections import Counter

import websockets

from tests.support import documents, media, speech

# "drafted" is recurrent, and has an MTP head.
CHAT_MODELS = ["llama", "drafted", "qwen3-vl", "gemma4-vl"]
# Two adapters and a preset with one of them, which all run in the worker of "llama".
VARIANTS_OF_LLAMA = ["llama:first", "llama:second", "pirate"]
SPEECH_MODEL = "voxtral"
# Each kind of request, with its weight and the models that get it.
KINDS = {
    "text": (12, CHAT_MODELS + VARIANTS_OF_LLAMA),
    "long": (3, [*CHAT_MODELS[:2], "llama:first"]),
    "pdf": (2, CHAT_MODELS),
    "picture": (4, CHAT_MODELS[2:]),
    "clip": (2, CHAT_MODELS[2:]),
    "sound": (2, CHAT_MODELS[3:]),
    "file": (1, [SPEECH_MODEL]),
    "socket": (1, [SPEECH_MODEL]),
}
VARIANTS = 3
# A request that takes longer than this has hung.
HANG_SECONDS = 240
RETRY_SECONDS = 1
EXPECTED_ERRORS = {"internal_error", "unavailable", "cancelled"}
API_KEY = "the-key-of-the-whole-server"
PEOPLE = {name: f"the-secret-key-of-{name}" for name in ("first", "second", "third")}
# A request's number decides its key.
NUMBER_FOR_EACH_KEY = (1, 2, 4, 7)
STAGE_TIMES = ("queue_ms", "load_ms", "media_ms", "prompt_ms", "predicted_ms")


class RefusedError(Exception):
    """A well-formed error."""

    def __init__(self, error):
        assert error["message"] and error["code"] in EXPECTED_ERRORS, error
        super().__init__(error["code"])


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def content_of(response):
    if response.is_error:
        raise RefusedError(response.json()["error"])
    return response.json()


class Clients:
    """Sends requests to one server, and tallies their outcomes and any problems."""

    def __init__(self, server, settings_file):
        self.server, self.settings_file, self.http = server, settings_file, None
        self.outcomes, self.answers, self.problems = Counter(), {}, []
        seeds = range(VARIANTS)
        self.sounds = [speech.chirps(0.4, seed) for seed in seeds]
        pdfs = [documents.pdf(f"Page {seed}", (seed * 99, 0, 0)) for seed in seeds]
        self.parts = {
            "text": [f"Question {seed}" for seed in seeds],
            # A few of these at once outgrow the memory limit while they are decoding.
            "long": [f"{seed} long " * 100 for seed in seeds],
            "pdf": [
                {"type": "file", "file": {"file_data": documents.data_uri(pdf)}} for pdf in pdfs
            ],
            "picture": [media.picture(media.noise(seed)) for seed in seeds],
            "clip": [
                media.video(media.clip([media.noise(seed), media.noise(seed + 9)]))
                for seed in seeds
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
                await self.insist(number, kind, model, variant)
            self.outcomes["right"] += 1
        except Exception as error:
            if disconnect_after and isinstance(error, TimeoutError):
                self.outcomes["disconnected"] += 1
            else:
                self.problems.append(f"request {number} ({kind}, {model}): {error!r}")

    async def insist(self, *request):
        """Send a request until it is answered, as the official clients retry these errors."""
        while True:
            try:
                return await self.check(*request)
            except RefusedError as error:
                self.outcomes[str(error)] += 1
                await asyncio.sleep(RETRY_SECONDS)

    async def check(self, number, kind, model, variant):
        """Send one request, and check its answer.

        Either a grammar forces it to repeat its own number, or it must match the first such answer.
        """
        if kind in ("file", "socket"):
            text = await (self.upload if kind == "file" else self.transcribe_live)(
                self.sounds[variant]
            )
        elif kind == "long":
            options = {"seed": 1, "max_tokens": 600, "ignore_eos": True}
            text = await self.chat(model, kind, variant, number, **options)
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
        if body["stream"]:
            body["return_progress"] = True
        secret = [API_KEY, *PEOPLE.values()][number // 2 % 4]
        headers = bearer(secret) | {"x-request-id": f"soak-{number}"}
        began = time.monotonic()
        response = await self.http.post("/v1/chat/completions", json=body, headers=headers)
        waited_ms = 1000 * (time.monotonic() - began)
        if response.is_error or not body["stream"]:
            reply = content_of(response)
            text, timings = reply["choices"][0]["message"]["content"], reply["timings"]
        else:
            text, timings = read_stream(response)
        assert response.headers["x-request-id"] == f"soak-{number}"
        assert 0 < sum(timings[stage] for stage in STAGE_TIMES) <= waited_ms, timings
        return text

    async def upload(self, samples):
        form = {"data": {"model": SPEECH_MODEL}, "files": {"file": speech.recording(samples)}}
        return content_of(await self.http.post("/v1/audio/transcriptions", **form))["text"]

    async def transcribe_live(self, samples):
        url = f"{self.server.url.replace('http', 'ws')}/v1/realtime?model={SPEECH_MODEL}"
        audio = base64.b64encode(samples.tobytes()).decode()
        try:
            socket = await websockets.connect(
                url, proxy=None, open_timeout=None, additional_headers=bearer(API_KEY)
            )
        except websockets.InvalidStatus as refusal:
            raise RefusedError(json.loads(refusal.response.body)["error"]) from None
        async with socket:
            await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            await socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            while "error" not in (event := json.loads(await socket.recv())):
                if event["type"].endswith("transcription.completed"):
                    return event["transcript"]
        raise RefusedError(event["error"])


def read_stream(response):
    """The text and the timings of a streamed chat completion."""
    *lines, last = [line[6:] for line in response.text.split("\n\n") if line[:5] == "data:"]
    if last != "[DONE]":
        raise RefusedError(json.loads(last)["error"])
    chunks = [json.loads(line) for line in lines]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return text, chunks[-1]["timings"]


def random_job(number, rng, disconnect_share):
    """The arguments of one `Clients.attempt`."""
    (kind,) = rng.choices(list(KINDS), [weight for weight, _ in KINDS.values()])
    disconnect_after = rng.uniform(0.002, 0.1) if rng.random() < disconnect_share else None
    return number, kind, rng.choice(KINDS[kind][1]), rng.randrange(VARIANTS), disconnect_after
