"""What a chat template can do. None says so, so each is tried on small conversations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, get_args

from mlxserve.core.request import Effort
from mlxserve.worker.generate.chat import formats
from mlxserve.worker.generate.chat.formats import FORMATS, NAME, THINKING, Format, Thinking
from mlxserve.worker.generate.chat.output.scanner import compiled
from mlxserve.worker.models.tokenizer import Tokenizer

Json = dict[str, Any]

_BEFORE, _AFTER = "ProbeBefore", "ProbeAfter"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "Listed", "description": "", "parameters": _SCHEMA}}
]
_SHORT_ID = "abcdefghi"


def text_item(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class TemplateCapabilities:
    def __init__(self, tokenizer: Tokenizer, tool_format: str = "auto") -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.template or ""
        self._chosen = FORMATS.get(tool_format)

    @cached_property
    def item_markers(self) -> dict[str, str]:
        """What it writes for each kind of item that it keeps in its place among the text."""
        markers = {}
        for kind in ("image", "video", "audio"):
            items = [text_item(_BEFORE), {"type": kind}, text_item(_AFTER)]
            text = self._render([{"role": "user", "content": items}])
            between, found, _ = text.partition(_BEFORE)[2].partition(_AFTER)
            # A template for strings prints the list as Python would.
            if found and between.strip() and "'type'" not in between:
                markers[kind] = between.strip()
        return markers

    @cached_property
    def needs_items(self) -> bool:
        """Given a string, such a template loops over its characters and writes none of them."""
        plain, listed = (
            _BEFORE in self._render([{"role": "user", "content": content}])
            for content in (_BEFORE, [text_item(_BEFORE)])
        )
        return listed and not plain

    @cached_property
    def knows_developer(self) -> bool:
        return self._quotes("developer")

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps("system", "user") or not self._keeps("user")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._keeps("user", "user", "assistant", "assistant", "user")

    @cached_property
    def takes_a_greeting(self) -> bool:
        return self._keeps("assistant", "user") or not self._keeps("user")

    @cached_property
    def takes_silence(self) -> bool:
        turns = [("user", "Hello"), ("assistant", ""), ("user", "Hello")]
        return bool(self._render([self._said(*each) for each in turns]))

    @cached_property
    def writes_text_with_calls(self) -> bool:
        return "Spoken" in self._render(
            self._round_trip(extra=self._said("assistant", "Spoken")), _TOOLS
        )

    @cached_property
    def takes_user_after_tool(self) -> bool:
        return _AFTER in self._render([*self._round_trip(), self._said("user", _AFTER)], _TOOLS)

    @cached_property
    def lists_tools(self) -> bool:
        listed = self._render([self._said("user", "Hello")], _TOOLS)
        return "Listed" in listed and (self._own_format is not None or self._chosen is not None)

    @cached_property
    def writes_calls(self) -> bool:
        """And their results."""
        return self.lists_tools and "Called0" in self._sample and "Result0" in self._sample

    @cached_property
    def writes_parallel_calls(self) -> bool:
        return "Called1" in self._render(self._round_trip(count=2), _TOOLS)

    @cached_property
    def wants_argument_text(self) -> bool:
        text = self._render(self._round_trip(arguments={"key": "Argued"}), _TOOLS)
        return "Argued" not in text or "{'key'" in text

    @cached_property
    def wants_short_ids(self) -> bool:
        return not self._render(self._round_trip(call_id="call_" + _SHORT_ID), _TOOLS)

    @cached_property
    def reasoning_key(self) -> str:
        def shown(key: str) -> bool:
            return "Reasoned" in self._render(self._round_trip(extra={key: "Reasoned"}), _TOOLS)

        return next(
            filter(shown, ("reasoning_content", "thinking", "reasoning")), "reasoning_content"
        )

    @cached_property
    def efforts(self) -> list[Effort]:
        """The values of `reasoning_effort` that it takes. Some raise on any other."""
        if "reasoning_effort" not in self._source:
            return []
        named = [level for level in get_args(Effort) if self._quotes(level)]
        return named if len(named) > 1 else ["low", "medium", "high"]

    @cached_property
    def format(self) -> Format:
        """A model whose own is unknown is told to use the commonest."""
        return self._chosen or (self.lists_tools and self._own_format) or FORMATS["hermes"]

    @cached_property
    def thinking(self) -> Thinking | None:
        if self.format is FORMATS["harmony"]:
            return formats.CHANNELS
        tests: list[Callable[[str], bool]] = [
            lambda sign: sign in self._source,
            lambda sign: self._tokenizer.find(sign) is not None,
        ]
        return next((THINKING[sign] for test in tests for sign in THINKING if test(sign)), None)

    @cached_property
    def _own_format(self) -> Format | None:
        for format in FORMATS.values():
            if compiled(format.head.replace(NAME, "Called0")).search(self._sample):
                return format
        if "Called0" not in self._sample and "<tool_call>" in self._sample:
            return FORMATS["hermes"]
        return formats.borrowed(self._sample)

    @cached_property
    def _sample(self) -> str:
        return self._render(self._round_trip(), _TOOLS)

    def _round_trip(
        self,
        count: int = 1,
        arguments: Json | None = None,
        call_id: str = _SHORT_ID,
        extra: Json | None = None,
    ) -> list[Json]:
        given = arguments or ('{"key": "value"}' if self.wants_argument_text else {"key": "value"})
        ids = [f"{call_id[:-1]}{number}" for number in range(count)]
        calls = [
            {"id": each, "type": "function", "function": {"name": f"Called{n}", "arguments": given}}
            for n, each in enumerate(ids)
        ]
        asking = self._said("assistant", "") | {"tool_calls": calls} | (extra or {})
        results = [
            self._said("tool", f"Result{n}") | {"tool_call_id": each, "name": "Listed"}
            for n, each in enumerate(ids)
        ]
        return [self._said("user", "Hello"), asking, *results]

    def _keeps(self, *roles: str) -> bool:
        text = self._render([self._said(role, f"Probe{n}") for n, role in enumerate(roles)])
        places = [text.find(f"Probe{n}") for n in range(len(roles))]
        return places == sorted(places) and places[0] >= 0

    def _said(self, role: str, text: str) -> Json:
        return {"role": role, "content": [text_item(text)] if self.needs_items else text}

    def _quotes(self, word: str) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        apply = self._tokenizer.apply_template
        try:
            return apply(messages, tools=tools, tokenize=False) if apply else ""
        except Exception:
            return ""
