"""Rewrites a conversation into one that the chat template accepts, without losing content.

Each change depends only on nearby messages, so one turn's prompt stays a prefix of the next, and
the prefix cache still hits.
"""

import hashlib
import itertools
import json
from typing import Any

from msgspec.structs import replace

from mlxserve.chat import schemas
from mlxserve.chat.detect.probe import id_with_name
from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.protocol.parts import Part
from mlxserve.protocol.request import Message, Tool, ToolCall

_SYSTEM = ("system", "developer")


def fit(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> list[Message]:
    """Work around each feature of this conversation that the template lacks."""
    messages = _match_results(messages)
    if tools and not capabilities.lists_tools:
        messages = _describe_tools(messages, tools, capabilities)
    if any(message.calls or message.role == "tool" for message in messages):
        if not capabilities.writes_calls:
            messages = _calls_as_text(messages, capabilities)
        else:
            messages = _with_template_ids(messages, capabilities)
            if not capabilities.writes_parallel_calls:
                messages = _split_parallel_calls(messages)
    if messages and not any(map(_is_question, messages)) and capabilities.needs_user:
        # An agent's compaction can leave none.
        system = list(itertools.takewhile(_is_system, messages))
        messages = [*system, Message("user", [""]), *messages[len(system) :]]
    fitted: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            _append_reply(fitted, message, capabilities)
        else:
            _append(fitted, message, capabilities)
    return fitted


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    """Add a paragraph to the system prompt, or make it the system prompt if there is none."""
    if messages and messages[0].role in _SYSTEM:
        return [replace(messages[0], parts=_join_parts(messages[0].parts, [text])), *messages[1:]]
    return [Message("system", [text]), *messages]


def definition(tool: Tool) -> dict[str, Any]:
    """A tool in OpenAI's form, which templates expect."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def simplified(tool: Tool) -> Tool:
    """A tool whose schemas have what templates take for granted, and raise without.

    That is one type, a description, an array's items, an object's properties, and a default that
    can be joined to a string.
    """

    def simple(schema: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(schema.get("type"), str):
            _give_one_type(schema, tool.parameters)
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
        if schema["type"] == "array" and not isinstance(schema.get("items"), dict):
            schema["items"] = {"type": "string", "description": ""}
        if schema["type"] == "object":
            schema["properties"] = {
                key: value if isinstance(value, dict) else simple({})
                for key, value in schemas.properties(schema).items()
            }
            if isinstance(schema.get("additionalProperties"), bool):
                del schema["additionalProperties"]
        return schema | {"description": str(schema.get("description") or "")}

    parameters = schemas.arguments(tool.parameters) | {"type": "object"}
    return replace(tool, parameters=schemas.transformed(parameters, simple))


def _give_one_type(schema: dict[str, Any], root: dict[str, Any]) -> None:
    """Set `type` to a single name, and keep the other types as `anyOf` and `nullable`."""
    allowed = schemas.types(schema, root)
    stated = schema.get("type")
    names = list(map(str, stated)) if isinstance(stated, list) else sorted(allowed)
    names = [name for name in names if name != "null"]
    schema["type"] = names[0] if names else "string"
    if stated and len(names) > 1:
        schema.setdefault("anyOf", [{"type": name} for name in names])
    if "null" in allowed:
        schema["nullable"] = True


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """A call's arguments as a dict.

    Clients send back whatever the model wrote, which may be empty or truncated.
    """
    try:
        value = json.loads(call.arguments.strip() or "{}", strict=False)
        # Raises on a lone surrogate, which could not be tokenized.
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        value = call.arguments
    if isinstance(value, dict):
        return value
    if value is None:
        return {}
    return {"arguments": value}


def _is_system(message: Message) -> bool:
    return message.role in _SYSTEM


def _append_reply(
    fitted: list[Message], reply: Message, capabilities: TemplateCapabilities
) -> None:
    """Add an assistant's message, as none, one or two that the template accepts."""
    has_text = any(reply.parts)
    if not has_text and not reply.calls and not capabilities.takes_empty_assistant:
        return
    if all(map(_is_system, fitted)) and not capabilities.takes_assistant_first:
        fitted.append(Message("user", [""]))
    if has_text and reply.calls and not capabilities.writes_text_with_calls:
        _append(fitted, replace(reply, calls=[]), capabilities)
        reply = Message("assistant", [""], calls=reply.calls)
    _append(fitted, reply, capabilities)


def _append(fitted: list[Message], message: Message, capabilities: TemplateCapabilities) -> None:
    """Add a message, or merge it into the last one if the template forbids that order of roles."""
    role = message.role
    if not fitted:
        if role in _SYSTEM and not capabilities.takes_system:
            message = replace(message, role="user")
        fitted.append(message)
        return
    last = fitted[-1]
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
        parts = _join_parts(last.parts, message.parts)
        reasoning = message.reasoning or last.reasoning
        fitted[-1] = replace(last, parts=parts, calls=message.calls, reasoning=reasoning)
    else:
        fitted.append(message)


def _join_parts(first: list[Part], second: list[Part], gap: str = "\n\n") -> list[Part]:
    if any(first) and any(second):
        return [*first, gap, *second]
    return [*first, *second]


def _match_results(messages: list[Message]) -> list[Message]:
    """Give each tool result its call's name, and move it to just after the calls."""
    matched: list[Message] = []
    names: dict[str | None, str] = {}
    insert_at = 0
    for message in messages:
        if message.role == "assistant":
            names = {call.id: call.name for call in message.calls}
            insert_at = len(matched) + 1
        if message.role != "tool":
            matched.append(message)
        elif names:
            name = message.name or names.get(message.call_id, "")
            matched.insert(insert_at, replace(message, name=name))
            insert_at += 1
        else:
            matched.append(Message("user", _result_as_text(message)))
    return matched


def _with_template_ids(
    messages: list[Message], capabilities: TemplateCapabilities
) -> list[Message]:
    """Give calls and results the ids that the template needs.

    Kimi's hold the tool's name. Mistral's are nine letters or digits.
    """
    if not (capabilities.wants_name_in_id or capabilities.wants_short_ids):
        return messages
    ids: dict[str | None, str] = {}
    numbers = itertools.count()

    def short(call_id: str | None) -> str:
        return hashlib.sha256((call_id or "").encode()).hexdigest()[:9]

    def renamed(call: ToolCall) -> ToolCall:
        if capabilities.wants_name_in_id:
            ids[call.id] = id_with_name(call.name, next(numbers))
        else:
            ids[call.id] = short(call.id)
        return replace(call, id=ids[call.id])

    rewritten = []
    for message in messages:
        if message.role == "tool":
            call_id = ids.get(message.call_id) or short(message.call_id)
            rewritten.append(replace(message, call_id=call_id))
        else:
            rewritten.append(replace(message, calls=[renamed(call) for call in message.calls]))
    return rewritten


def _is_question(message: Message) -> bool:
    """Whether this is a user's message, and not a tool's result that is written as one."""
    start = message.parts[0] if message.parts else ""
    is_result = isinstance(start, str) and start.lstrip().startswith("<tool_response>")
    return message.role == "user" and not is_result


def _result_as_text(result: Message) -> list[Part]:
    return ["<tool_response>\n", *result.parts, "\n</tool_response>"]


def _describe_tools(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> list[Message]:
    """List the tools in the system prompt, for a template that cannot."""
    listed = "\n".join(
        json.dumps(definition(tool)["function"], ensure_ascii=False) for tool in tools
    )
    example = capabilities.format.write([("tool_name", {"parameter_name": "value"})])
    text = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n"
    if not capabilities.writes_calls:
        text += "Its result will follow in <tool_response> tags. "
    return with_instruction(messages, text + "If no tool is needed, just answer.")


def _calls_as_text(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Write calls and results as message text, for a template that cannot render them."""
    converted: list[Message] = []
    after_result = False
    for message in messages:
        if message.calls:
            calls = capabilities.format.write(
                [(call.name, arguments_of(call)) for call in message.calls]
            )
            converted.append(
                replace(message, parts=_join_parts(message.parts, [calls], "\n"), calls=[])
            )
        elif message.role == "tool":
            earlier = converted.pop().parts if after_result else []
            converted.append(Message("user", _join_parts(earlier, _result_as_text(message), "\n")))
        else:
            converted.append(message)
        after_result = message.role == "tool"
    return converted


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call its own message, just before its result."""
    split: list[Message] = []
    waiting: list[ToolCall] = []
    # The message that the next call goes in. The first keeps the original's text and reasoning.
    carrier = Message("assistant", [""])

    def emit_call(call: ToolCall) -> None:
        nonlocal carrier
        waiting.remove(call)
        split.append(replace(carrier, calls=[call]))
        carrier = Message("assistant", [""])

    for message in messages:
        if message.role == "tool" and waiting:
            emit_call(next((call for call in waiting if call.id == message.call_id), waiting[0]))
        while waiting and message.role != "tool":
            emit_call(waiting[0])
        if message.calls:
            carrier, waiting = message, list(message.calls)
        else:
            split.append(message)
    while waiting:
        emit_call(waiting[0])
    return split
