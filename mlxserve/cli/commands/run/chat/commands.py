"""Interprets a line of the chat: a message, a slash command or a dropped file."""

import difflib
import json
import re
from dataclasses import replace

from mlxserve.cli.commands.run import files
from mlxserve.cli.commands.run.answer import aside
from mlxserve.cli.commands.run.chat.editor import unfenced
from mlxserve.cli.commands.run.chat.state import ChatState
from mlxserve.cli.commands.run.conversation import (
    Conversation,
    load_conversation,
    save_conversation,
)
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.request import Sampling

COMMANDS = {
    "/image FILE [TEXT]": "attach a picture, or drop one here",
    "/video FILE [TEXT]": "attach a clip",
    "/audio FILE [TEXT]": "attach a sound",
    "/file FILE [TEXT]": "attach a PDF or a text file",
    "/system [TEXT]": "set the system prompt, or remove it",
    "/model [NAME]": "go on with another model or preset, or list them",
    "/set [NAME VALUE]": "set an option, such as temp or think, or show them all",
    "/retry": "answer the last question again",
    "/undo": "take back the last attachment or question",
    "/clear": "start a new conversation",
    "/save FILE": "write the conversation to a new file",
    "/load FILE": "go on with a saved one",
    "/help": "show this",
    "/bye": "leave, as Ctrl-D does",
}
EXIT_COMMANDS = ("/bye", "/exit", "/quit")
_KEY_HELP = """
Ctrl-C stops an answer. Up and Ctrl-R recall what you typed, and Tab completes.
For several lines, paste them, use Alt-Enter, or put them between \"\"\" and \"\"\"."""
# Maps each name that /set takes to its field in the request.
_OPTIONS = {name: name for name in (*Sampling.__struct_fields__, "max_tokens", "seed")} | {
    "think": "enable_thinking"
}
_OPTION_ALIASES = {"temp": "temperature", "num_predict": "max_tokens"}
_KEYWORDS = {"on": True, "true": True, "off": False, "false": False, "default": None}


async def handle_line(state: ChatState, line: str) -> None:
    """Act on one line that the user entered."""
    text = line.strip()
    quoted = unfenced(text)
    if quoted is not None:
        await state.send(quoted)
        return
    command = re.fullmatch(r"/([a-zA-Z]+|\?)(?:\s+(.*))?", text, re.DOTALL)
    if command:
        await _command(state, command[1].lower(), command[2] or "")
        return
    dropped, rest = files.dropped(text)
    if dropped:
        await _attach(state, dropped, rest)
    elif text or state.attached:
        # Pasted code keeps the indent of its first line.
        await _attach_and_send(state, line.rstrip())


async def _command(state: ChatState, name: str, rest: str) -> None:
    """Run the slash command `name`, with the rest of its line."""
    conversation = state.conversation
    match name:
        case "image" | "video" | "audio" | "file" | "save" | "load" if not rest:
            raise ServeError(f"name a file: /{name} FILE")
        case "retry" | "undo" | "clear" if rest:
            raise ServeError(f"/{name} takes nothing after it")
        case "image" | "video" | "audio" | "file":
            locations, text = files.leading_files(rest)
            if not locations:
                raise ServeError(f"there is no file {files.first_word(rest)[0]}")
            kind = "document" if name == "file" else name
            await _attach(state, [(kind, location) for location in locations], text)
        case "system":
            quoted = unfenced(rest)
            conversation.system = rest if quoted is None else quoted
            aside("Set the system prompt" if conversation.system else "Removed the system prompt")
        case "model" if rest:
            await state.switch_model(_file_name(rest))
        case "model":
            aside(state.list_models())
        case "set":
            _set(conversation, rest.split())
        case "retry":
            await state.retry()
        case "undo":
            aside(state.undo())
        case "clear":
            state.restart([])
            aside("Started a new conversation")
        case "save":
            if not conversation.all_messages:
                raise ServeError("there is nothing to save yet")
            save_conversation(conversation, _file_name(rest))
            aside(f"Saved {_file_name(rest)}")
        case "load":
            loaded = load_conversation(_file_name(rest))
            conversation.system = loaded.system
            state.restart(loaded.messages)
            aside(f"Loaded {len(loaded.messages)} messages")
        case "help" | "?":
            lines = [f"{usage:20}{meaning}" for usage, meaning in COMMANDS.items()]
            aside("\n".join([*lines, _KEY_HELP]))
        case _:
            known = [usage.split()[0] for usage in COMMANDS]
            near = difflib.get_close_matches(f"/{name}", known, n=1)
            advice = f"did you mean {near[0]}?" if near else "/help lists them."
            raise ServeError(f'/{name} is not a command: {advice} To send it, wrap it in """')


async def _attach(state: ChatState, media: list[tuple[str, str]], text: str) -> None:
    for kind, location in media:
        await state.attach(kind, location)
    if text:
        await _attach_and_send(state, text)


async def _attach_and_send(state: ChatState, text: str) -> None:
    """Send a message, with the files that it names."""
    waiting = [item.label for item in state.attached]
    for kind, location in files.mentioned(text, state.unsupported_inputs, waiting):
        await state.attach(kind, location)
    await state.send(text)


def _file_name(text: str) -> str:
    """A file's name, which may be quoted, or have bare spaces in it."""
    word, rest = files.first_word(text)
    return text if rest else word


def _set(conversation: Conversation, words: list[str]) -> None:
    """Run /set: show every option, or check and change one."""
    if not words:
        for name, field in _OPTIONS.items():
            value = conversation.options.get(field)
            aside(f"{name:20}{'default' if value is None else json.dumps(value)}")
        return
    # Ollama's spellings: `/set parameter temperature 0`, `/set think` and `/set nothink`.
    if words[0] == "parameter":
        words = words[1:]
    if words == ["think"]:
        words = ["think", "on"]
    elif words == ["nothink"]:
        words = ["think", "off"]
    name = words[0].lower().replace("-", "_") if words else ""
    name = _OPTION_ALIASES.get(name, name)
    if len(words) != 2 or name not in _OPTIONS:
        raise ServeError(f"/set takes a value, or `default`, for one of {', '.join(_OPTIONS)}")
    options = conversation.options | {_OPTIONS[name]: _value(words[1])}
    try:
        replace(conversation, options=options).check_options()
    except ServeError as error:
        raise ServeError(conversation.explain(error, {_OPTIONS[name]: name})) from None
    conversation.options = options
    aside(f"Set {name} to {words[1]}")


def _value(word: str) -> object:
    """Parse an option's value as a boolean, `default`, a number, or else a string."""
    if word.lower() in _KEYWORDS:
        return _KEYWORDS[word.lower()]
    if re.fullmatch(r"-?\d{1,20}", word):
        return int(word)
    if re.fullmatch(r"-?\d{0,20}\.\d+", word):
        return float(word)
    return word
