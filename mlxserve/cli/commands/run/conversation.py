"""`run`'s conversation, kept as the JSON of a chat completion request.

So a flag or a chat command has the same range and meaning as the API field that it sets.
"""

import argparse
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from mlxserve.api.dialects.openai.bodies import ChatBody, CompletionBody
from mlxserve.api.http_client import encode_body
from mlxserve.api.server.decoding import decode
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
    # Further fields of its content part, such as `start`.
    options: Json = field(default_factory=dict)

    @property
    def part(self) -> Json:
        part = {"type": f"{self.kind}_url", f"{self.kind}_url": self.location, "label": self.label}
        part |= self.options
        if self.kind == "document":
            part["document_name"] = PurePath(self.label.removeprefix("--file ")).name
        return part


def user_message(text: str, attachments: list[Attachment]) -> Json:
    """Make a user message, with its attachments before its text."""
    if not attachments:
        return {"role": "user", "content": text}
    parts = [attachment.part for attachment in attachments]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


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
            "seed": arguments.reply_seed,
            "enable_thinking": arguments.think,
        }
        if arguments.format is not None:
            options["response_format"] = _response_format(arguments.format)
        return cls(arguments.system, options)

    @property
    def all_messages(self) -> list[Json]:
        if not self.system:
            return list(self.messages)
        return [{"role": "system", "content": self.system}, *self.messages]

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
        """The content part that a field of the body names, if it names one."""
        place = re.fullmatch(r"messages\[(\d+)\]\.content\[(\d+)\]", field or "")
        if place is None:
            return None
        part: Json = self.all_messages[int(place[1])]["content"][int(place[2])]
        return part


def save_conversation(conversation: Conversation, name: str) -> None:
    """Write the conversation to a new file. An existing one is never overwritten."""
    content = json.dumps({"messages": conversation.all_messages}, ensure_ascii=False, indent=2)
    path = _path(name)
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(content + "\n")
    except FileExistsError:
        raise ServeError(f"{name} exists: choose another name") from None
    except OSError as error:
        raise ServeError(f"{name} cannot be written ({error.strerror})") from None


def load_conversation(name: str) -> Conversation:
    """Read a saved conversation, and check that it makes a valid request."""
    try:
        messages = json.loads(_path(name).read_bytes())["messages"]
        # A long conversation is trimmed from its start, and must keep its system prompt.
        first = messages[0]
        if first["role"] == "system" and isinstance(first["content"], str):
            loaded = Conversation(system=first["content"], messages=messages[1:])
        else:
            loaded = Conversation(messages=messages)
        loaded.request()
    except OSError as error:
        raise ServeError(f"{name} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, ServeError):
        raise ServeError(f"{name} is not a conversation that /save wrote") from None
    return loaded


def _path(name: str) -> Path:
    """Expand a leading ~. `Path.expanduser` would raise if it named no user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _response_format(value: str) -> dict[str, Any]:
    """The `response_format` for the word `json`, a schema's file, or a schema itself."""
    if value.lower() == "json":
        return {"type": "json_object"}
    is_inline = value.lstrip().startswith("{")
    name = "the schema" if is_inline else value
    try:
        schema = json.loads(value if is_inline else Path(value).expanduser().read_bytes())
    except OSError as error:
        problem = f"takes `json` or a schema's file, and {value} cannot be read ({error.strerror})"
        raise ServeError(f"--format {problem}") from None
    except ValueError as error:
        raise ServeError(f"--format: {name} is not valid JSON: {error}") from None
    # OpenAI's tools save a schema inside these. As schemas, they would allow any answer.
    is_strict = False
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            is_strict = schema.get("strict") is True
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise ServeError(f'--format: {name} must hold an object, such as {{"type": "array"}}')
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": is_strict}}
