"""/v1/responses, through the official client."""

import base64
import io
import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlxserve.api.dialects.responses.custom import CustomInput
from tests.support.dialects import RUN
from tests.support.server import HELLO, Server

TOOLS = [
    {"type": "function"} | RUN,
    {"type": "namespace", "name": "more", "tools": []},
]


def count(server, **body):
    return server.client.responses.input_tokens.count(**body).input_tokens


def test_every_delta_adds_up_to_its_item(talkers):
    with talkers.client.responses.stream(model="qwen3.5", input="Hello", tools=TOOLS) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in final.output] == ["reasoning", "message", *["function_call"] * 2]
    for item in final.output:
        deltas = [
            event.delta
            for event in events
            if event.type.endswith(".delta") and event.item_id == item.id
        ]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(deltas) == whole


def test_a_previous_response_or_references_stand_for_the_history(talkers):
    common = {"model": "qwen3.5", "tools": TOOLS}
    first = talkers.client.responses.create(**common, input="Hello", instructions="Not inherited")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
        for call in first.output[2:]
    ]
    spelled = count(talkers, **common, input=[*HELLO, *first.output, *results])
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert count(talkers, **common, input=[*HELLO, *references, *results]) == spelled
    second = talkers.client.responses.create(**common, input=results, previous_response_id=first.id)
    assert second.usage.input_tokens == spelled
    assert talkers.client.responses.retrieve(first.id) == first
    talkers.client.responses.delete(first.id)
    assert count(talkers, **common, input="More", previous_response_id=second.id) > spelled


def test_the_store_is_bounded_and_a_missing_response_is_named(talkers):
    with Server("-m", talkers.folder / "qwen3", "--response-store-size", "20KB") as server:
        create = server.client.responses.create
        ids = [create(model="any", input=f"{n}" * 4000, store=n < 5).id for n in range(6)]
        assert create(model="any", input="b", previous_response_id=ids[4]).output_text
        for missing in (ids[0], ids[5], "resp_1"):
            with pytest.raises(openai.NotFoundError, match=f"previous_response_id.*{missing}"):
                create(model="any", input="b", previous_response_id=missing, stream=True)


def test_a_custom_tool_takes_plain_text(talkers):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"}
    common = {"model": "gpt-oss", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    events = list(talkers.client.responses.create(**common, input="Hello", stream=True))
    call = events[-1].response.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", 'a\n"b" 🙂')
    deltas = [event.delta for event in events if event.type.endswith("call_input.delta")]
    assert len(deltas) > 1 and "".join(deltas) == call.input
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    assert count(talkers, **common, input=[*HELLO, call, result]) > count(
        talkers, **common, input="Hello"
    )


@given(text=st.text(), key=st.sampled_from(["input", "patch"]), ascii=st.booleans())
def test_custom_input_however_it_is_escaped(text, key, ascii):
    custom = CustomInput()
    arguments = json.dumps({key: text}, ensure_ascii=ascii)
    assert "".join(map(custom.feed, arguments)) + custom.rest() == text


def test_a_reply_that_is_cut_off_is_incomplete(talkers):
    events = list(
        talkers.client.responses.create(model="qwen3", input="a", max_output_tokens=3, stream=True)
    )
    response = events[-1].response
    assert (events[-1].type, response.output[0].status) == ("response.incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_picture_gives_what_it_gives_in_chat_and_is_stored(server):
    Image.new("RGB", (64, 64), "green").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    shown = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    options = {"model": "qwen3-vl", "max_output_tokens": 8, "temperature": 0, "top_logprobs": 1}
    response = server.client.responses.create(input=shown, **options)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    chat = server.chat("qwen3-vl", messages, max_tokens=8, temperature=0)
    assert response.output_text == chat.choices[0].message.content
    assert response.output[0].content[0].logprobs
    again = server.client.responses.create(
        input="More", previous_response_id=response.id, **options
    )
    assert again.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens - 1


def test_options_are_echoed(talkers):
    text = {
        "format": {"type": "json_schema", "name": "n", "schema": {"const": 1}},
        "verbosity": "low",
    }
    reasoning = {"effort": "none", "summary": "auto"}
    given = talkers.client.responses.create(
        model="qwen3", input="a", text=text, reasoning=reasoning
    )
    assert (given.text.to_dict(), given.reasoning.to_dict()) == (text, reasoning)
    plain = talkers.client.responses.create(model="qwen3", input="a")
    assert (plain.text.format.type, plain.reasoning.effort) == ("text", None)


def test_a_stored_response_streams_again(talkers):
    api = talkers.client.responses
    first = api.create(model="qwen3.5", input="Hello", tools=TOOLS, top_logprobs=1)
    events = list(api.retrieve(first.id, stream=True))
    assert (events[0].response.status, events[-1].response) == ("in_progress", first)
    with api.stream(response_id=first.id) as stream:
        said = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert said == [first.output_text]
    assert list(api.retrieve(first.id, stream=True, starting_after=4)) == events[5:]


def test_input_items_are_listed_in_pages(talkers):
    api = talkers.client.responses
    earlier = [{"role": "assistant", "content": "Hi"}, {"type": "hologram", "of": "a cat"}]
    first = api.create(model="qwen3.5", input=[*earlier, *HELLO], tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    second = api.create(model="qwen3", input=[result], previous_response_id=first.id)
    items = list(api.input_items.list(second.id, order="asc", limit=3))
    assert [item.content[0].text for item in (items[0], items[2])] == ["Hi", "Hello"]
    assert [item.id for item in items[3:-1]] == [item.id for item in first.output]
    assert (items[-1].output, list(api.input_items.list(second.id))) == ("7", items[::-1])


def test_a_full_context_has_the_code_that_codex_knows(server):
    body = {"model": "reciter", "input": "a" * 100, "stream": True}
    refused = server.http.post("/v1/responses", json=body)
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"background": True}, "background"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "fly"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].file_data",
        ),
        ({"input": [{"type": "additional_tools"}]}, "input[0].tools"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}, "strict": True}}},
            "text.format.schema",
        ),
    ],
)
def test_bad_input_is_named(talkers, body, field):
    response = talkers.http.post("/v1/responses", json={"model": "qwen3", "input": "a"} | body)
    assert response.is_client_error and response.json()["error"]["param"] == field
