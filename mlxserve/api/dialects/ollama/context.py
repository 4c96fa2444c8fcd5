"""/api/generate's `context`: the conversation so far, as integers that the client sends back.

Ollama's are token ids. Ours hold the messages' text, so each turn goes through the chat template as
a whole conversation. Each message is a role's byte, which UTF-8 never uses, and then its text. An
integer holds three bytes, above a bit that no token id has.
"""

import re

from mlxserve.protocol.errors import field_error
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import Message, Role

_MARKS: dict[Role, bytes] = {"system": b"\xf8", "user": b"\xf9", "assistant": b"\xfa"}
_ROLES = {mark: role for role, mark in _MARKS.items()}
_MESSAGE = re.compile(b"([\xf8-\xfa])([^\xf8-\xff]*)")
_NO_PICTURE = "[Left out an attachment: it was shown only in its own turn.]\n"
_PADDING = b"\xff"
_WIDTH = 3
_FLAG = 1 << 8 * _WIDTH


def to_context(messages: list[Message]) -> list[int]:
    """Encode the messages' text, with a note in the place of each picture."""
    data = bytearray()
    for message in messages:
        texts = [part if isinstance(part, str) else _NO_PICTURE for part in message.parts]
        data += _MARKS[message.role] + "".join(texts).encode()
    data += _PADDING * (-len(data) % _WIDTH)
    return [_FLAG + int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH)]


def from_context(context: list[int]) -> list[Message]:
    """Decode a context. Clients cut its start to shorten it, and then whole turns are left."""
    if context and not _FLAG <= min(context) <= max(context) < 2 * _FLAG:
        cause = "is not one that this server returned: leave it out to start afresh"
        raise field_error("context", cause)
    data = b"".join((number - _FLAG).to_bytes(_WIDTH) for number in context)
    messages = [
        Message(_ROLES[mark], [text.decode(errors="replace")])
        for mark, text in _MESSAGE.findall(data)
    ]
    if _NO_PICTURE.encode() in data:
        notify("left out an earlier turn's images, which `context` cannot hold", "context")
    if messages and messages[0].role == "assistant":
        # Its question was cut off.
        return messages[1:]
    return messages
