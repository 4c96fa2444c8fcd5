"""Renders probe conversations, in the shape of message that one chat template takes."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mlxserve.models.tokenizer import Tokenizer

Json = dict[str, Any]
Call = tuple[str, Json]

# Words that no template holds, so that each can be found in a rendering.
ASKED, ANSWERED, REASONED, RESULT = "ProbeAsked", "ProbeAnswered", "ProbeReasoned", "ProbeResult"
FIRST, SECOND = "ProbeFirst", "ProbeSecond"
KEY, VALUE = "probe_a", "ProbeValue"
# With a digit added, this is the nine characters that Mistral's templates insist on.
ID_STEM = "probeids"
CALL: Call = (FIRST, {KEY: VALUE})
SECOND_CALL: Call = (SECOND, {KEY: VALUE})
_SCHEMA = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key"}}}
LISTED = "ProbeListed"
TOOLS = [
    {"type": "function", "function": {"name": LISTED, "description": "", "parameters": _SCHEMA}}
]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def id_with_name(name: str, number: int) -> str:
    """The id that Kimi's models write for a call, and expect to see in the history."""
    return f"functions.{name}:{number}"


def _call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class TemplateProbe:
    """A chat template, and the shape of the messages that it takes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def no_tools(self) -> list[Json] | None:
        """The value of `tools` when there are none. A template made for tools may need a list."""
        question = [{"role": "user", "content": ASKED}]
        if not self._render(question, None) and self._render(question, []):
            return []
        return None

    @cached_property
    def needs_content_parts(self) -> bool:
        """Whether content must be a list of parts.

        Given a string, such a template loops over its characters and writes none of them.
        """
        with_string = self.render([{"role": "user", "content": ASKED}])
        with_parts = self.render([{"role": "user", "content": [text_part(ASKED)]}])
        return ASKED in with_parts and ASKED not in with_string

    @cached_property
    def wants_argument_text(self) -> bool:
        """Whether a call's arguments must be a JSON string, and not a mapping."""
        text = self.render(self._exchange([(f"{ID_STEM}0", FIRST, {KEY: VALUE})]), TOOLS)
        return VALUE not in text or str({KEY: VALUE}) in text

    @cached_property
    def wants_short_ids(self) -> bool:
        call = (f"call_{ID_STEM}0", FIRST, self._arguments({KEY: VALUE}))
        return not self.render(self._exchange([call]), TOOLS)

    @cached_property
    def wants_name_in_id(self) -> bool:
        """Whether it writes a call's id in the place of the tool's name."""
        call = (f"{ID_STEM}0", FIRST, self._arguments({KEY: VALUE}))
        text = self.render(self._exchange([call])[:2], TOOLS)
        return FIRST not in text and ID_STEM in text

    @cached_property
    def reasoning_key(self) -> str:
        """The message key that it reads earlier reasoning from."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            if REASONED in self.render(self.exchange(extra={key: REASONED}), TOOLS):
                return key
        return "reasoning_content"

    def message(self, role: str, text: str) -> Json:
        if self.needs_content_parts:
            return {"role": role, "content": [text_part(text)]}
        return {"role": role, "content": text}

    def exchange(self, calls: Sequence[Call] = (CALL,), extra: Json | None = None) -> list[Json]:
        """A question, a message with these calls and `extra` keys, and the calls' results."""
        identified = []
        for number, (name, arguments) in enumerate(calls):
            call_id = f"{ID_STEM}{number}"
            if self.wants_name_in_id:
                call_id = id_with_name(name, number)
            identified.append((call_id, name, self._arguments(arguments)))
        question, calling, *results = self._exchange(identified)
        return [question, calling | (extra or {}), *results]

    def render(self, messages: list[Json], tools: list[Json] | None = None, **options: Any) -> str:
        """Render a probe. The result is empty if the template rejects it."""
        return self._render(messages, tools or self.no_tools, **options)

    def _render(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        apply = self.tokenizer.apply_template
        if apply is None:
            return ""
        try:
            return apply(messages, tools=tools, tokenize=False, **options)
        except Exception:
            return ""

    def _arguments(self, arguments: Json) -> Json | str:
        if self.wants_argument_text:
            return json.dumps(arguments, ensure_ascii=False)
        return arguments

    def _exchange(self, calls: list[tuple[str, str, Json | str]]) -> list[Json]:
        results = [
            self.message("tool", RESULT) | {"tool_call_id": call_id, "name": LISTED}
            for call_id, _, _ in calls
        ]
        calling = self.message("assistant", "") | {"tool_calls": [_call(*call) for call in calls]}
        return [self.message("user", ASKED), calling, *results]
