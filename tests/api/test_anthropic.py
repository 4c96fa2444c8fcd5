"""/v1/messages, through Anthropic's official client."""

import base64
import io
import itertools
import re

import anthropic
import pytest
from PIL import Image

from tests.support.families import SCHEMA
from tests.support.server import HELLO

ADAPTIVE = {"type": "adaptive"}


def create(server, model, messages=HELLO, **options):
    return server.anthropic.messages.create(
        model=model, messages=messages, **{"max_tokens": 50} | options
    )


def count(server, model, messages=HELLO, **options):
    body = {"model": model, "messages": messages} | options
    return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]


def text(words):
    return {"type": "text", "text": words}


def test_the_order_of_events(talkers):
    events = talkers.events("/v1/messages", model="qwen3", messages=HELLO, thinking=ADAPTIVE)
    names = [event.get("delta", {}).get("type", event["type"]) for event in events]
    assert [name for name, _ in itertools.groupby(names) if name != "ping"] == [
        "message_start",
        *["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"],
        *["content_block_start", "text_delta", "content_block_stop"],
        *["message_delta", "message_stop"],
    ]
    assert events[0]["message"]["usage"]["input_tokens"] == count(
        talkers, "qwen3", thinking=ADAPTIVE
    )


def test_a_stop_sequence_is_named(talkers):
    message = create(talkers, "claude-opus-5", stop_sequences=["x", "STOP"], thinking=ADAPTIVE)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "STOP")
    assert message.content[-1].text == "It is 4. "


def test_thinking_is_off_unless_it_is_asked_for(talkers):
    assert [block.type for block in create(talkers, "qwen3.5").content] == ["text"]
    budget = {"type": "enabled", "budget_tokens": 1}
    assert create(talkers, "qwen3.5", thinking=budget).content[0].thinking == "Let m"


def test_a_trailing_assistant_message_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "Once"}]
    message = create(server, "llama", begun, max_tokens=8, extra_body={"temperature": 0})
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nOnce"
    raw = server.complete("llama", prompt, max_tokens=8, temperature=0)
    assert message.content[0].text == raw.choices[0].text
    assert count(server, "llama", begun) == raw.usage.prompt_tokens


def test_the_billing_line_costs_neither_tokens_nor_the_cache(server):
    def system(number):
        return [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief"), text("Go")]

    assert count(server, "llama", system=system(1)) == count(
        server, "llama", system="Be brief\n\nGo"
    )
    create(server, "llama", system=system(1), max_tokens=1)
    assert create(server, "llama", system=system(2), max_tokens=1).usage.input_tokens == 1


def test_a_picture_in_a_tool_result_reaches_the_model(server):
    def reply(colour):
        Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        picture = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), picture]}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        message = create(server, "qwen3-vl", HELLO + turns, extra_body={"temperature": 0})
        return message.content[0].text

    assert reply("red") == reply("red") != reply("blue")


def test_a_deferred_tool_costs_nothing_until_it_is_found(talkers):
    tools = [{"name": "search", "input_schema": {}}]
    later = {"name": "later", "description": "x" * 500, "input_schema": {}, "defer_loading": True}
    assert count(talkers, "qwen3", tools=[*tools, later]) == count(talkers, "qwen3", tools=tools)
    found = [{"role": "user", "content": [{"type": "tool_reference", "tool_name": "later"}]}]
    assert count(talkers, "qwen3", found, tools=[later]) > 500


def test_a_full_context_has_the_message_that_claude_code_recognises(server):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(server, "reciter", [{"role": "user", "content": "a" * 100}], stream=True)
    error = caught.value.body["error"]
    assert re.match(r"prompt is too long: 119 tokens > 63 maximum", error["message"])
    assert (caught.value.body["type"], error["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_fills_the_cache(server, stream):
    asked = [{"role": "user", "content": f"Warm this up, {stream}"}]
    if stream:
        with server.anthropic.messages.stream(
            model="llama", messages=asked, max_tokens=0
        ) as events:
            message = events.get_final_message()
    else:
        message = create(server, "llama", asked, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert message.usage.output_tokens == 0
    assert create(server, "llama", asked, max_tokens=1).usage.input_tokens == 1


def test_the_list_of_models_has_anthropics_fields_and_pages(talkers):
    names, models = list(talkers.models()), talkers.anthropic.models
    first = models.list(limit=2)
    assert first.has_more and [model.id for model in first.data] == names[:2]
    assert [model.display_name for model in first] == names
    assert [model.id for model in models.list(before_id=names[2], limit=1).data] == [names[1]]
    model = models.retrieve("qwen3")
    assert model.max_input_tokens == talkers.models()["qwen3"]["context_length"]


def test_a_compaction_block_stands_for_all_before_it(talkers):
    def history(start, summary):
        blocks = [{"type": "compaction", "content": summary}, text("Go on")]
        return [
            {"role": "user", "content": start},
            {"role": "assistant", "content": blocks},
            *HELLO,
        ]

    short = count(talkers, "qwen3", history("a", "Summary"))
    assert count(talkers, "qwen3", history("a" * 99, "Summary")) == short
    assert count(talkers, "qwen3", history("a", "Summary!")) == short + 1
    failed = [count(talkers, "qwen3", history(start, None)) for start in ("a", "aa")]
    assert failed[1] == failed[0] + 1


def test_a_tool_that_a_message_defines_can_be_called(talkers):
    definition = {"name": "run", "input_schema": SCHEMA}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
    messages = [*HELLO, {"role": "system", "content": [added]}]
    reply = create(talkers, "qwen3.5", messages, thinking=ADAPTIVE, max_tokens=200)
    assert reply.content[-1].input == {"code": "007"}


def test_a_system_message_is_cleared_by_the_next_question(talkers):
    passing = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    assert count(talkers, "qwen3", [*HELLO, passing]) > count(talkers, "qwen3")
    assert count(talkers, "qwen3", [*HELLO, passing, *HELLO]) == count(talkers, "qwen3", HELLO * 2)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "nothing"}, 404, "nothing"),
        ({"messages": []}, 400, "`messages`"),
        ({"max_tokens": -1}, 400, "`max_tokens`"),
        ({"tool_choice": {"type": "tool", "name": "fly"}}, 400, "'fly'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "[0].source`"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            400,
            "format",
        ),
    ],
)
def test_errors_have_anthropics_shape(talkers, body, status, named):
    body = {"model": "qwen3", "messages": HELLO, "stream": True} | body
    response = talkers.http.post("/v1/messages", json=body)
    assert (response.status_code, response.json()["type"]) == (status, "error")
    assert named in response.json()["error"]["message"]
