"""Speaks the text, into a file or through the default output device."""

import argparse
import asyncio
import base64
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast, get_args

import msgspec

from mlxserve.api.dialects.openai.synthesis import MAX_INPUT_CHARACTERS, SpeechBody
from mlxserve.api.http_client import Json
from mlxserve.api.server.decoding import decode
from mlxserve.cli.commands.speak.player import Player
from mlxserve.cli.local_server import model_server, own_router
from mlxserve.cli.resolve import choose_model, split_model
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.voices import read_voices
from mlxserve.media.encoder import AudioEncoder
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import Notice
from mlxserve.protocol.synthesis import SAMPLE_RATE, AudioChunk, AudioFormat
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.router.tasks.sentences import split_sentences
from mlxserve.settings.sources import Config
from mlxserve.system.files import atomic_write

# The body's fields that are also flags, each with its name among the arguments.
_FLAGS = {"voice": "voice", "speed": "speed", "instructions": "instructions", "seed": "sound_seed"}
_SUFFIXES: dict[str, AudioFormat] = {f".{name}": name for name in get_args(AudioFormat)}
_SUFFIXES[".ogg"] = "opus"


def main(arguments: argparse.Namespace, config: Config) -> None:
    config, arguments.words = split_model(arguments.words, config, "tts")
    if arguments.list_voices:
        entry = choose_model(config, "tts")
        require(entry, "tts")
        print(*read_voices(entry.path).names, sep="\n")
        return
    try:
        audio_format = _audio_format(arguments)
        body = {field: getattr(arguments, name) for field, name in _FLAGS.items()}
        body["input"] = _text(arguments)
        # So that a bad flag is refused before any download.
        decode(msgspec.json.encode(body), SpeechBody)
        output = _opened(arguments.output) if arguments.output else _played()
        with output as file:
            router, entry = own_router(config, "tts")
            encoder = AudioEncoder(file, audio_format)
            asyncio.run(_speak(router, entry, arguments.server, body, encoder))
    except ServeError as error:
        named = f"--{error.field}" if error.field in _FLAGS else "the text"
        raise ServeError(error.naming(named if error.field else None)) from error


def _text(arguments: argparse.Namespace) -> str:
    """The words on the command line, or else standard input."""
    if arguments.words and arguments.words != ["-"]:
        return os.fsencode(" ".join(arguments.words)).decode(errors="replace")
    if not sys.stdin or (sys.stdin.isatty() and not arguments.words):
        raise ServeError("give the text to speak, as an argument or on standard input")
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")


def _audio_format(arguments: argparse.Namespace) -> AudioFormat:
    if not arguments.output:
        if arguments.format:
            raise ServeError("--format needs -o FILE, or `-o -` for standard output")
        return "pcm"
    if arguments.format or arguments.output == "-":
        return arguments.format or "wav"
    suffix = Path(arguments.output).suffix.lower()
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    raise ServeError(f"{arguments.output} must end in one of {', '.join(_SUFFIXES)}")


@contextlib.contextmanager
def _played() -> Iterator[IO[bytes]]:
    with Player() as player:
        yield cast(IO[bytes], player)
        player.finish()


@contextlib.contextmanager
def _opened(name: str) -> Iterator[IO[bytes]]:
    """Open the output. A file that is there is replaced only when the new one is complete."""
    if name == "-":
        if sys.stdout.isatty():
            raise ServeError("`-o -` writes audio to standard output: send that to a file or pipe")
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:
            yield stdout
        return
    path = Path(name).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ServeError(f"{name} is not a file")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(atomic_write(path, keep_mode=True))
        except OSError as error:
            raise ServeError(f"{name} cannot be written ({error.strerror})") from None
        yield file


async def _speak(
    router: Router, entry: Entry, use_server: bool, body: Json, encoder: AudioEncoder
) -> None:
    """Get raw samples from a server, and encode them here, so that a file's header is complete."""
    body = body | {"response_format": "pcm", "stream_format": "sse"}
    async with model_server(router, entry, use_server) as served, served.connect() as client:
        for part in in_parts(body["input"]):
            events = client.stream("/v1/audio/speech", body | {"input": part})
            async with contextlib.aclosing(events):
                async for event in events:
                    _print_notices(event)
                    if event["type"] == "speech.audio.delta":
                        samples = base64.b64decode(event["audio"])
                        chunk = AudioChunk(samples, SAMPLE_RATE, tempo=1, is_last=False)
                        await asyncio.to_thread(encoder.write, chunk)
        encoder.close()


def _print_notices(event: Json) -> None:
    for notice in msgspec.convert(event.get("notices", []), list[Notice]):
        name = f"--{notice.param}" if notice.param in _FLAGS else "the text"
        note(f"Warning: {notice.naming(name)}")


def in_parts(text: str) -> list[str]:
    """Split a text that is too long for one request, between sentences."""
    if len(text) <= MAX_INPUT_CHARACTERS:
        return [text]
    parts = [""]
    for sentence in split_sentences(text):
        if len(parts[-1]) + len(sentence) >= MAX_INPUT_CHARACTERS:
            parts.append("")
        parts[-1] += sentence + "\n"
    return parts
