"""The wait from the end of a spoken question to the first sound of its answer.

The same three models answer twice: in a conversation over /v1/realtime, and called one after
another over HTTP. Both wait out the same silence before they take the question to be over.
"""

import asyncio
import base64
import contextlib
import io
import json
import statistics
import time
import wave
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from mlxserve.api.http_client import ApiSocket, Json, NoAnswer
from mlxserve.bench.client import Client
from mlxserve.bench.conversation import Conversation
from mlxserve.bench.espeak import spoken
from mlxserve.bench.trial import Trial
from mlxserve.protocol.errors import ServeError

_QUESTIONS = [
    "Hello, how are you today?",
    "Why is the sky blue during the day?",
    "How do I make a good cup of tea?",
    "What should I see on a short trip to Paris?",
    "Good morning, can you hear me?",
    "How does a bicycle stay upright?",
    "What is a good way to learn a new language?",
    "Why do the leaves fall in autumn?",
    "Hi there, are you ready?",
    "How can I sleep better at night?",
    "What makes bread rise in the oven?",
    "Why is the sea salty?",
]
# The first turn of each conversation loads the models, and is not timed.
_TURNS = 4
_INSTRUCTIONS = "You are a voice assistant. Answer in two or three sentences."
_SILENCE_SECONDS = 0.5
_CHUNK_SECONDS = 0.02
# Quieter samples than this, at the end of a recording, are not speech.
_FLOOR = 100


class _Question:
    """A recording, which ends with its last sound."""

    def __init__(self, text: str) -> None:
        with wave.open(io.BytesIO(spoken(text))) as source:
            self.rate: int = source.getframerate()
            samples = np.frombuffer(source.readframes(source.getnframes()), "<i2")
        self.pcm: bytes = samples[: np.flatnonzero(np.abs(samples) > _FLOOR)[-1]].tobytes()

    def with_silence(self) -> bytes:
        """A WAV file of what a client has recorded by the end of the turn."""
        file = io.BytesIO()
        with wave.open(file, "wb") as target:
            target.setparams((1, 2, self.rate, 0, "NONE", ""))
            target.writeframes(self.pcm + bytes(2 * round(_SILENCE_SECONDS * self.rate)))
        return file.getvalue()


async def first_sound(trial: Trial) -> None:
    """Hold the same conversation in both ways, and record each one's mean wait."""
    questions = [
        await asyncio.to_thread(_Question, text) for text in trial.take(_QUESTIONS, _TURNS)
    ]
    ways: list[Callable[[Trial, list[_Question]], Awaitable[list[float]]]] = [_realtime, _over_http]
    if trial.run % 2:
        ways.reverse()
    waits = {way: statistics.mean((await way(trial, questions))[1:]) for way in ways}
    trial.record("end of speech to first sound, realtime", "s", waits[_realtime])
    trial.record("end of speech to first sound, over HTTP", "s", waits[_over_http])
    trial.record("realtime as a share of HTTP", "%", 100 * waits[_realtime] / waits[_over_http])


async def _over_http(trial: Trial, questions: list[_Question]) -> list[float]:
    client, waits = trial.client, []
    conversation = Conversation(client, [{"role": "system", "content": _INSTRUCTIONS}])
    # Or one way would find the other's prompts in the cache, and draft from its answers.
    apart = client.apart()
    async with apart, Client(client.url, "whisper-1") as ear, Client(client.url, "tts-1") as voice:
        for question in questions:
            began = time.perf_counter()
            with _needing("a speech model"):
                heard = await ear.transcribe(question.with_silence())
            reply = await conversation.say(
                heard.strip(), trial.plan.reply_tokens, ignore_eos=False, reasoning_effort="none"
            )
            until_text = _SILENCE_SECONDS + time.perf_counter() - began
            with _needing("a text-to-speech model"):
                speech = await voice.speak(reply.text)
            waits.append(until_text + speech.first_sound_seconds)
    return waits


@contextlib.contextmanager
def _needing(model: str) -> Iterator[None]:
    try:
        yield
    except NoAnswer:
        raise
    except ServeError as error:
        raise ServeError(f"`talk` needs {model}: {error}") from error


async def _realtime(trial: Trial, questions: list[_Question]) -> list[float]:
    detection = {"type": "server_vad", "silence_duration_ms": round(1000 * _SILENCE_SECONDS)}
    session = {
        "type": "realtime",
        "instructions": _INSTRUCTIONS,
        "temperature": 0,
        "max_output_tokens": trial.plan.reply_tokens,
        "reasoning": {"effort": "none"},
        "audio": {"input": {"format": {"rate": questions[0].rate}, "turn_detection": detection}},
    }
    client = Client(trial.client.url, trial.client.model or "gpt-realtime")
    async with client, client.socket("/v1/realtime") as socket:
        await socket.send({"type": "session.update", "session": session})
        updated = await _until(socket, "session.updated")
        if updated["session"].get("output_modalities") != ["audio"]:
            raise ServeError(f"`talk` got no voice: {updated.get('notices')}")
        return [await _take_turn(socket, question) for question in questions]


async def _take_turn(socket: ApiSocket, question: _Question) -> float:
    """Speak in real time, with silence after it as from a microphone, and return the wait."""
    began = time.perf_counter()
    speaking = asyncio.create_task(_speak(socket, question, began))
    try:
        await _until(socket, "response.output_audio.delta")
        wait = time.perf_counter() - began - len(question.pcm) / 2 / question.rate
        await _until(socket, "response.done")
    finally:
        speaking.cancel()
    return wait


async def _speak(socket: ApiSocket, question: _Question, began: float) -> None:
    size = 2 * round(_CHUNK_SECONDS * question.rate)
    sent = 0
    while True:
        chunk = question.pcm[sent : sent + size].ljust(size, b"\0")
        sent += size
        await asyncio.sleep(began + sent / 2 / question.rate - time.perf_counter())
        audio = base64.b64encode(chunk).decode()
        await socket.send({"type": "input_audio_buffer.append", "audio": audio})


async def _until(socket: ApiSocket, kind: str) -> Json:
    while True:
        event = await socket.receive()
        if event["type"] == kind:
            return event
        if event["type"] == "response.done" or event.get("transcript") == "":
            raise ServeError(f"the conversation gave no `{kind}`: {json.dumps(event)[:400]}")
