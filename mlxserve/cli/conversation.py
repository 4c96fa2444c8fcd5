"""`run`'s conversation, kept as the JSON of a chat completion request.

So a flag or a chat command has the same range and meaning as the API field that it sets.
"""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from mlxserve.api.dialects.openai.bodies import ChatBody, CompletionBody
from mlxserve.api.http_client import encode_body
from mlxserve.api.server.decoding import decode
from mlxserve.cli.schema import response_format
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import Notice
from mlxserve.protocol.request import Request

Json = dict[str, Any]


@dataclass(frozen=True)
class Attachment:
    """An image, a video, a recording or a document to send with a message."""

    kind: str
    # A path, a URL or a data URI.
    location: str
    # What an error calls it.
    label: str

    @property
    def part(self) -> Json:
        part = {"type": f"{self.kind}_url", f"{self.kind}_url": self.location, "label": self.label}
        name = PurePath(self.label.removeprefix("--file ")).name
        return part | {"document_name": name} if self.kind == "document" else part


def user_message(text: str, attachments: list[Attachment]) -> Json:
    """Make a user message, with its attachments before its text."""
    parts = [attachment.part for attachment in attachments]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


@dataclass
class Conversation:
    """A system prompt, the request's options, and the messages so far."""

    system: str | None = None
    options: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    # In the place of messages, text to continue with no chat template.
    raw: str | None = None

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> "Conversation":
        options = {
            "temperature": arguments.temp,
            "max_tokens": arguments.reply_limit,
            "seed": arguments.seed,
            "enable_thinking": arguments.think,
        }
        if arguments.format is not None:
            options["response_format"] = response_format(arguments.format)
        return cls(arguments.system, options)

    @property
    def all_messages(self) -> list[Json]:
        return [{"role": "system", "content": self.system}] * bool(self.system) + self.messages

    def body(self) -> Json:
        if self.raw is None:
            return self.options | {"messages": self.all_messages}
        return self.options | {"prompt": self.raw}

    def request(self) -> Request:
        if self.raw is None:
            return decode(encode_body(self.body()), ChatBody).request()
        return decode(encode_body(self.body()), CompletionBody).request()

    def check_options(self) -> None:
        """Raise if the API would refuse these options."""
        Conversation(options=self.options, messages=[user_message("Hi", [])]).request()

    def explain(self, error: ServeError, names: dict[str, str]) -> str:
        """An error's message, with the API's field name replaced by what the user typed."""
        if error.field is None:
            return error.message
        part = self._part(error.field)
        if part and "label" in part:
            return error.naming(part["label"])
        if error.field.startswith("response_format"):
            return error.naming("the schema of --format")
        return error.naming(names.get(error.field, "the prompt"))

    def describe(self, notice: Notice) -> str:
        """A notice's message, after the attachment that it concerns, as the user typed it."""
        if (notice.param or "").startswith("response_format"):
            return notice.naming("--format")
        part = self._part(notice.param) or {}
        # A document's notices have its name in them already.
        if "label" not in part or "document_name" in part:
            return notice.message
        return f"{part['label']}: {notice.message}"

    def is_linked(self, field: str | None) -> bool:
        """Whether this field of the body is an attachment that is given by a path or a URL."""
        part = self._part(field) or {}
        kind = part.get("type", "")
        return kind.endswith("_url") and not str(part[kind]).startswith("data:")

    def _part(self, field: str | None) -> Json | None:
        if place := re.fullmatch(r"messages\[(\d+)\]\.content\[(\d+)\]", field or ""):
            part: Json = self.all_messages[int(place[1])]["content"][int(place[2])]
            return part
        return None
