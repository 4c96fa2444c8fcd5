"""Speaks the text, into a file or through the default output device."""

import argparse
import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast, get_args

import msgspec

from mlxserve.api.dialects.openai.synthesis import SpeechBody
from mlxserve.api.server.decoding import decode
from mlxserve.cli.commands.speak.player import Player
from mlxserve.cli.local_server import own_router
from mlxserve.cli.resolve import choose_model, split_model
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.voices import read_voices
from mlxserve.media.encoder import AudioEncoder
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.synthesis import AudioFormat
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config
from mlxserve.system.files import atomic_write

# The body's fields that are also flags.
_FLAGS = ("voice", "speed", "instructions", "seed")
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
        fields = {name: getattr(arguments, name) for name in _FLAGS} | {"input": _text(arguments)}
        body = decode(msgspec.json.encode(fields), SpeechBody)
        with _opened(arguments.output) if arguments.output else _played() as file:
            asyncio.run(_run(*own_router(config, "tts"), body, AudioEncoder(file, audio_format)))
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
    if audio_format := _SUFFIXES.get(Path(arguments.output).suffix.lower()):
        return audio_format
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


async def _run(router: Router, entry: Entry, body: SpeechBody, encoder: AudioEncoder) -> None:
    try:
        async with contextlib.aclosing(router.synthesis.speak(entry, body.request())) as chunks:
            async for chunk in chunks:
                await asyncio.to_thread(encoder.write, chunk)
        encoder.close()
    finally:
        await router.close()
