"""One conversation through each official client, whole or through its stream accumulator."""

import json
from dataclasses import dataclass, field

from tests.support.families import SCHEMA

RUN = {"name": "run", "description": "Runs code", "parameters": SCHEMA}


@dataclass
class Said:
    thought: str
    text: str
    calls: list
    reason: str
    prompt_tokens: int
    ids: list = field(compare=False)
    cached_tokens: int = field(compare=False)


class Conversation:
    def __init__(self, server, model, stream, question="Hello", tools=(RUN,), limit=200):
        self.server, self.stream, self.tools, self.limit = server, stream, tools, limit
        self.common = {"model": model, "extra_body": {"temperature": 0}}
        self.history = [{"role": "user", "content": question}]


class Chat(Conversation):
    def ask(self, required=False):
        tools = [{"type": "function", "function": each} for each in self.tools]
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
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(each.function.name, json.loads(each.function.arguments)) for each in calls],
            reply.choices[0].finish_reason,
            usage.prompt_tokens,
            [each.id for each in calls],
            usage.prompt_tokens_details.cached_tokens,
        )

    def answer(self, call_id, result):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Messages(Conversation):
    def ask(self, required=False):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self.tools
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
        calls, usage = of(reply.content, "tool_use"), reply.usage
        reasons = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        return Said(
            "".join(each.thinking for each in of(reply.content, "thinking")),
            "".join(each.text for each in of(reply.content, "text")),
            [(each.name, each.input) for each in calls],
            reasons[reply.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            [each.id for each in calls],
            usage.cache_read_input_tokens,
        )

    def answer(self, call_id, result):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self.history.append({"role": "user", "content": [block]})


class Responses(Conversation):
    def ask(self, required=False):
        tools = [{"type": "function"} | each for each in self.tools]
        body = self.common | {"input": self.history, "max_output_tokens": self.limit}
        body |= {"tools": tools, "tool_choice": "required" if required else "auto"}
        api = self.server.client.responses
        if self.stream:
            with api.stream(**body) as stream:
                reply = list(stream)[-1].response
        else:
            reply = api.create(**body)
        self.history += [each.model_dump(exclude_none=True) for each in reply.output]
        calls = of(reply.output, "function_call")
        return Said(
            "".join(each.content[0].text for each in of(reply.output, "reasoning")),
            reply.output_text,
            [(each.name, json.loads(each.arguments)) for each in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            [each.call_id for each in calls],
            reply.usage.input_tokens_details.cached_tokens,
        )

    def answer(self, call_id, result):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})


EVERY_WAY = [
    (dialect, stream) for dialect in (Chat, Messages, Responses) for stream in (False, True)
]


def of(items, kind):
    return [each for each in items if each.type == kind]
