"""Transcribes raw PCM from standard input, and prints the text as it comes."""

import asyncio
import base64
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from typing import Any

import msgspec

from mlxserve.cli.running_server import ServedModel
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import Notice, collect_notices, notices
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.router import Router

# The options that a realtime session has.
_SESSION_OPTIONS = ("language", "languages", "prompt", "keywords")

WarnOf = Callable[[list[Notice]], None]


def fits_a_session(options: TranscriptionOptions) -> bool:
    """Whether /v1/realtime can do all that these options ask."""
    return options == TranscriptionOptions(live=True, **_session_options(options))


def _session_options(options: TranscriptionOptions) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in _SESSION_OPTIONS}
    return {name: value for name, value in values.items() if value}


async def on_server(served: ServedModel, options: TranscriptionOptions, warn_of: WarnOf) -> None:
    audio = {
        "format": {"type": "audio/pcm", "rate": RATE},
        "transcription": _session_options(options),
        "turn_detection": None,
    }
    async with served.connect() as client, client.socket("/v1/realtime") as socket:

        async def append(pcm: bytes) -> None:
            encoded = base64.b64encode(pcm).decode()
            await socket.send({"type": "input_audio_buffer.append", "audio": encoded})

        session = {"type": "transcription", "audio": {"input": audio}}
        await socket.send({"type": "session.update", "session": session})
        while True:
            event = await socket.receive()
            match event["type"]:
                case "session.updated":
                    warn_of(msgspec.convert(event.get("notices", []), list[Notice]))
                    commit = {"type": "input_audio_buffer.commit", "final": True}
                    _forward_stdin(append, functools.partial(socket.send, commit))
                case "conversation.item.input_audio_transcription.delta":
                    print(event["delta"], end="", flush=True)
                case "conversation.item.input_audio_transcription.completed":
                    print()
                    return


async def on_own_copy(
    router: Router, entry: Entry, options: TranscriptionOptions, warn_of: WarnOf
) -> None:
    collect_notices()
    await router.speech.check(entry, options)
    warn_of(notices())
    async with router.speech.listen(entry, options) as listener:
        _forward_stdin(listener.append, listener.commit)
        while True:
            event = await listener.receive()
            if isinstance(event, TranscriptDelta):
                print(event.text, end="", flush=True)
            elif isinstance(event, Completed):
                print()
                return


def _forward_stdin(
    append: Callable[[bytes], Coroutine[Any, Any, None]],
    commit: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    """Start a thread that gives whole samples to `append`, and calls `commit` at their end."""
    loop = asyncio.get_running_loop()

    def forward() -> None:
        # The loop or the server may be gone before standard input ends, as after Ctrl-C.
        with contextlib.suppress(RuntimeError, CancelledError, ServeError):
            data = b""
            while more := os.read(sys.stdin.fileno(), 2**16):
                data += more
                end = len(data) - len(data) % SAMPLE_BYTES
                asyncio.run_coroutine_threadsafe(append(data[:end]), loop).result()
                data = data[end:]
            asyncio.run_coroutine_threadsafe(commit(), loop)

    threading.Thread(target=forward, daemon=True).start()
