"""`mlxserve run`: the server's own path to a model, without HTTP."""

import argparse
import asyncio
import contextlib
import json
import sys
from typing import TextIO

from mlxserve.api.http import decode
from mlxserve.api.openai.bodies import ChatBody, CompletionBody
from mlxserve.api.openai.replies import ChatReplies, CompletionReplies
from mlxserve.cli.resolve import own_router
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.events import Delta, Done, Started, Thought
from mlxserve.core.request import Request
from mlxserve.router.catalog import Entry
from mlxserve.router.router import Router


def main(arguments: argparse.Namespace, config: Config) -> None:
    try:
        request = _request(arguments)
        router, entry = own_router(config)
        asyncio.run(_run(router, entry, request, arguments))
    except ServeError as error:
        raise ServeError(_in_flags(error, arguments)) from error


def _request(arguments: argparse.Namespace) -> Request:
    """Built as a body, so that flags have the ranges and the meanings of the API's fields."""
    text, media = arguments.prompt, arguments.media or []
    if text is None and not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not text and not media:
        raise ServeError("give a prompt with -p, or on standard input")
    if arguments.raw and (arguments.system or media):
        raise ServeError("--system and media need the template, which --raw turns off")
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    parts = [{"type": f"{kind}_url", f"{kind}_url": location} for kind, location in media]
    question = {"role": "user", "content": [*parts, {"type": "text", "text": text or ""}]}
    body = {
        "prompt": text,
        "messages": [*system, question],
        "temperature": arguments.temp,
        "max_tokens": arguments.max_tokens,
        "seed": arguments.seed,
    }
    encoded = json.dumps(body).encode()
    if arguments.raw:
        return decode(encoded, CompletionBody).request()
    return decode(encoded, ChatBody).request()


def _in_flags(error: ServeError, arguments: argparse.Namespace) -> str:
    """The message, with what the user typed in the place of the body's field."""
    typed = {"temperature": "--temp", "max_tokens": "--max-tokens", "seed": "--seed"} | {
        f"messages[{int(bool(arguments.system))}].content[{index}]": f"--{kind} {location[:200]}"
        for index, (kind, location) in enumerate(arguments.media or [])
    }
    return error.message.replace(f"`{error.field}`", typed.get(error.field or "", "the prompt"))


async def _run(
    router: Router, entry: Entry, request: Request, arguments: argparse.Namespace
) -> None:
    writer = (CompletionReplies if arguments.raw else ChatReplies)(entry.id, request)
    open_line: TextIO | None = None
    try:
        async with contextlib.aclosing(router.generate(entry, request)) as events:
            async for event in events:
                writer.take(event)
                match event:
                    case Started(clips=clips):
                        for number, times in enumerate(clips, start=1):
                            print(f"clip {number}: {_spacing(times)}", file=sys.stderr)
                    case Thought(_, text) | Delta(_, text) if not arguments.json:
                        # Reasoning goes with the progress, so that a pipe gets only the answer.
                        stream = sys.stderr if isinstance(event, Thought) else sys.stdout
                        if open_line not in (None, stream):
                            print(file=open_line, flush=True)
                        print(text, end="", file=stream, flush=True)
                        open_line = None if text.endswith("\n") else stream
                    case Done():
                        done = event
    finally:
        if open_line:
            print(file=open_line, flush=True)
        await router.close()
    if arguments.json:
        print(json.dumps(writer.whole(), ensure_ascii=False, indent=2))
    _report(done)


def _spacing(times: list[float]) -> str:
    if len(times) == 1:
        return f"1 frame, at {times[0]:.1f} s"
    apart = (times[-1] - times[0]) / (len(times) - 1)
    return f"{len(times)} frames, {apart:.2f} s apart, from {times[0]:.1f} to {times[-1]:.1f} s"


def _report(done: Done) -> None:
    print(
        f"{done.prompt_tokens} prompt tokens in {done.prompt_seconds:.2f} s, "
        f"{done.completion_tokens} generated at "
        f"{done.completion_tokens / done.completion_seconds:.1f} tokens/s",
        file=sys.stderr,
    )
