"""Builds a conversation from the flags and standard input, and answers it or starts a chat."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path

from mlxserve.api.dialects.openai.replies import ChatCompletionWriter, TextCompletionWriter
from mlxserve.cli.commands.run.answer import Answer, aside, usage_summary
from mlxserve.cli.commands.run.backend import Backend
from mlxserve.cli.commands.run.conversation import Attachment, Conversation, Json, user_message
from mlxserve.cli.commands.run.files import attachment, mentioned, piped_attachment
from mlxserve.cli.local_server import own_router
from mlxserve.cli.resolve import names_a_model, with_model
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import notices_field
from mlxserve.settings.sources import Config

_FLAGS = {"temperature": "--temp", "max_tokens": "--max-tokens", "seed": "--seed"}


def main(arguments: argparse.Namespace, config: Config) -> None:
    config = _take_words(arguments, config)
    conversation = Conversation.from_arguments(arguments)
    try:
        if arguments.prompt is None and sys.stdin and sys.stdin.isatty():
            if arguments.raw or arguments.json:
                raise ServeError("--raw and --json are for one answer: give a prompt with -p")
            conversation.check_options()
            use = _chat
        else:
            _add_prompt(conversation, arguments)
            # So that a bad flag is refused before any download.
            conversation.request()
            use = _answer
        router, entry = own_router(config, "chat")
        _attach_mentioned(conversation, arguments, entry)
        if conversation.messages and isinstance(conversation.messages[-1]["content"], list):
            _check_span(arguments, conversation.messages[-1]["content"])
        else:
            _check_span(arguments, [{"type": f"{kind}_url"} for kind, _ in arguments.media or []])

        async def run() -> None:
            async with Backend(config, router, entry, arguments.server) as backend:
                await use(backend, conversation, arguments)

        asyncio.run(run())
    except ServeError as error:
        raise ServeError(conversation.explain(error, _FLAGS)) from error


def _take_words(arguments: argparse.Namespace, config: Config) -> Config:
    """Read `run MODEL PROMPT` as `run -m MODEL -p PROMPT`.

    A single word is always a model, so that a mistyped name is not sent as a prompt.
    """
    words = arguments.words
    if words and arguments.model is None:
        is_sentence = len(words[0].split()) > 1
        if not is_sentence or arguments.prompt or names_a_model(words[0], config, "chat"):
            config, words = with_model(config, words[0]), words[1:]
    if words:
        if arguments.prompt is not None:
            raise ServeError(f"unrecognized arguments: {' '.join(words)}. -p gives the prompt")
        arguments.prompt = " ".join(words)
    return config


async def _chat(
    backend: Backend, conversation: Conversation, arguments: argparse.Namespace
) -> None:
    from mlxserve.cli.commands.run.chat.session import chat

    await chat(backend, conversation, _flagged(arguments), arguments.history)


def _add_prompt(conversation: Conversation, arguments: argparse.Namespace) -> None:
    """Give the conversation its prompt, with whatever is piped in and the media flags."""
    media = arguments.media or []
    content = b""
    if sys.stdin and not sys.stdin.isatty() and not any(_is_stdin(path) for _, path in media):
        content = sys.stdin.buffer.read()
    piped_file = piped_attachment(content)
    piped = "" if piped_file else _piped_text(content)
    text = arguments.prompt or piped
    if piped and arguments.prompt:
        text = f"{piped.rstrip(os.linesep)}\n\n{arguments.prompt}"
    if not text and not media and not piped_file:
        raise ServeError("give a prompt with -p, or on standard input")
    if arguments.raw:
        if arguments.system or media or piped_file or arguments.think is not None:
            raise ServeError("--system, --think and media need the template, which --raw turns off")
        conversation.raw = text
        return
    attached = _flagged(arguments)
    if piped_file:
        attached.append(_with_options(piped_file, arguments))
        aside(f"Attached {piped_file.label}")
    conversation.messages.append(user_message(text, attached))


def _flagged(arguments: argparse.Namespace) -> list[Attachment]:
    """The attachments that the media flags name."""
    attached = []
    for kind, where in arguments.media or []:
        flag = "--file" if kind == "document" else f"--{kind}"
        attached.append(_with_options(attachment(kind, where, f"{flag} {where[:200]}"), arguments))
    return attached


def _with_options(item: Attachment, arguments: argparse.Namespace) -> Attachment:
    if item.kind not in ("video", "audio"):
        return item
    options = {"start": arguments.start, "end": arguments.end, "sound": arguments.sound}
    given = {name: value for name, value in options.items() if value is not None}
    return dataclasses.replace(item, options=given)


def _check_span(arguments: argparse.Namespace, parts: list[Json]) -> None:
    """Refuse --start or --end if there is nothing for them to apply to."""
    if arguments.start is None and arguments.end is None:
        return
    if arguments.end is not None and arguments.end <= (arguments.start or 0):
        raise ServeError("--end must be after --start")
    if not any(part["type"] in ("video_url", "audio_url") for part in parts):
        raise ServeError("--start and --end need a --video or an --audio")


def _piped_text(content: bytes) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return content.decode("utf-8-sig")
    raise ServeError(
        "standard input is not text in UTF-8, nor a picture, a video, a recording or a PDF. "
        "`iconv -t UTF-8` converts text"
    )


def _attach_mentioned(
    conversation: Conversation, arguments: argparse.Namespace, entry: Entry
) -> None:
    """Attach the files that the typed prompt names. Untrusted piped text attaches none."""
    if not arguments.prompt or arguments.raw:
        return
    flagged = [location for _, location in arguments.media or []]
    message = conversation.messages[-1]
    for kind, path in mentioned(arguments.prompt, entry.unsupported_inputs, flagged):
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        message["content"].insert(-1, _with_options(attachment(kind, path), arguments).part)
        aside(f"Attached {path}")


def _is_stdin(location: str) -> bool:
    """Whether a media flag names standard input, as /dev/stdin does."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(Path(location).stat(), os.fstat(0))
    return False


async def _answer(
    backend: Backend, conversation: Conversation, arguments: argparse.Namespace
) -> None:
    writer_type = TextCompletionWriter if arguments.raw else ChatCompletionWriter
    writer = writer_type(backend.entry.id, conversation.request())
    answer = Answer(writer.take if arguments.json else None)
    done = await answer.stream(backend.generate(conversation))
    if arguments.json:
        print(json.dumps(writer.whole() | notices_field(), ensure_ascii=False, indent=2))
    aside(usage_summary(done))
    if arguments.format and answer.cut_off:
        raise ServeError("the token limit cut the answer off, so it may not be whole JSON")
