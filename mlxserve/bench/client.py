"""Times one request, using only what every OpenAI-compatible server offers."""

import asyncio
import contextlib
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx

from mlxserve.api.http_client import ApiClient, NoAnswer
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.synthesis import SAMPLE_RATE

_TIMEOUT_SECONDS = 1800
_READY_TRIES = 6000
_STREAMED = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


@dataclass(frozen=True)
class Timing:
    """When a request was sent and its first and last tokens came, with its token counts."""

    sent_at: float
    first_at: float
    last_at: float
    prompt_tokens: int
    completion_tokens: int
    # None if the server does not report it.
    cached_tokens: int | None = None
    text: str = ""
    # When each chunk came.
    arrivals: Sequence[float] = ()
    # The draft tokens that were accepted, if the server reports them as llama-server does.
    accepted_tokens: int | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.first_at - self.sent_at

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first."""
        return (self.completion_tokens - 1) / max(self.last_at - self.first_at, 1e-9)


class SpeechTiming(NamedTuple):
    """How long synthesis took to its first sound and to its last, and how much sound it made."""

    first_sound_seconds: float
    seconds: float
    sound_seconds: float


def elapsed_seconds(replies: Sequence[Timing]) -> float:
    """Return the time from the first request to the last token."""
    return max(reply.last_at for reply in replies) - min(reply.sent_at for reply in replies)


def tokens_per_second(replies: Sequence[Timing]) -> float:
    """Return the total throughput, from the first request to the last token."""
    return sum(reply.completion_tokens for reply in replies) / elapsed_seconds(replies)


class Client(ApiClient):
    """A client of any OpenAI-compatible server, which times streamed replies."""

    def __init__(self, url: str, model: str | None) -> None:
        key = os.environ.get("MLXSERVE_BENCH_API_KEY")
        super().__init__(url.rstrip("/").removesuffix("/v1"), key, model, _TIMEOUT_SECONDS)
        self.named = {"model": model} if model else {}
        self._salted: dict[str, str] = {}

    async def chat(
        self,
        question: str,
        max_tokens: int,
        pictures: Sequence[str] = (),
        arrivals: list[float] | None = None,
        history: Sequence[dict[str, str]] = (),
        **options: Any,
    ) -> Timing:
        """Time a chat completion. `arrivals` gets the time of each chunk as it comes."""
        images = [{"type": "image_url", "image_url": {"url": url}} for url in pictures]
        content = [*images, {"type": "text", "text": question}] if images else question
        messages = [*history, {"role": "user", "content": content}]
        body = {"messages": messages, "max_tokens": max_tokens}
        arrivals = [] if arrivals is None else arrivals
        return await self._timed("/v1/chat/completions", self._salted | body | options, arrivals)

    @contextlib.asynccontextmanager
    async def apart(self) -> AsyncIterator[None]:
        """Give the chats inside a `cache_salt`, so that none is drafted from an earlier run's."""
        self._salted = {"cache_salt": uuid.uuid4().hex}
        try:
            # The template's own start is cached again, as it is on a server that ignores salts.
            await self.chat("Hello", 1)
            yield
        finally:
            self._salted = {}

    async def complete(self, prompt: str, max_tokens: int) -> Timing:
        """Time a text completion, salted so that it misses the prefix cache."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "cache_salt": uuid.uuid4().hex}
        return await self._timed("/v1/completions", body, [])

    async def embed(self, texts: list[str]) -> None:
        await self.post(
            "/v1/embeddings", {"input": texts, "encoding_format": "base64", "truncate": True}
        )

    async def transcribe(self, recording: bytes) -> str:
        response = await self.post_form("/v1/audio/transcriptions", {}, recording)
        return str(response.json()["text"])

    async def speak(self, text: str) -> SpeechTiming:
        body = {"input": text, "voice": "alloy", "response_format": "pcm", "seed": 0}
        arrivals, num_bytes = [], 0
        sent_at = time.perf_counter()
        async with self.open_stream("/v1/audio/speech", body) as response:
            async for piece in response.aiter_bytes():
                arrivals.append(time.perf_counter() - sent_at)
                num_bytes += len(piece)
        if not num_bytes:
            raise ServeError("the server sent no sound, so it cannot be timed")
        return SpeechTiming(arrivals[0], arrivals[-1], num_bytes / 2 / SAMPLE_RATE)

    async def _timed(self, path: str, body: dict[str, Any], arrivals: list[float]) -> Timing:
        body = _STREAMED | body
        sent_at = time.perf_counter()
        try:
            return await self._time_stream(path, body, arrivals, sent_at)
        except NoAnswer as error:
            # A server with a short backlog resets some of many connections that come at once.
            if not isinstance(error.__cause__, httpx.ReadError):
                raise
        print(f"{self.url} reset a connection; trying again", file=sys.stderr)
        arrivals.clear()
        return await self._time_stream(path, body, arrivals, sent_at)

    async def until_ready(self) -> None:
        """Wait until a request succeeds. Some servers answer 503 while they load."""
        for _ in range(_READY_TRIES):
            try:
                await self.chat("Hello", 1)
            except ServeError as error:
                if error.fault is not Fault.UNAVAILABLE:
                    raise
                await asyncio.sleep(0.02)
            else:
                return

    async def mlx_peak_memory(self) -> int | None:
        """Return MLX's own peak memory, which only mlxserve reports.

        On a Mac, resident memory can leave out the GPU's buffers.
        """
        try:
            models = (await self.get("/v1/models"))["data"]
            return max(
                int(model["worker"]["peak_memory_bytes"]) for model in models if "worker" in model
            )
        except (ServeError, KeyError, TypeError, ValueError):
            return None

    async def context_length(self) -> int | None:
        """Return the model's context length, if the server lists it as mlxserve or vLLM does."""
        try:
            models = (await self.get("/v1/models"))["data"]
            named = [
                model for model in models if self.model in (model["id"], *model.get("aliases", ()))
            ]
            (model,) = named or models
            return int(model.get("context_length") or model["max_model_len"])
        except (ServeError, KeyError, TypeError, ValueError):
            return None

    async def _time_stream(
        self, path: str, body: dict[str, object], arrivals: list[float], sent_at: float
    ) -> Timing:
        usage, text, accepted = None, "", None
        async with contextlib.aclosing(self.stream(path, body)) as chunks:
            async for chunk in chunks:
                usage = chunk.get("usage") or usage
                accepted = (chunk.get("timings") or {}).get("draft_n_accepted", accepted)
                for choice in chunk.get("choices") or []:
                    delta = choice.get("delta") or choice
                    text += delta.get("content") or ""
                    text_keys = ("text", "content", "reasoning_content", "reasoning")
                    # A reply may be all markup, which some servers hide: its end counts as well.
                    if any(map(delta.get, text_keys)) or choice.get("finish_reason"):
                        arrivals.append(time.perf_counter())
        if not arrivals or not usage:
            raise ServeError("the server's stream had no tokens or no usage, so it cannot be timed")
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Timing(sent_at, arrivals[0], arrivals[-1], *counts, cached, text, arrivals, accepted)
