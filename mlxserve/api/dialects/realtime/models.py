"""Finds the models of a session: one to hear, one to answer and one to speak."""

import asyncio
import contextlib
from dataclasses import dataclass

from mlxserve.api.dialects.realtime.session import AudioOutputConfig, SessionConfig
from mlxserve.api.dialects.realtime.updates import Update
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.voices import read_voices
from mlxserve.hub.names import stock_task
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.settings.units import format_size


@dataclass(frozen=True)
class _Role:
    """One of the three models of a conversation."""

    task: TaskName
    noun: str
    # The session's field that names it.
    field: str
    # An --alias for this name chooses it for every client.
    stock_name: str


_CHAT = _Role("chat", "chat model", "model", "gpt-realtime")
_SPEECH = _Role("speech", "speech model", "audio.input.transcription.model", "whisper-1")
_VOICE = _Role("tts", "text-to-speech model", "audio.output.model", "tts-1")


async def names_chat_model(router: Router, name: str) -> bool:
    """Whether a session with this model is a conversation."""
    try:
        return (await router.registry.find(name)).task == "chat"
    except ServeError:
        return stock_task(name) == "chat"


async def find_chat_model(router: Router, session: SessionConfig) -> Entry:
    return await _find(router, _CHAT, session.model)


async def find_speech_model(router: Router, session: SessionConfig) -> Entry:
    name = session.audio.input.transcription.model
    if session.is_conversation:
        return await _find(router, _SPEECH, name)
    return await router.registry.find_for("speech", name)


async def find_voice_model(router: Router, output: AudioOutputConfig) -> Entry:
    """Find the model that speaks. Among several, a voice's name can choose it."""
    if output.voice and not output.model:
        able = await _able(router, _VOICE)
        owners = await asyncio.to_thread(_with_voice, able, output.voice)
        if len(owners) == 1:
            return owners[0]
    return await _find(router, _VOICE, output.model)


async def check_chat(router: Router, update: Update) -> None:
    """Take back an update's chat model and tools, if they are not valid."""
    name = update.session.model
    # OpenAI's names are looked up only for an answer, which reading aloud never needs.
    if update.sets("model") and name and stock_task(name) != "chat":
        try:
            await find_chat_model(router, update.session)
        except ServeError as error:
            update.refuse("model", error)
    while update.sets("tools") or update.sets("tool_choice"):
        try:
            update.session.neutral_tools()
            return
        except ServeError as error:
            is_choice = error.field == "tool_choice" and update.sets("tool_choice")
            update.refuse(
                "tool_choice" if is_choice or not update.sets("tools") else "tools", error
            )


async def check_voice(router: Router, update: Update) -> None:
    """Take back an update's text-to-speech model and voice, if there are none by those names."""
    if update.sets(_VOICE.field):
        try:
            await find_voice_model(router, update.session.audio.output)
        except ServeError as error:
            update.refuse(_VOICE.field, error)
    if not (update.sets(_VOICE.field) or update.sets("audio.output.voice")):
        return
    output = update.session.audio.output
    try:
        entry = await find_voice_model(router, output)
        voices = await asyncio.to_thread(read_voices, entry.path)
    except ServeError:
        # Each answer says why it has no voice.
        return
    try:
        voices.find(output.voice)
    except ServeError as error:
        if update.sets("audio.output.voice"):
            update.refuse("audio.output.voice", error)
        else:
            update.refuse(_VOICE.field, error)


def require_room(router: Router, entries: list[Entry]) -> None:
    """Raise unless these models fit in memory together, since each would wait for the others."""
    needed = sum(entry.memory(entry.settings(router.config)).load_bytes for entry in entries)
    limit = router.residency.memory_limit
    if len(entries) > 1 and needed > limit:
        names = " and ".join(entry.id for entry in entries)
        raise ServeError(
            f"{names} need {format_size(needed)} together, and --memory-limit is "
            f"{format_size(limit)}: raise that, or use smaller models",
            Fault.UNSUPPORTED,
            "model",
        )


async def _find(router: Router, role: _Role, name: str | None) -> Entry:
    """Find the model that is named, or else the one that an alias chooses, or the only one."""
    if name and stock_task(name) != role.task:
        entry = await router.registry.find(name)
        require(entry, role.task)
        return entry
    for stock_name in filter(None, [name, role.stock_name]):
        # An alias for every name, or a server of one model, gives a model of another task.
        with contextlib.suppress(ServeError):
            entry = await router.registry.find(stock_name)
            if entry.task == role.task:
                return entry
    able = await _able(router, role)
    if len(able) == 1:
        return able[0]
    if able:
        names = " or ".join(entry.id for entry in able)
        advice = f"set `{role.field}`, or --alias {role.stock_name}=NAME"
        cause = f"the {role.noun} could be {names}: {advice}"
    elif router.only:
        cause = f"this server has no {role.noun}, since -m serves one model alone"
    else:
        cause = f"this server has no {role.noun}: pull one"
    raise ServeError(cause, Fault.MODEL_NOT_FOUND, role.field)


async def _able(router: Router, role: _Role) -> list[Entry]:
    catalog = await router.registry.rescan()
    return [entry for entry in catalog.models if entry.task == role.task]


def _with_voice(entries: list[Entry], voice: str) -> list[Entry]:
    owners = []
    for entry in entries:
        with contextlib.suppress(ServeError):
            if voice.casefold() in map(str.casefold, read_voices(entry.path).names):
                owners.append(entry)
    return owners
