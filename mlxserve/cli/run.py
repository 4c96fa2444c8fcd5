"""`mlxserve run`: answer one prompt or start a chat, through the server's router but no HTTP."""

import argparse
import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from mlxserve.api.openai.replies import ChatCompletionWriter, TextCompletionWriter
from mlxserve.cli.answer import Answer, aside, usage_summary
from mlxserve.cli.conversation import Attachment, Conversation, user_message
from mlxserve.cli.resolve import own_router
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.request import Request
from mlxserve.hub.entry import Entry
from mlxserve.router.router import Router

_FLAGS = {"temperature": "--temp", "max_tokens": "--max-tokens", "seed": "--seed"}


def main(arguments: argparse.Namespace, config: Config) -> None:
    conversation = Conversation.from_arguments(arguments)
    try:
        if arguments.prompt is None and sys.stdin and sys.stdin.isatty():
            _chat(conversation, arguments, config)
        else:
            request = _request(conversation, arguments)
            asyncio.run(_run(*own_router(config), request, arguments))
    except ServeError as error:
        raise ServeError(conversation.explain(error, _FLAGS)) from error


def _chat(conversation: Conversation, arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.chat.session import chat

    if arguments.raw or arguments.json:
        raise ServeError("--raw and --json are for one answer: give a prompt with -p")
    conversation.check_options()
    asyncio.run(chat(*own_router(config), conversation, arguments.media or [], arguments.history))


def _request(conversation: Conversation, arguments: argparse.Namespace) -> Request:
    """Build the request from the prompt, any piped text and the media flags."""
    media = arguments.media or []
    piped = "" if any(_is_stdin(location) for _, location in media) else _piped()
    text = f"{piped.rstrip(os.linesep)}\n\n{arguments.prompt}" if piped and arguments.prompt else ""
    text = text or arguments.prompt or piped
    if not text and not media:
        raise ServeError("give a prompt with -p, or on standard input")
    if arguments.raw:
        if arguments.system or media or arguments.think is not None:
            raise ServeError("--system, --think and media need the template, which --raw turns off")
        return conversation.continuation(text)
    attached = [
        Attachment(kind, where, f"--{'file' if kind == 'document' else kind} {where[:200]}")
        for kind, where in media
    ]
    conversation.messages.append(user_message(text, attached))
    return conversation.request()


def _piped() -> str:
    """The text on standard input, unless that is a terminal."""
    if not sys.stdin or sys.stdin.isatty():
        return ""
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")


def _is_stdin(location: str) -> bool:
    """Whether a media flag names standard input, as /dev/stdin does."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(Path(location).stat(), os.fstat(0))
    return False


async def _run(
    router: Router, entry: Entry, request: Request, arguments: argparse.Namespace
) -> None:
    writer = (TextCompletionWriter if arguments.raw else ChatCompletionWriter)(entry.id, request)
    try:
        done = await Answer(writer.take if arguments.json else None).stream(router, entry, request)
    finally:
        await router.close()
    if arguments.json:
        print(json.dumps(writer.whole(), ensure_ascii=False, indent=2))
    aside(usage_summary(done))
