"""Tools and reasoning, which are the same in every dialect."""

import pytest

from tests.support.dialects import EVERY_WAY, RUN, Chat
from tests.support.families import CODE
from tests.support.server import HELLO

TOOLS = [{"type": "function", "function": RUN}]


@pytest.mark.parametrize(("dialect", "stream"), EVERY_WAY)
def test_a_round_trip_with_reasoning_and_parallel_calls(talkers, dialect, stream):
    def two_turns(conversation):
        first = conversation.ask()
        for call_id in first.ids:
            conversation.answer(call_id, "Done")
        return first, conversation.ask()

    first, second = two_turns(dialect(talkers, "qwen3.5", stream))
    assert (first.thought, first.text, first.reason) == (
        "Let me see.",
        "I will run it.",
        "tool_calls",
    )
    assert first.calls == [("run", {"code": CODE, "count": 7}), ("run", {"code": "007"})]
    assert len({*first.ids, *second.ids}) == 4
    assert first.prompt_tokens - 1 <= second.cached_tokens < second.prompt_tokens
    # So each dialect's history makes the very same prompt.
    assert (first, second) == two_turns(Chat(talkers, "qwen3.5", False))
    again = talkers.http.post("/apply-template", json={"model": "qwen3.5", "messages": HELLO})
    assert again.json()["prompt"].endswith("<think>\n")


@pytest.mark.parametrize(("dialect", "stream"), EVERY_WAY)
def test_reasoning_that_the_model_opens_itself(talkers, dialect, stream):
    said = dialect(talkers, "qwen3", stream, tools=[]).ask()
    assert (said.thought, said.text, said.reason) == ("Let me see.", "It is 4. STOP here", "stop")


def test_arguments_arrive_in_pieces_under_their_indexes(talkers):
    chunks = talkers.chat("qwen3.5", stream=True, tools=TOOLS, max_tokens=200)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [call.index for call in calls if call.id] == [0, 1]
    assert sum(call.index == 0 for call in calls) > 5


def test_a_call_that_is_cut_off_finishes_as_length(talkers):
    choice = talkers.chat("qwen3.5", tools=TOOLS, max_tokens=18).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "I will run it.")
    assert choice.message.tool_calls[0].function.arguments.startswith('{"code": "pr')
    tools = [{"name": "run", "input_schema": RUN["parameters"]}]
    message = talkers.anthropic.messages.create(
        model="qwen3.5", messages=HELLO, tools=tools, max_tokens=18, thinking={"type": "adaptive"}
    )
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


def test_without_parallel_calls_the_first_ends_the_reply(talkers):
    choice = talkers.chat(
        "qwen3.5", tools=TOOLS, parallel_tool_calls=False, max_tokens=200
    ).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)


def test_a_stop_string_counts_only_in_the_answer(talkers):
    reply = talkers.chat("qwen3", stop=["see", " STOP"], max_tokens=50)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "It is 4.")
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 7


def test_a_thinking_budget(talkers):
    message = talkers.chat("qwen3.5", thinking_budget=2, max_tokens=4).choices[0].message
    # Once the end of its reasoning is forced, this model begins its script again.
    assert (message.reasoning_content, message.content) == ("Let me see", "Let m")


def test_a_grammar_waits_for_the_reasoning_and_is_not_a_token_late(talkers):
    reply = talkers.chat("qwen3.5", guided_choice=["No"], max_tokens=50)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "No")


def test_a_named_tool_is_enforced_on_a_model_that_knows_no_tools(server):
    schema = {"properties": {"unit": {"enum": ["c"]}}, "required": ["unit"]}
    tools = [*TOOLS, {"type": "web_search"}, {"function": {"name": "heat", "parameters": schema}}]
    named = {"type": "function", "function": {"name": "heat"}}
    for choice in server.chat("llama", tools=tools, tool_choice=named, n=3, max_tokens=400).choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("heat", '{"unit": "c"}')
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_history_with_null_content_and_broken_arguments(talkers):
    calls = [{"id": "a", "function": {"name": "run", "arguments": '{"code": "Cut'}}]
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": calls, "reasoning": "Pondered"},
        {"role": "tool", "tool_call_id": "a", "content": None},
    ]
    body = {"model": "qwen3.5", "messages": messages, "tools": TOOLS}
    prompt = talkers.http.post("/apply-template", json=body).json()["prompt"]
    assert "Cut" in prompt and "Pondered" in prompt


def test_an_alias_answers_and_hides_no_real_name(talkers):
    assert talkers.chat("Claude-Sonnet-5").model == "qwen3"
    assert (
        talkers.http.post("/v1/responses", json={"model": "gpt-5", "input": "a"}).status_code == 404
    )


def function(**fields):
    return {"type": "function", "function": RUN | fields}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": function(name="fly")}, "tool_choice", "'fly'"),
        ({"tool_choice": "required"}, "tool_choice", "has none"),
        ({"tools": TOOLS * 2}, "tools", "two named 'run'"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"tools": [function(name="a b")]}, "tools[0].function.name", "'a b'"),
        (
            {"tools": [function(parameters={"type": "array"})]},
            "tools[0].function.parameters",
            "object",
        ),
        (
            {"tools": [function(parameters={"properties": {"a": {"type": "text"}}}, strict=True)]},
            "tools[0].function.parameters",
            "text",
        ),
        (schema({"type": "strng"}), "response_format.json_schema.schema", "strng"),
        (schema({"$ref": "#/$defs/gone"}), "response_format.json_schema.schema", "gone"),
        (schema(None), "response_format.json_schema.schema", "required"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ({"guided_regex": "(a"}, "guided_regex", "unclosed"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "length"),
        ({"grammar": "root ::= missing"}, "grammar", "missing"),
        ({"grammar": "{"}, "grammar", "invalid"),
        ({"grammar": 'start: "a"', "guided_regex": "a"}, "grammar", "together"),
        ({"reasoning_effort": "huge"}, "reasoning_effort", "huge"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
    ],
)
def test_bad_input_gets_its_status_before_the_stream_opens(talkers, body, field, cause):
    body |= {"model": "qwen3", "messages": HELLO, "stream": True}
    response = talkers.http.post("/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert field in error["message"] and cause in error["message"]
