"""Transcribes each recording, or standard input, and prints or writes the result."""

import argparse
import asyncio
import contextlib
import os
import sys
import threading
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress as Bar

from mlxserve.api.dialects.openai.audio import AudioBody, audio_source
from mlxserve.api.dialects.openai.transcripts import TranscriptBuilder
from mlxserve.cli.local_server import own_router
from mlxserve.cli.resolve import split_model
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import collect_notices, notices
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    Progress,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.router import Router
from mlxserve.router.tasks.listener import Listener
from mlxserve.settings.sources import Config

_FLAGS = {
    "temperature": "--temperature",
    "language": "--language",
    "languages": "--languages",
    "keywords": "--keyword",
    "track": "--track",
    "prompt": "--prompt",
    "timestamp_granularities": "--words",
    "translation": "--translate",
}
_SUFFIXES = {"text": "txt", "verbose_json": "json"}


def main(arguments: argparse.Namespace, config: Config) -> None:
    *first, last = arguments.words
    config, files = split_model(first, config, "speech")
    arguments.files = [*files, last]
    fields = {
        "language": arguments.language,
        "languages": arguments.languages.split(",") if arguments.languages else [],
        "keywords": arguments.keyword or [],
        "track": arguments.track,
        "prompt": arguments.prompt,
        "temperature": arguments.temp,
        "response_format": arguments.format,
        "timestamp_granularities": ["word"] * arguments.time_words,
    }
    live = "-" in arguments.files
    if live and (arguments.files[1:] or arguments.format != "text" or arguments.output_dir):
        raise ServeError("- is transcribed alone, as text, to standard output")
    try:
        options = replace(AudioBody.of(fields).options(arguments.translate), live=live)
        targets = _targets(arguments)
        asyncio.run(_run(*own_router(config, "speech"), options, targets, arguments))
    except ServeError as error:
        raise ServeError(error.naming(_FLAGS.get(error.field or ""))) from error


def _print_notices(name: str) -> None:
    for notice in notices():
        flag = _FLAGS.get(notice.param or "")
        note(f"Warning: {name}: {notice.naming(flag)}")


def _targets(arguments: argparse.Namespace) -> list[Path | None]:
    """Each transcript's file, or None for standard output.

    They are all checked before any work starts, so that none overwrites anything.
    """
    if not arguments.output_dir:
        return [None] * len(arguments.files)
    suffix = _SUFFIXES.get(arguments.format, arguments.format)
    folder = Path(arguments.output_dir)
    paths = [folder / f"{Path(name).stem}.{suffix}" for name in arguments.files]
    for path in paths:
        if path.exists() or paths.count(path) > 1:
            raise ServeError(
                f"{path} would be overwritten: move it, or choose another --output-dir"
            )
    folder.mkdir(parents=True, exist_ok=True)
    return list(paths)


async def _run(
    router: Router,
    entry: Entry,
    options: TranscriptionOptions,
    targets: list[Path | None],
    arguments: argparse.Namespace,
) -> None:
    failures = []
    try:
        if options.live:
            collect_notices()
            await router.speech.check(entry, options)
            _print_notices("standard input")
            async with router.speech.listen(entry, options) as listener:
                await _from_stdin(listener)
            return
        for name, target in zip(arguments.files, targets, strict=True):
            collect_notices()
            try:
                transcript = await _from_file(router, entry, name, arguments.track, options)
            except ServeError as error:
                if error.field != "file":
                    raise
                # One bad file does not stop the others from being transcribed.
                failures.append(error.naming(name))
                continue
            _print_notices(name)
            text = transcript.render(arguments.format)
            if target:
                await asyncio.to_thread(target.write_text, text, encoding="utf-8")
            else:
                print(text, end="", flush=True)
    finally:
        await router.close()
    if failures:
        raise ServeError("; ".join(failures))


async def _from_file(
    router: Router, entry: Entry, name: str, track: int | None, options: TranscriptionOptions
) -> TranscriptBuilder:
    """Transcribe one recording, with a progress bar."""
    transcript, console = TranscriptBuilder(options), Console(stderr=True)
    with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(Path(name).name.replace("[", r"\["), total=None)
        async with contextlib.aclosing(
            router.speech.transcribe(entry, audio_source(name, track), options)
        ) as events:
            async for event in events:
                transcript.take(event)
                done = event.samples / RATE if isinstance(event, Progress) else None
                bar.update(task, total=transcript.duration, completed=done)
    return transcript


async def _from_stdin(listener: Listener) -> None:
    """Transcribe raw PCM from standard input, printing the text as it comes."""
    loop = asyncio.get_running_loop()

    def pump() -> None:
        # The loop may be gone before standard input ends, as after Ctrl-C.
        with contextlib.suppress(RuntimeError, asyncio.CancelledError):
            data = b""
            while more := os.read(sys.stdin.fileno(), 2**16):
                data += more
                whole = len(data) - len(data) % SAMPLE_BYTES
                asyncio.run_coroutine_threadsafe(listener.append(data[:whole]), loop).result()
                data = data[whole:]
            asyncio.run_coroutine_threadsafe(listener.commit(), loop)

    threading.Thread(target=pump, daemon=True).start()
    while not isinstance(event := await listener.receive(), Completed):
        if isinstance(event, TranscriptDelta):
            print(event.text, end="", flush=True)
    print()
