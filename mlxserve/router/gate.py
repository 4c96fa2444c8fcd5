"""Refuses what a model cannot take, before any media is fetched or any weights are loaded."""

from mlxserve.core.capabilities import Lacks
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.parts import Part, Source
from mlxserve.core.request import Message, Request
from mlxserve.router.catalog import Entry

_ROUTES = {
    True: ("a speech model", "/v1/audio/transcriptions", "transcribe"),
    False: ("a chat model", "/v1/chat/completions", "run"),
}


def require(entry: Entry, speech: bool) -> None:
    if entry.speech != speech:
        kind, route, command = _ROUTES[entry.speech]
        message = f"{entry.id} is {kind}: use {route}, or `mlxserve {command}`"
        raise ServeError(message, Fault.UNSUPPORTED, "model")


def admit_media(entry: Entry, request: Request, lacks: Lacks) -> Request:
    """An agent sends a tool's result with every later turn, so there the model is told instead."""

    def checked(message: Message, part: Part) -> Part:
        if not isinstance(part, Source):
            return part
        hearing = part.kind == "audio"
        if (cause := lacks.get("audio" if hearing else "image")) is None:
            return part
        what = "sound" if hearing else "pictures or video"
        if message.role == "tool":
            return f"[A part was left out: you take no {what}.]"
        problem = f"`{part.where}`: {entry.id} takes no {what}: {cause}"
        raise ServeError(problem, Fault.UNSUPPORTED, part.where)

    return request.with_parts(checked) if request.parts(Source) else request
