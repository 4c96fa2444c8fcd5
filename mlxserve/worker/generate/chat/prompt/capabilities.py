"""Detects what a chat template supports, by rendering small probe conversations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, get_args

from mlxserve.core.request import Effort
from mlxserve.worker.generate.chat import formats
from mlxserve.worker.generate.chat.formats import FORMATS, NAME, THINKING, Format, ReasoningFormat
from mlxserve.worker.generate.chat.output.scanner import compiled
from mlxserve.worker.models.tokenizer import Tokenizer

Json = dict[str, Any]

_BEFORE, _AFTER = "ProbeBefore", "ProbeAfter"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "Listed", "description": "", "parameters": _SCHEMA}}
]
_SHORT_ID = "abcdefghi"


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class TemplateCapabilities:
    """The features of one chat template, each probed when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, tool_format: str = "auto") -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.template or ""
        self._configured_format = FORMATS.get(tool_format)

    @cached_property
    def part_markers(self) -> dict[str, str]:
        """The marker for each kind of media part that it keeps in place among the text."""
        markers = {}
        for kind in ("image", "video", "audio"):
            items = [text_part(_BEFORE), {"type": kind}, text_part(_AFTER)]
            text = self._render([{"role": "user", "content": items}])
            between, found, _ = text.partition(_BEFORE)[2].partition(_AFTER)
            # A template for strings prints the list as Python would.
            if found and between.strip() and "'type'" not in between:
                markers[kind] = between.strip()
        return markers

    @cached_property
    def needs_content_parts(self) -> bool:
        """Whether content must be a list of parts.

        Given a string, such a template loops over its characters and writes none of them.
        """
        plain, listed = (
            _BEFORE in self._render([{"role": "user", "content": content}])
            for content in (_BEFORE, [text_part(_BEFORE)])
        )
        return listed and not plain

    @cached_property
    def knows_developer(self) -> bool:
        return self._has_literal("developer")

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps_in_order("system", "user") or not self._keeps_in_order("user")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps_in_order("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._keeps_in_order("user", "user", "assistant", "assistant", "user")

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._keeps_in_order("assistant", "user") or not self._keeps_in_order("user")

    @cached_property
    def takes_empty_assistant(self) -> bool:
        turns = [("user", "Hello"), ("assistant", ""), ("user", "Hello")]
        return bool(self._render([self._message(*turn) for turn in turns]))

    @cached_property
    def writes_text_with_calls(self) -> bool:
        return "Spoken" in self._render(
            self._tool_exchange(extra=self._message("assistant", "Spoken")), _TOOLS
        )

    @cached_property
    def takes_user_after_tool(self) -> bool:
        return _AFTER in self._render(
            [*self._tool_exchange(), self._message("user", _AFTER)], _TOOLS
        )

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it renders tool definitions, and we know its call format."""
        listed = self._render([self._message("user", "Hello")], _TOOLS)
        return "Listed" in listed and (
            self._native_format is not None or self._configured_format is not None
        )

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it renders tool calls and their results."""
        return (
            self.lists_tools
            and "Called0" in self._rendered_exchange
            and "Result0" in self._rendered_exchange
        )

    @cached_property
    def writes_parallel_calls(self) -> bool:
        return "Called1" in self._render(self._tool_exchange(count=2), _TOOLS)

    @cached_property
    def wants_argument_text(self) -> bool:
        """Whether a call's arguments must be a JSON string, and not a mapping."""
        text = self._render(self._tool_exchange(arguments={"key": "Argued"}), _TOOLS)
        return "Argued" not in text or "{'key'" in text

    @cached_property
    def wants_short_ids(self) -> bool:
        return not self._render(self._tool_exchange(call_id="call_" + _SHORT_ID), _TOOLS)

    @cached_property
    def reasoning_key(self) -> str:
        """The message key that it reads earlier reasoning from."""

        def shown(key: str) -> bool:
            return "Reasoned" in self._render(self._tool_exchange(extra={key: "Reasoned"}), _TOOLS)

        return next(
            filter(shown, ("reasoning_content", "thinking", "reasoning")), "reasoning_content"
        )

    @cached_property
    def efforts(self) -> list[Effort]:
        """The values of `reasoning_effort` that it takes. Some raise on any other."""
        if "reasoning_effort" not in self._source:
            return []
        named = [level for level in get_args(Effort) if self._has_literal(level)]
        return named if len(named) > 1 else ["low", "medium", "high"]

    @cached_property
    def format(self) -> Format:
        """The tool-call format. A model whose own is unknown is told to use Hermes's."""
        return (
            self._configured_format
            or (self.lists_tools and self._native_format)
            or FORMATS["hermes"]
        )

    @cached_property
    def thinking(self) -> ReasoningFormat | None:
        """The reasoning tags, found in the template or else in the vocabulary."""
        if self.format is FORMATS["harmony"]:
            return formats.HARMONY_CHANNELS
        tests: list[Callable[[str], bool]] = [
            lambda marker: marker in self._source,
            lambda marker: self._tokenizer.find(marker) is not None,
        ]
        return next(
            (THINKING[marker] for test in tests for marker in THINKING if test(marker)), None
        )

    @cached_property
    def _native_format(self) -> Format | None:
        for format in FORMATS.values():
            if compiled(format.head.replace(NAME, "Called0")).search(self._rendered_exchange):
                return format
        if "Called0" not in self._rendered_exchange and "<tool_call>" in self._rendered_exchange:
            return FORMATS["hermes"]
        return formats.mlx_lm_format(self._rendered_exchange)

    @cached_property
    def _rendered_exchange(self) -> str:
        return self._render(self._tool_exchange(), _TOOLS)

    def _tool_exchange(
        self,
        count: int = 1,
        arguments: Json | None = None,
        call_id: str = _SHORT_ID,
        extra: Json | None = None,
    ) -> list[Json]:
        """A question, `count` tool calls and their results."""
        given = arguments or ('{"key": "value"}' if self.wants_argument_text else {"key": "value"})
        ids = [f"{call_id[:-1]}{number}" for number in range(count)]
        calls = [
            {
                "id": tool_call_id,
                "type": "function",
                "function": {"name": f"Called{index}", "arguments": given},
            }
            for index, tool_call_id in enumerate(ids)
        ]
        asking = self._message("assistant", "") | {"tool_calls": calls} | (extra or {})
        results = [
            self._message("tool", f"Result{index}")
            | {"tool_call_id": tool_call_id, "name": "Listed"}
            for index, tool_call_id in enumerate(ids)
        ]
        return [self._message("user", "Hello"), asking, *results]

    def _keeps_in_order(self, *roles: str) -> bool:
        """Whether messages with these roles are all rendered, in order."""
        text = self._render(
            [self._message(role, f"Probe{index}") for index, role in enumerate(roles)]
        )
        places = [text.find(f"Probe{index}") for index in range(len(roles))]
        return places == sorted(places) and places[0] >= 0

    def _message(self, role: str, text: str) -> Json:
        return {"role": role, "content": [text_part(text)] if self.needs_content_parts else text}

    def _has_literal(self, word: str) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Render a probe. The result is empty if the template rejects it."""
        apply = self._tokenizer.apply_template
        try:
            return apply(messages, tools=tools, tokenize=False) if apply else ""
        except Exception:
            return ""
