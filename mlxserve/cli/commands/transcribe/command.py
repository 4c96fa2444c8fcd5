"""Transcribes each recording, or standard input, and prints or writes the result."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress as Bar
from rich.progress import TaskID

from mlxserve.api.dialects.openai.audio import AudioBody
from mlxserve.api.http_client import Json, NoAnswer
from mlxserve.cli.commands.transcribe import live
from mlxserve.cli.local_server import own_router
from mlxserve.cli.resolve import split_model
from mlxserve.cli.running_server import ServedModel, find_served
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import Notice, collect_notices, notices
from mlxserve.protocol.transcription import (
    RATE,
    Progress,
    TranscriptionOptions,
)
from mlxserve.router.router import Router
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
    "known_speaker_names": "--speaker",
    "diarization_model": "--diarization-model",
}
_SUFFIXES = {"text": "txt", "verbose_json": "json", "diarized_json": "json"}


def main(arguments: argparse.Namespace, config: Config) -> None:
    *leading, last = arguments.words
    config, files = split_model(leading, config, "speech")
    arguments.files = [*files, last]
    is_live = "-" in arguments.files
    if is_live and (len(arguments.files) > 1 or arguments.format != "text" or arguments.output_dir):
        raise ServeError("- is transcribed alone, as text, to standard output")
    try:
        body = AudioBody.of(_form(arguments))
        if is_live and body.wants_speakers:
            raise ServeError("- is transcribed as it comes, and only a file can have speakers")
        options = replace(body.options(arguments.translate), live=is_live)
        targets = _targets(arguments)
        router, entry = own_router(config, "speech")
        if is_live:
            asyncio.run(_transcribe_live(router, entry, options, arguments.server))
        else:
            asyncio.run(_Files(router, entry, options, arguments).transcribe_all(targets))
    except ServeError as error:
        raise ServeError(error.naming(_FLAGS.get(error.field or ""))) from error


def _form(arguments: argparse.Namespace) -> Json:
    """The flags that were given, as the fields of the API's form."""
    fields = {
        "language": arguments.language,
        "keywords": arguments.keyword,
        "track": arguments.track,
        "prompt": arguments.prompt,
        "temperature": arguments.temp,
        "response_format": arguments.format,
        "known_speaker_names": arguments.speaker,
        "diarization_model": arguments.diarization_model,
    }
    if arguments.diarize or arguments.speaker or arguments.diarization_model:
        fields["diarize"] = True
    if arguments.format == "text" and "-" not in arguments.files:
        fields["paragraphs"] = True
    if arguments.languages:
        fields["languages"] = arguments.languages.split(",")
    if arguments.time_words:
        fields["timestamp_granularities"] = ["word"]
    return {name: value for name, value in fields.items() if value is not None}


def _print_notices(name: str, found: list[Notice]) -> None:
    for notice in found:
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


class _Files:
    """Transcribes recordings: on a running server while that will do, or else with `router`."""

    def __init__(
        self,
        router: Router,
        entry: Entry,
        options: TranscriptionOptions,
        arguments: argparse.Namespace,
    ) -> None:
        self._router = router
        self._entry = entry
        self._options = options
        self._arguments = arguments
        self._served: ServedModel | None = None

    async def transcribe_all(self, targets: list[Path | None]) -> None:
        failures = []
        try:
            if self._arguments.server:
                self._served = await find_served(self._router.config, self._entry)
            for name, target in zip(self._arguments.files, targets, strict=True):
                try:
                    text = await self._transcribe(name)
                except ServeError as error:
                    if error.field != "file":
                        raise
                    # One bad file does not stop the others from being transcribed.
                    failures.append(error.naming(name))
                    continue
                if target:
                    await asyncio.to_thread(target.write_text, text, encoding="utf-8")
                else:
                    print(text, end="", flush=True)
        finally:
            await self._router.close()
        if failures:
            raise ServeError("; ".join(failures))

    async def _transcribe(self, name: str) -> str:
        """One recording's transcript, in the format that was asked for."""
        console = Console(stderr=True)
        with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(escape(Path(name).name), total=None)
            if self._served and _can_send(name, self._router.settings.media_max_size):
                try:
                    return await self._on_server(self._served, name)
                except ServeError as error:
                    self._fall_back_or_raise(error, name)
            return await self._on_own_copy(name, bar, task)

    async def _on_server(self, served: ServedModel, name: str) -> str:
        path = "/v1/audio/translations" if self._options.translate else "/v1/audio/transcriptions"
        recording = name if _is_url(name) else Path(name)
        async with served.connect() as client:
            response = await client.post_form(path, _form(self._arguments), recording)
        if response.headers["content-type"].startswith("application/json"):
            found = response.json().get("notices", [])
        else:
            found = json.loads(response.headers.get("x-notices", "[]"))
        _print_notices(name, msgspec.convert(found, list[Notice]))
        return response.text

    def _fall_back_or_raise(self, error: ServeError, name: str) -> None:
        """Go on without a server that has stopped, or that may not take this recording."""
        if isinstance(error, NoAnswer):
            note("The server did not answer, so this uses its own copy of the model")
            self._served = None
        elif error.fault is Fault.TOO_LARGE or (error.field == "file" and _is_url(name)):
            note(f"The server did not read {name}, so this uses its own copy of the model")
        else:
            raise error

    async def _on_own_copy(self, name: str, bar: Bar, task: TaskID) -> str:
        """Use the router itself, since no route reports a recording's progress."""
        collect_notices()
        body = AudioBody.of(_form(self._arguments))
        transcript = body.builder(self._options)
        events = body.transcribe(self._router, self._entry, name, self._options)
        async with contextlib.aclosing(events):
            async for event in events:
                transcript.take(event)
                bar.update(task, total=transcript.duration)
                if isinstance(event, Progress):
                    bar.update(task, completed=event.samples / RATE)
        _print_notices(name, notices())
        return transcript.render()


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _can_send(name: str, max_bytes: int) -> bool:
    """Whether a recording is a URL for a server to fetch, or a file that can be uploaded."""
    if _is_url(name):
        return True
    path = Path(name)
    return os.access(name, os.R_OK) and path.is_file() and path.stat().st_size <= max_bytes


async def _transcribe_live(
    router: Router, entry: Entry, options: TranscriptionOptions, use_server: bool
) -> None:
    warn_of = functools.partial(_print_notices, "standard input")
    try:
        served = None
        if use_server and live.fits_a_session(options):
            served = await find_served(router.config, entry)
        if served:
            await live.on_server(served, options, warn_of)
        else:
            await live.on_own_copy(router, entry, options, warn_of)
    finally:
        await router.close()
