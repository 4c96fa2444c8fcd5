"""Whatever an agent sends, every family's real template writes all of it, in order."""

import time

import pytest

from mlxserve.chat.formats import FORMATS
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Tool, ToolCall, Tools
from tests.support import families
from tests.support.replies import OFFERED, QUESTION

ALL_FAMILIES = [*families.FAMILIES, *families.OTHERS, "deepseek-v3.1", "deepseek-v4", "muse"]


def rendered(family, messages, settings=None, **options):
    builder = families.builder(family, **settings or {})
    return builder.render(ChatPrompt(messages, **{"tools": OFFERED} | options))[0]


def turn(*arguments, reasoning=None):
    calls = [ToolCall(f"toolu_{index:024}", "run", text) for index, text in enumerate(arguments)]
    results = [
        Message("tool", [f"Result{index}"], call_id=call.id) for index, call in enumerate(calls)
    ]
    return [Message("assistant", [""], reasoning=reasoning, calls=calls), *results]


AGENT = [
    Message("system", ["Word0"]),
    Message("developer", ["Word1"]),
    Message("user", ["Word2"]),
    Message("user", ["Word3"]),
    Message("system", ["Word4"]),
    *turn('{"code": "Word5"}'),
    Message("system", ["Word6"]),
    Message("user", ["Word7"]),
    Message("assistant", ["Word8"]),
    Message("system", ["Word9"]),
    Message("user", ["WordA"]),
]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_system_messages_and_repeated_roles_keep_their_places(family):
    text = rendered(family, AGENT)
    places = [text.index(f"Word{digit}") for digit in "0123456789A"]
    assert places == sorted(places) and "Runs code" in text
    assert places[5] < text.index("Result0") < places[6]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_parallel_empty_and_broken_calls_all_reach_the_prompt(family):
    text = rendered(family, QUESTION + turn("", '{"code": "CutOff', "null", '{"code": "Whole"}'))
    assert all(
        word in text for word in ("CutOff", "Whole", *(f"Result{index}" for index in range(4)))
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "mistral", "gemma4", "glm4.7", "gpt-oss"])
def test_reasoning_that_is_sent_back_reaches_the_template(family):
    asking, result = turn("{}", reasoning="Pondered")
    asking = Message("assistant", ["Said"], reasoning="Pondered", calls=asking.calls)
    text = rendered(family, [*QUESTION, asking, result])
    assert "Pondered" in text and "Said" in text


def test_a_system_message_after_a_result_does_not_cost_the_reasoning():
    messages = [*QUESTION, *turn("{}", reasoning="Pondered"), Message("system", ["Reminder"])]
    assert "Pondered" in rendered("qwen3.5", messages)


def test_a_template_that_wants_text_and_short_ids_gets_them():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
        "{{ '[TOOL_CALLS]' + c.function.name + '[ARGS]' + c.function.arguments }}"
        "{% endfor %}{% endfor %}"
    )
    builder = families.builder("mistral", source=source)
    text, _ = builder.render(ChatPrompt(QUESTION + turn('{"code":"é"}'), tools=OFFERED))
    assert text.endswith('Question[TOOL_CALLS]run[ARGS]{"code": "é"}Result0')


def test_a_format_that_is_set_is_the_one_that_is_taught():
    text = rendered("smollm2", QUESTION + turn('{"code": "a"}'), {"tool_format": "glm"})
    assert FORMATS["glm"].write([("run", {"code": "a"})]) in text
    assert "<arg_key>parameter_name" in text


@pytest.mark.parametrize(
    ("family", "reasoning", "shown", "budget"),
    [
        ("qwen3", Reasoning(enabled=False), "<think>\n\n</think>\n\n", 0),
        ("qwen3.5", Reasoning(effort="none"), "<think>\n\n</think>\n\n", 0),
        ("qwen3.5", Reasoning(effort="low"), "assistant\n<think>\n", 1024),
        ("deepseek-v3.1", Reasoning(enabled=True), "\uff5c><think>", None),
        ("gemma4", Reasoning(budget=50), "<|think|>", 50),
        ("gpt-oss", Reasoning(effort="max"), "Reasoning: high", None),
        ("gpt-oss", Reasoning(enabled=False), "Reasoning: low", 0),
        ("mistral", Reasoning(effort="low"), '"reasoning_effort": "high"', None),
        ("mistral", Reasoning(enabled=True), '"reasoning_effort": "high"', None),
    ],
)
def test_reasoning_options(family, reasoning, shown, budget):
    assert shown in rendered(family, QUESTION, reasoning=reasoning)
    prepared = families.builder(family).prepare(ChatPrompt(QUESTION, reasoning=reasoning), {})
    assert prepared.thinking_budget == budget


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("llama3", "assistant<|end_header_id|>\n\nOnce "),
        ("qwen3.5", "assistant\n<think>\n</think>\n\nOnce "),
        ("gpt-oss", "assistant<|channel|>final<|message|>Once "),
    ],
)
def test_an_answer_that_is_begun_ends_the_prompt(family, ending):
    messages = [*QUESTION, Message("assistant", ["Once "])]
    assert rendered(family, messages, continues=True).endswith(ending)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_untidy_histories_lose_nothing(family):
    asking, first, second = turn("{}", "{}")
    messages = [
        Message("assistant", ["Greeting"]),
        Message("tool", ["Orphan"]),
        Message("assistant", [""]),
        *QUESTION,
        Message("assistant", ["Beside"], calls=asking.calls),
        first,
        Message("user", ["Between"]),
        second,
    ]
    text = rendered(family, messages)
    assert all(word in text for word in ("Greeting", "Orphan", "Beside", "Between", "Result1"))


def test_gpt_oss_takes_a_choice_of_numbers_with_a_default():
    schema = {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": 1}}}
    assert "default: 1" in rendered("gpt-oss", QUESTION, tools=Tools([Tool("", "a", "", schema)]))


@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize("start", [0, 1, 2], ids=["a call", "a result alone", "nothing"])
def test_a_history_needs_no_users_turn(family, start):
    text = rendered(family, [Message("system", ["Summary"]), *turn("{}")[start:]])
    assert "Summary" in text and ("Result0" in text) == (start < 2)


def test_a_template_that_raises_on_a_schema_gets_a_simpler_one():
    source = (
        "{% macro named(spec) %}{% if spec.type is string %}{{ spec.type }}"
        "{% if spec.type == 'array' %} of {{ named(spec['items']) }}{% endif %}"
        "{% else %}{{ named(spec.type) }}{% endif %}{% endmacro %}<tool_call>"
        "{% for tool in tools %}{{ tool.function.name }}: "
        "{% for spec in tool.function.parameters.properties.values() %}"
        "{{ named(spec) + '?' * (spec.nullable is true) + spec.description }}; {% endfor %}"
        "{% endfor %}{{ messages[0].content }}"
    )
    properties = {
        "a": {"type": ["string", "null"]},
        "b": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "c": {"type": "array", "items": {"type": ["boolean"]}},
        "d": True,
    }
    builder = families.builder("qwen3", source=source)
    tools = Tools([Tool("", "run", "", {"properties": properties})])
    text, _ = builder.render(ChatPrompt(QUESTION, tools=tools))
    assert text.endswith("run: string?; integer?; array of boolean; string; Question")
    assert builder.render(ChatPrompt(QUESTION))[0] == "<tool_call>Question"


def test_llama_is_told_todays_date_unless_the_request_gives_one():
    before, text, after = (
        time.strftime("%d %b %Y"),
        rendered("llama3", QUESTION),
        time.strftime("%d %b %Y"),
    )
    assert f"Today Date: {before}" in text or f"Today Date: {after}" in text
    assert "Date: Yule" in rendered("llama3", QUESTION, template_options={"date_string": "Yule"})
