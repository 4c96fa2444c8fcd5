"""What `run` has been told so far, kept as the API's own JSON.

So a flag or a chat command has the range and the meaning of the field that it sets.
"""

import argparse
import json
import re
from dataclasses import dataclass, field
from typing import Any

from mlxserve.api.http import decode
from mlxserve.api.openai.bodies import ChatBody, CompletionBody
from mlxserve.core.errors import ServeError
from mlxserve.core.request import Request

Json = dict[str, Any]


@dataclass(frozen=True)
class Attachment:
    kind: str
    # A path, a URL or a data URI.
    location: str
    # What an error calls it.
    label: str

    @property
    def part(self) -> Json:
        return {"type": f"{self.kind}_url", f"{self.kind}_url": self.location, "label": self.label}


def question(text: str, attachments: list[Attachment]) -> Json:
    parts = [each.part for each in attachments]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


@dataclass
class Conversation:
    system: str | None = None
    options: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)

    @classmethod
    def begun_by(cls, arguments: argparse.Namespace) -> "Conversation":
        options = {
            "temperature": arguments.temp,
            "max_tokens": arguments.max_tokens,
            "seed": arguments.seed,
            "enable_thinking": arguments.think,
        }
        return cls(arguments.system, options)

    @property
    def whole(self) -> list[Json]:
        return [{"role": "system", "content": self.system}] * bool(self.system) + self.messages

    def request(self) -> Request:
        return decode(_encoded(self.options | {"messages": self.whole}), ChatBody).request()

    def continuation(self, text: str) -> Request:
        return decode(_encoded(self.options | {"prompt": text}), CompletionBody).request()

    def check_options(self) -> None:
        Conversation(options=self.options, messages=[question("Hi", [])]).request()

    def explain(self, error: ServeError, names: dict[str, str]) -> str:
        """The message, with what the user typed in the place of the body's field."""
        typed = names.get(error.field or "", "the prompt")
        if place := re.fullmatch(r"messages\[(\d+)\]\.content\[(\d+)\]", error.field or ""):
            typed = self.whole[int(place[1])]["content"][int(place[2])].get("label", typed)
        return error.message.replace(f"`{error.field}`", str(typed))


def _encoded(body: Json) -> bytes:
    """Bytes that were not UTF-8 reach us as lone surrogates, which JSON may not hold."""
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")
