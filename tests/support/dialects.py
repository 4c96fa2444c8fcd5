"""Holds the same conversation through each official client, streamed or not."""

import json
from dataclasses import dataclass, field

from tests.support.families import SCHEMA

RUN = {"name": "run", "description": "Runs code", "parameters": SCHEMA}


@dataclass
class AssistantTurn:
    """One reply, in a form that compares equal across dialects."""

    thought: str
    text: str
    calls: list
    reason: str
    prompt_tokens: int
    ids: list = field(compare=False)
    cached_tokens: int = field(compare=False)


class Conversation:
    """A chat history. In a subclass, `ask` gets the next reply and `answer` adds a tool result."""

    def __init__(self, server, model, stream, question="Hello", tools=(RUN,), limit=200):
        self.server, self.stream, self.tools, self.limit = server, stream, tools, limit
        self.common = {"model": model, "extra_body": {"temperature": 0}}
        self.history = [{"role": "user", "content": question}]


class Chat(Conversation):
    """Through OpenAI's chat completions."""

    def ask(self, required=False):
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        body = self.common | {"messages": self.history, "tools": tools, "max_tokens": self.limit}
        body |= {"tool_choice": "required" if required else "auto"}
        api = self.server.client.chat.completions
        if self.stream:
            with api.stream(**body, stream_options={"include_usage": True}) as stream:
                reply = stream.until_done().current_completion_snapshot
        else:
            reply = api.create(**body)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(exclude_none=True))
        calls = message.tool_calls or []
        return AssistantTurn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            reply.choices[0].finish_reason,
            usage.prompt_tokens,
            [call.id for call in calls],
            usage.prompt_tokens_details.cached_tokens,
        )

    def answer(self, call_id, result):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Messages(Conversation):
    """Through Anthropic's Messages."""

    def ask(self, required=False):
        tools = [
            {
                "name": tool["name"],
                "description": tool["description"],
                "input_schema": tool["parameters"],
            }
            for tool in self.tools
        ]
        body = self.common | {"messages": self.history, "tools": tools, "max_tokens": self.limit}
        body |= {"tool_choice": {"type": "any" if required else "auto"}}
        body |= {"thinking": {"type": "adaptive"}}
        api = self.server.anthropic.messages
        if self.stream:
            with api.stream(**body) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(**body)
        self.history.append({"role": "assistant", "content": reply.content})
        calls, usage = of_type(reply.content, "tool_use"), reply.usage
        reasons = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        return AssistantTurn(
            "".join(block.thinking for block in of_type(reply.content, "thinking")),
            "".join(block.text for block in of_type(reply.content, "text")),
            [(call.name, call.input) for call in calls],
            reasons[reply.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            [call.id for call in calls],
            usage.cache_read_input_tokens,
        )

    def answer(self, call_id, result):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self.history.append({"role": "user", "content": [block]})


class Responses(Conversation):
    """Through OpenAI's Responses."""

    def ask(self, required=False):
        tools = [{"type": "function"} | tool for tool in self.tools]
        body = self.common | {"input": self.history, "max_output_tokens": self.limit}
        body |= {"tools": tools, "tool_choice": "required" if required else "auto"}
        api = self.server.client.responses
        if self.stream:
            with api.stream(**body) as stream:
                reply = list(stream)[-1].response
        else:
            reply = api.create(**body)
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        calls = of_type(reply.output, "function_call")
        return AssistantTurn(
            "".join(item.content[0].text for item in of_type(reply.output, "reasoning")),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            [call.call_id for call in calls],
            reply.usage.input_tokens_details.cached_tokens,
        )

    def answer(self, call_id, result):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})


EVERY_WAY = [
    (dialect, stream) for dialect in (Chat, Messages, Responses) for stream in (False, True)
]


def of_type(items, kind):
    return [item for item in items if item.type == kind]
