"""Translates input items to neutral messages, and to the tools and options that they change."""

import base64
import contextlib
import json

from msgspec.structs import replace

from mlxserve.api.dialects.content import SUMMARY_HEADING, added_tool, removed_tool, role
from mlxserve.api.dialects.options import paragraphs, required, tool_call
from mlxserve.api.dialects.responses.items import (
    Contents,
    InputItem,
    ReasoningOptions,
    TextOptions,
    ToolUpdate,
)
from mlxserve.api.dialects.responses.tools import SEARCH, ResponseTool, Toolset, function_name
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Part
from mlxserve.protocol.request import Message
from mlxserve.router.tasks.earlier_media import left_out

# Opens the `encrypted_content` of our compaction items, which is only the summary in base64.
_SUMMARY_PREFIX = "mlxserve:"


def sealed(summary: str) -> str:
    """Return a compaction item's `encrypted_content`. It is still valid after a restart."""
    return _SUMMARY_PREFIX + base64.b64encode(summary.encode()).decode()


class Conversation:
    """The messages, tools and options that a request's items add up to."""

    def __init__(self, tools: Toolset, text: TextOptions, reasoning: ReasoningOptions) -> None:
        self.messages: list[Message] = []
        self.tools = tools
        self.format = text.format
        self.effort = reasoning.effort
        # The prompt still lists these, so that it stays cached, but they may not be called.
        self.withdrawn: set[str] = set()

    def add(self, item: InputItem, where: str) -> None:
        """Add an item. An assistant's turn is several (reasoning, text, calls), and is merged."""
        match item.kind:
            case "message":
                self._message(item, where)
            case "reasoning":
                parts = _parts(item.content or item.summary, f"{where}.content")
                if text := "".join(part for part in parts if isinstance(part, str)):
                    self.messages.append(Message("assistant", [], reasoning=text))
            case "function_call":
                self._call(item, function_name(item.namespace, item.name), item.arguments)
            case "custom_tool_call":
                name = function_name(item.namespace, item.name)
                self._call(item, name, {"input": item.input or ""})
            case "tool_search_call" if item.call_id:
                self._call(item, SEARCH, item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                output = json.dumps(item.output) if isinstance(item.output, dict) else item.output
                parts = _parts(output, f"{where}.output")
                self.messages.append(Message("tool", parts, call_id=item.call_id))
            # A search that OpenAI ran has no call id.
            case "tool_search_output" if item.call_id:
                found = self._add_tools(item.tools, where, deferred=True) or "No tool was found."
                self.messages.append(Message("tool", [found], call_id=item.call_id))
            case "tool_search_output" | "additional_tools":
                # Until the model has answered there is no prompt to keep cached, and the
                # template's own list of tools is what the model was trained on.
                begun = any(message.role == "assistant" for message in self.messages)
                self._remark(self._add_tools(item.tools, where, deferred=begun))
            case "configuration_update":
                self._configure(item, where)
            case "current_time_reminder" if item.current_time:
                self._remark(f"The time is now {item.current_time}.")
            case "compaction":
                self.messages.append(Message("user", [_summary(item.encrypted_content or "")]))
            case "left_out" if isinstance(item.text, str):
                self._remark(item.text)

    def _message(self, item: InputItem, where: str) -> None:
        if item.role is None:
            raise required(f"{where}.role")
        speaker = role(item.role, where, ("system", "developer", "user", "assistant"))
        parts = _parts(item.content, f"{where}.content")
        if speaker == "assistant":
            turn = self._pop_assistant_turn(unless_has_text=True)
            self.messages.append(replace(turn, parts=paragraphs([*turn.parts, *parts])))
        elif item.content is None:
            raise required(f"{where}.content")
        else:
            self.messages.append(Message(speaker, parts))

    def _call(self, item: InputItem, name: str, arguments: object) -> None:
        text = arguments if isinstance(arguments, str | None) else json.dumps(arguments)
        turn = self._pop_assistant_turn(unless_has_text=False)
        self.messages.append(
            replace(turn, calls=[*turn.calls, tool_call(item.call_id, name, text)])
        )

    def _remark(self, text: str) -> None:
        """Tell the model something, ahead of an assistant's turn that later items may continue."""
        if not text:
            return
        remark = Message("developer", [text])
        if self._is_turn_open(unless_has_text=True):
            self.messages.insert(-1, remark)
        else:
            self.messages.append(remark)

    def _is_turn_open(self, unless_has_text: bool) -> bool:
        """Whether the last message is an assistant's turn that the next item would continue."""
        if not self.messages or self.messages[-1].role != "assistant":
            return False
        turn = self.messages[-1]
        if turn.calls or not unless_has_text:
            return True
        return not turn.parts

    def _pop_assistant_turn(self, unless_has_text: bool) -> Message:
        """Remove and return the assistant's turn that the next item continues, or a new one."""
        if self._is_turn_open(unless_has_text):
            return self.messages.pop()
        return Message("assistant", [])

    def _add_tools(
        self, tools: list[ResponseTool] | ToolUpdate | None, where: str, deferred: bool
    ) -> str:
        """Offer an item's tools, and return the text that introduces those that are deferred."""
        if not isinstance(tools, list):
            raise required(f"{where}.tools")
        texts = []
        for tool in tools:
            try:
                added = self.tools.add([tool], f"{where}.tools", deferred)
            except ServeError:
                texts.append(left_out("a tool", "its name or its schema is not valid"))
                continue
            self.withdrawn -= {function.name for function in added}
            texts += [added_tool(function) for function in added if deferred]
        return "\n\n".join(texts)

    def _configure(self, item: InputItem, where: str) -> None:
        if item.reasoning:
            self.effort = item.reasoning.effort
        if isinstance(item.text, TextOptions):
            self.format = item.text.format
        if isinstance(item.tools, ToolUpdate):
            self._update_tools(item.tools, where)

    def _update_tools(self, update: ToolUpdate, where: str) -> None:
        before = set(self.withdrawn)
        entries = update.replace or update.add or []
        if update.replace is not None:
            self.withdrawn |= self.tools.calls.keys()
        for removed in update.remove or []:
            self.withdrawn.update(self.tools.names(removed))
        for entry in entries:
            if entry.reference:
                self.withdrawn.difference_update(self.tools.names(entry.reference))
        definitions = [entry.definition for entry in entries if entry.definition]
        texts = [self._add_tools(definitions, where, deferred=True)]
        texts += map(removed_tool, sorted(self.withdrawn - before))
        texts += (f"You can call {name} again." for name in sorted(before - self.withdrawn))
        self._remark("\n\n".join(filter(None, texts)))


def _summary(content: str) -> str:
    """Return the text for a compaction item. Another server's cannot be read."""
    if content.startswith(_SUMMARY_PREFIX):
        with contextlib.suppress(ValueError):
            summary = base64.b64decode(content.removeprefix(_SUMMARY_PREFIX)).decode()
            return f"{SUMMARY_HEADING}\n\n{summary}"
    return left_out("a summary of the conversation so far", "another server encrypted it")


def _parts(content: Contents, where: str) -> list[Part]:
    if isinstance(content, list):
        return paragraphs([part.neutral(f"{where}[{index}]") for index, part in enumerate(content)])
    return [content or ""]
