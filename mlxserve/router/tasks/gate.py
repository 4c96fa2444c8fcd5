"""Request validation against the model's abilities and the limits, before anything is loaded."""

import msgspec

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.protocol.parts import Source
from mlxserve.protocol.request import ChatPrompt, Request
from mlxserve.settings.declared import Settings, flag_name
from mlxserve.settings.types import LONGEST_STOP

_ROUTES = {
    "speech": "a speech model: use /v1/audio/transcriptions, or `mlxserve transcribe`",
    "tts": "a text-to-speech model: use /v1/audio/speech, or `mlxserve speak`",
    "turn": "a turn model: /v1/realtime uses it by itself, for semantic_vad",
    "diarization": "a diarization model: name a speech model, and ask for the format diarized_json",
    "chat": "a chat model: use /v1/chat/completions, or `mlxserve run`",
    "embedding": "an embedding model: use /v1/embeddings",
    "rerank": "a reranker: use /v1/rerank",
}


def require(entry: Entry, *tasks: TaskName) -> None:
    """Raise unless the model does one of these tasks, naming the route that it does serve."""
    entry.require_runnable()
    if entry.task not in tasks:
        raise ServeError(f"{entry.id} is {_ROUTES[entry.task]}", Fault.UNSUPPORTED, "model")


def check_limits(request: Request, settings: Settings) -> None:
    """Raise if a generation request exceeds a configured limit."""
    chats = [prompt for prompt in request.prompts if isinstance(prompt, ChatPrompt)]
    rules = [request.constraint, *(chat.tools.offered for chat in chats)]
    rules_field = request.constraint.where if request.constraint else "tools"
    for name, field, count, what in (
        ("max_choices", "n", len(request.prompts) * request.n, "choices"),
        ("max_messages", "messages", sum(len(chat.messages) for chat in chats), "messages"),
        ("max_media_parts", "messages", len(request.parts(Source)), "media parts"),
        ("max_stop_strings", "stop", len(request.stop), "stop strings"),
        ("max_schema_size", rules_field, len(msgspec.json.encode(rules)), "bytes of schemas"),
    ):
        limit = getattr(settings, name)
        if count > limit:
            cause = f": the request has {count} {what}, and {flag_name(name)} is {limit}"
            raise field_error(field, cause)
    if any(len(stop) > LONGEST_STOP for stop in request.stop):
        raise field_error("stop", f": a string has over {LONGEST_STOP} characters")


def check_encoding(entry: Entry, request: EncodeRequest, settings: Settings) -> None:
    """Validate an embedding or rerank request. An embedding model can rank too, by similarity."""
    if request.query is None or entry.task != "rerank":
        require(entry, "embedding")
    count = len(request.inputs)
    if count == 0:
        raise field_error(request.where, "is empty")
    if count > settings.max_inputs:
        cause = f"has {count} items, and --max-inputs is {settings.max_inputs}"
        raise field_error(request.where, cause)
