"""Keeps what a model cannot be shown from ending a conversation.

A client sends its whole history with every turn, so a 400 for anything in it would come back for
ever. Such content is left out instead, with a note for the model and a notice for the user.
"""

from msgspec.structs import replace

from mlxserve.protocol.capabilities import UnsupportedInputs
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import ChatPrompt, Prompt, Request


def left_out(what: str, cause: str = "", param: str | None = None) -> str:
    """Tell the user that something is left out, and return its note for the prompt."""
    text = f"{what}: {cause}" if cause else what
    notify(f"left out {text}", param)
    return f"[Left out {text}.]"


def source_left_out(source: Source, cause: str) -> str:
    """Like `left_out`, for a media part."""
    return left_out(source.label, cause, source.where)


def admit_media(model: str, request: Request, unsupported_inputs: UnsupportedInputs) -> Request:
    """Check the media against the model's inputs, and mark what is history as optional.

    A user's media that the model cannot take is refused, since they can remove it or choose
    another model. An agent's is left out.
    """

    def admitted(part: Part, from_agent: bool = False, is_earlier: bool = False) -> Part:
        if not isinstance(part, Source):
            return part
        is_audio = part.kind == "audio"
        cause = unsupported_inputs.get("audio" if is_audio else "image")
        if cause is None or part.kind == "document":
            return replace(part, optional=from_agent or is_earlier)
        what = "sound" if is_audio else "pictures or video"
        if from_agent:
            return source_left_out(part, f"this model takes no {what}")
        cause = f": {model} takes no {what}: {cause}"
        raise field_error(part.where, cause, Fault.UNSUPPORTED)

    def in_prompt(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, ChatPrompt):
            return replace(prompt, media=prompt.media and list(map(admitted, prompt.media)))
        latest = _latest_turn(prompt)
        messages = []
        follows_tool = False
        for index, message in enumerate(prompt.messages):
            # Agents put a result's media in a user's message after it, where the API wants it.
            if message.role in ("tool", "assistant"):
                follows_tool = message.role == "tool"
            from_agent = follows_tool or message.role == "assistant"
            parts = [admitted(part, from_agent, index < latest) for part in message.parts]
            messages.append(replace(message, parts=parts))
        return replace(prompt, messages=messages)

    if not request.parts(Source):
        return request
    return replace(request, prompts=list(map(in_prompt, request.prompts)))


def _latest_turn(prompt: ChatPrompt) -> int:
    """The index of the message that is to be answered. Those before it are history."""
    finished = prompt.messages[:-1] if prompt.continues else prompt.messages
    roles = enumerate(message.role for message in finished)
    return max((index for index, role in roles if role not in ("system", "developer")), default=0)
