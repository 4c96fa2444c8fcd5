"""`mlxserve run`: the server's own path to a model, without HTTP."""

import argparse
import asyncio
import contextlib
import json
import sys

from mlxserve.api.openai.bodies import ChatBody, CompletionBody, read_body
from mlxserve.api.openai.replies import ChatReplies, CompletionReplies
from mlxserve.cli.resolve import resolve_model
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.events import Delta, Done, collect
from mlxserve.core.request import Request
from mlxserve.router.catalog import Entry
from mlxserve.router.router import Router

_FLAGS = {"temperature": "--temp", "max_tokens": "--max-tokens", "seed": "--seed"}


def main(arguments: argparse.Namespace, config: Config) -> None:
    request = _request(arguments)
    entry = resolve_model(config.settings())
    asyncio.run(_run(Router(config, entry), entry, request, arguments))


def _request(arguments: argparse.Namespace) -> Request:
    """Built as a body, so that flags have the ranges and the meanings of the API's fields."""
    text = arguments.prompt
    if text is None and not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not text:
        raise ServeError("give a prompt with -p, or on standard input")
    if arguments.raw and arguments.system:
        raise ServeError("--system needs the chat template, which --raw turns off")
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    body = {
        "prompt": text,
        "messages": [*system, {"role": "user", "content": text}],
        "temperature": arguments.temp,
        "max_tokens": arguments.max_tokens,
        "seed": arguments.seed,
    }
    encoded = json.dumps(body).encode()
    try:
        if arguments.raw:
            return read_body(encoded, CompletionBody).request()
        return read_body(encoded, ChatBody).request()
    except ServeError as error:
        flag = _FLAGS.get(error.field or "", "the prompt")
        raise ServeError(error.message.replace(f"`{error.field}`", flag)) from None


async def _run(
    router: Router, entry: Entry, request: Request, arguments: argparse.Namespace
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)
        events = await stack.enter_async_context(
            contextlib.aclosing(router.generate(entry, request))
        )
        if arguments.json:
            choices, done = await collect(events)
            replies = (CompletionReplies if arguments.raw else ChatReplies)(entry.id, request)
            print(json.dumps(replies.whole(choices, done), ensure_ascii=False, indent=2))
            _report(done)
            return
        line_open = False
        try:
            async for event in events:
                if isinstance(event, Delta):
                    print(event.text, end="", flush=True)
                    line_open = not event.text.endswith("\n")
                elif isinstance(event, Done):
                    done = event
        finally:
            if line_open:
                print(flush=True)
        _report(done)


def _report(done: Done) -> None:
    print(
        f"{done.prompt_tokens} prompt tokens in {done.prompt_seconds:.2f} s, "
        f"{done.completion_tokens} generated at "
        f"{done.completion_tokens / done.completion_seconds:.1f} tokens/s",
        file=sys.stderr,
    )
