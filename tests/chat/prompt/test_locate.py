"""A change in a conversation is found in the message that has it, whatever the template."""

import pytest

from mlxserve.chat.prompt.locate import message_at, message_of_token
from mlxserve.engine.sequence import shared_length
from mlxserve.protocol.request import ChatPrompt, Message, Tool, ToolCall, Tools
from tests.support import families


def conversation(changed=""):
    def text(name, usual):
        return usual.replace("@", "2" if name == changed else "1")

    call = ToolCall("a1b2c3d4e", "run", text("call", '{"code": "x = @"}'))
    messages = [
        Message("system", [text("system", "Today is day @. Be brief.\n")]),
        Message("user", ["Go on"]),
        Message("assistant", [text("answer", "@ is the answer")]),
        Message("user", ["Go on", " and on" * (changed == "longer")]),
        Message("assistant", [], calls=[call]),
        Message("tool", [text("result", 'It said "日本"\n@')], call_id=call.id),
        Message("assistant", ["Done"]),
        Message("user", [text("last", "Thanks @")]),
    ]
    tool = Tool("tools[0]", "run", text("tools", "Runs code, version @"), families.SCHEMA)
    return ChatPrompt(messages, tools=Tools([tool]))


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3", "gemma4", "gpt-oss", "smollm2"])
def test_a_change_is_found_in_its_message(family):
    builder = families.builder(family)

    def rendered(prompt):
        return builder.tokenizer.decode(builder.prepare(prompt, {}).tokens)

    usual = conversation()
    text = rendered(usual)
    places = {
        "system": 0,
        "tools": None,
        "answer": 2,
        "longer": 3,
        "call": 4,
        "result": 5,
        "last": 7,
    }
    for change, index in places.items():
        offset = shared_length(text, rendered(conversation(change)))
        assert message_at(usual, text, offset) == index, change


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3", "gemma4", "gpt-oss"])
def test_a_short_message_is_not_mistaken_for_a_word_in_the_tools_or_in_a_call(family):
    builder = families.builder(family)

    def chat(version=1, path="a"):
        call = ToolCall("a1b2c3d4e", "run", f'{{"code": "x = 1; open({path})"}}')
        messages = [
            Message("user", ["hi", "\n", "run"]),
            Message("assistant", [], calls=[call]),
            Message("tool", ["1"], call_id=call.id),
            Message("user", ["Thanks"]),
        ]
        tool = Tool("tools[0]", "run", f"To run this code, version {version}", families.SCHEMA)
        return ChatPrompt(messages, tools=Tools([tool]))

    prepared = builder.prepare(chat(), {})
    for other, index in [(chat(version=2), None), (chat(path="b"), 1)]:
        position = shared_length(prepared.tokens, builder.prepare(other, {}).tokens)
        assert message_of_token(chat(), prepared, builder, position) == index
