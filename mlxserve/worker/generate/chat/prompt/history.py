"""Reshapes a conversation into one that the template can write, and loses nothing on the way.

Each change depends only on the messages around it, so one turn's prompt stays the next one's start.
"""

import json
from typing import Any

from msgspec.structs import replace

from mlxserve.core.parts import Part
from mlxserve.core.request import Message, Tool, ToolCall
from mlxserve.worker.generate.chat import schemas
from mlxserve.worker.generate.chat.prompt.capabilities import TemplateCapabilities

_SYSTEM = ("system", "developer")


def fit(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> list[Message]:
    messages = _match_results(messages)
    if tools and not capabilities.lists_tools:
        messages = _describe_tools(messages, tools, capabilities)
    if any(each.calls or each.role == "tool" for each in messages):
        if not capabilities.writes_calls:
            messages = _spell_out_calls(messages, capabilities)
        elif not capabilities.writes_parallel_calls:
            messages = _one_call_a_message(messages)
    fitted: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            if not (any(message.parts) or message.calls or capabilities.takes_silence):
                continue
            if all(each.role in _SYSTEM for each in fitted) and not capabilities.takes_a_greeting:
                fitted.append(Message("user", [""]))
            if message.calls and any(message.parts) and not capabilities.writes_text_with_calls:
                _append(fitted, replace(message, calls=[]), capabilities)
                message = Message("assistant", [""], calls=message.calls)
        _append(fitted, message, capabilities)
    return fitted


def definition(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def with_defaults_as_text(tool: Tool) -> Tool:
    """gpt-oss's template adds the default of a list of choices to a string, and so raises."""

    def mended(own: Any) -> Any:
        listed = isinstance(own, dict) and own.keys() & {"enum", "oneOf"}
        if not listed or isinstance(own.get("default", ""), str):
            return own
        return own | {"default": json.dumps(own["default"])}

    mapped = {key: mended(own) for key, own in schemas.properties(tool.parameters).items()}
    return replace(tool, parameters=tool.parameters | {"properties": mapped})


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Clients send back what a model wrote, which may be nothing, or cut off."""
    try:
        value = json.loads(call.arguments.strip() or "{}", strict=False)
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        value = call.arguments
    return value if isinstance(value, dict) else {} if value is None else {"arguments": value}


def _append(fitted: list[Message], message: Message, capabilities: TemplateCapabilities) -> None:
    last = fitted[-1] if fitted else None
    role = message.role
    if last is None:
        demoted = role in _SYSTEM and not capabilities.takes_system
        fitted.append(replace(message, role="user") if demoted else message)
        return
    if role in _SYSTEM and not capabilities.takes_later_system:
        # It joins what it follows. As a turn of its own, it would have the template drop the
        # reasoning of the tool calls before it.
        joins = last.role != "assistant"
        message = replace(message, role="user")
    elif role == "user" and last.role == "tool":
        joins = not capabilities.takes_user_after_tool
    else:
        repeated = role == last.role and role in ("user", "assistant") and not last.calls
        joins = repeated and not capabilities.takes_repeated_roles
    if joins:
        parts = _joined(last.parts, message.parts)
        reasoning = message.reasoning or last.reasoning
        fitted[-1] = replace(last, parts=parts, calls=message.calls, reasoning=reasoning)
    else:
        fitted.append(message)


def _joined(first: list[Part], second: list[Part], gap: str = "\n\n") -> list[Part]:
    return [*first, *[gap] * (any(first) and any(second)), *second]


def _match_results(messages: list[Message]) -> list[Message]:
    """Each result gets its call's name, and follows the calls with nothing in between."""
    matched: list[Message] = []
    names: dict[str | None, str] = {}
    place = 0
    for message in messages:
        if message.role == "assistant":
            names, place = {call.id: call.name for call in message.calls}, len(matched) + 1
        if message.role != "tool":
            matched.append(message)
        elif names:
            name = message.name or names.get(message.call_id, "")
            matched.insert(place, replace(message, name=name))
            place += 1
        else:
            matched.append(Message("user", _as_text(message)))
    return matched


def _as_text(result: Message) -> list[Part]:
    return ["<tool_response>\n", *result.parts, "\n</tool_response>"]


def _describe_tools(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> list[Message]:
    listed = "\n".join(json.dumps(definition(t)["function"], ensure_ascii=False) for t in tools)
    example = capabilities.format.write([("tool_name", {"parameter_name": "value"})])
    text = (
        f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n"
        "Its result will follow in <tool_response> tags. If no tool is needed, just answer."
    )
    if messages and messages[0].role in _SYSTEM:
        return [replace(messages[0], parts=_joined(messages[0].parts, [text])), *messages[1:]]
    return [Message("system", [text]), *messages]


def _spell_out_calls(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    spelled: list[Message] = []
    after_result = False
    for message in messages:
        if message.calls:
            calls = capabilities.format.write(
                [(each.name, arguments_of(each)) for each in message.calls]
            )
            spelled.append(replace(message, parts=_joined(message.parts, [calls], "\n"), calls=[]))
        elif message.role == "tool":
            earlier = spelled.pop().parts if after_result else []
            spelled.append(Message("user", _joined(earlier, _as_text(message), "\n")))
        else:
            spelled.append(message)
        after_result = message.role == "tool"
    return spelled


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call is put just ahead of its result."""
    split: list[Message] = []
    waiting: list[ToolCall] = []
    lead = Message("assistant", [""])

    def ask(call: ToolCall) -> None:
        nonlocal lead
        waiting.remove(call)
        split.append(replace(lead, calls=[call]))
        lead = Message("assistant", [""])

    for message in messages:
        if message.role == "tool" and waiting:
            ask(next((each for each in waiting if each.id == message.call_id), waiting[0]))
        while waiting and message.role != "tool":
            ask(waiting[0])
        if message.calls:
            lead, waiting = message, list(message.calls)
        else:
            split.append(message)
    while waiting:
        ask(waiting[0])
    return split
