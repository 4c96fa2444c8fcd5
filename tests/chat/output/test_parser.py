"""The streaming parser, on what each family's template writes and on what models get wrong."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxserve.chat.formats import FORMATS, THINKING
from mlxserve.chat.output.parser import Markup, OutputParser
from mlxserve.protocol.events import CallDelta
from mlxserve.protocol.request import Tool, Tools
from tests.support import families
from tests.support.families import CODE, FAMILIES
from tests.support.replies import OFFERED, loaded, markup, parsed, written

TRICKY = ["007", "2026-01-15", "12", "true", "null", '"quoted"', "{}", CODE, "", " a ", "\\n\\"]
ARGUMENTS = st.fixed_dictionaries(
    {"code": st.sampled_from(TRICKY) | st.text("a<>/\"'\\\n {}[],:|日", max_size=12)},
    optional={
        "count": st.integers(0, 99),
        "done": st.booleans(),
        "place": st.just({"at": [1, -2.5]}),
    },
)
CALLS = st.lists(
    st.tuples(st.just("run"), ARGUMENTS) | st.just(("run_all", {})), min_size=1, max_size=3
)
CUTS = st.sets(st.integers(0, 400), max_size=40)


def parse_whole_and_split(markup, reply, **options):
    """Parse a reply, and check that it parses the same a character at a time."""
    whole = parsed(markup, reply, **options)
    assert parsed(markup, reply, range(len(reply)), **options) == whole
    return whole


@pytest.mark.parametrize("family", FAMILIES)
def test_the_format_is_found_from_the_template(family):
    assert markup(family).format is FORMATS[FAMILIES[family][1]]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(calls=CALLS, cuts=CUTS)
def test_what_a_template_writes_is_read_back_however_it_is_split(family, calls, cuts):
    single = markup(family).format.single
    calls = calls[:1] if single else calls
    thought = "" if family in ("llama3", "qwen3-coder") else "Is a < b?\n\nYes."
    text = "" if single or family == "gemma4" else "I will <b>run</b> [it]."
    reply = written(family, calls, thought or None, text)
    read = parse_whole_and_split(markup(family), reply)
    assert (*read[:2], loaded(read[2])) == (thought, text, calls)
    assert parsed(markup(family), reply, cuts) == read


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=60)
@given(data=st.data())
def test_any_jumble_of_markup_parses_the_same_however_it_is_split(name, data):
    format = FORMATS[name]
    call = format.write([("run", {"code": "x", "place": {"at": [1]}}), ("run_all", {})])
    thinking = THINKING["<|channel|>" if name == "harmony" else "</think>"]
    slices = st.tuples(st.integers(0, len(call)), st.integers(0, len(call)))
    piece = st.one_of(
        slices.map(lambda ends: call[ends[0] : ends[1]]),
        slices.map(lambda ends: call[: ends[0]]),
        st.sampled_from([call, thinking.opener, thinking.closer, "\n", "\\", '"', "}", "<", "a"]),
    )
    reply = "".join(data.draw(st.lists(piece, max_size=5)))
    expected = Markup(thinking, format=format, tools=OFFERED)
    truncated = data.draw(st.booleans())
    *_, calls = parse_whole_and_split(expected, reply, truncated=truncated)
    assert all(
        isinstance(arguments, dict) for _, arguments in loaded(calls[:-1] if truncated else calls)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_the_canonical_spelling_is_read_back(name):
    calls = [("run", {"code": CODE, "count": 3}), ("run_all", {})]
    calls = calls[:1] if FORMATS[name].single else calls
    read = parse_whole_and_split(
        Markup(format=FORMATS[name], tools=OFFERED), FORMATS[name].write(calls)
    )
    assert (read[1], loaded(read[2])) == ("", calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_before_the_call_ends(family):
    reply = written(family, [("run", {"code": "first second"})], "Hm")
    events = OutputParser(markup(family)).feed(reply[: reply.index("second")])
    assert events[-1] == CallDelta(0, '{"code": "first ')


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_cut_anywhere_leaks_no_markup(family):
    reply = written(family, [("run", {"code": "a", "count": 12})], "Hm")
    for end in range(len(reply)):
        thought, text, calls = parsed(markup(family), reply[:end], truncated=True)
        assert not text.strip() and "Hm".startswith(thought), reply[:end]
        # A number that was cut short must not pass for the whole.
        assert not calls or not calls[0][1].endswith(": 1}")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", "Write <tool_call> and then </tool_call>.\n"),
        ("qwen3", "It ends with <tool_call>"),
        ("qwen3", '<tool_call>{"not": "a call"}</tool_call> and a <think> in the middle'),
        ("qwen3", "<tool_call>\n{broken</tool_call>"),
        ("qwen3-coder", "<tool_call> is a tag, as is <function>"),
        ("qwen3-coder", "Write `<function=name>` to begin a call."),
        ("llama3", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3", 'Send {"name": "run", "parameters": {}} to it'),
        ("mistral", "[TOOL_CALLS] is a token [1]"),
        ("glm4.5", "<tool_call> opens a call"),
        ("gemma4", "<|tool_call> opens a call"),
        ("lfm2", "<|tool_call_start|>not python<|tool_call_end|>"),
    ],
)
def test_text_that_only_looks_like_a_call_is_kept(family, text):
    assert parse_whole_and_split(markup(family), text) == ("", text, [])


HERMES = '<tool_call>\n{{"name": "run", "arguments": {}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", HERMES.format('{"code": "a\nb"}}')),
        ("qwen3", HERMES.format('{"code": "a\\nb",}')),
        ("qwen3", HERMES.format("{'code': 'a\\nb'}}}")),
        ("qwen3", HERMES.format('{"code": "a\\nb"')),
        ("qwen3", HERMES.format(json.dumps('{"code": "a\\nb"}') + "}")),
        ("qwen3", '<tool_call>{"arguments": {"code": "a\\nb"}, "name": "run"}</tool_call>'),
        ("qwen3", '<tool_call>{"name":"run","arguments":{"code":"a\\nb"}}'),
        ("qwen3-coder", "<function=run><parameter=code>a\nb</parameter></function></tool_call>"),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "run", "parameters": {"code": "a\\nb"}}',
        ),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]a1b2c3d4e[ARGS]{"code": "a\\nb"}'),
        ("gpt-oss", '<|channel|>analysis to=functions.run code<|message|>{"code": "a\\nb"}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"code": "a\\nb"'),
        ("qwen3-coder", "<tool_call>\n<function=run>\n<parameter=code>\na\nb\n</parameter>"),
        ("qwen3-coder", "<function=run>\n<parameter=code>\na\nb\n</function>\n</tool_call>"),
        ("glm4.5", "<tool_call>run<arg_key>code</arg_key><arg_value>a\nb</arg_value>"),
        ("lfm2", '<|tool_call_start|>[run(code="a\\nb")]<|tool_call_end|>'),
    ],
)
def test_a_call_in_another_spelling_or_with_a_mistake(family, reply):
    assert parse_whole_and_split(markup(family), reply) == ("", "", [("run", '{"code": "a\\nb"}')])


def quoting(family):
    """Texts that quote calls in the family's own format."""
    format = markup(family).format
    call = format.write([("run", {"code": "a\nb", "count": 1})])
    return [f"Write:\n{call}\nor\n{call}", format.write([("run_all", {})]) + "\nand wait", call]


@pytest.mark.parametrize("family", [*FAMILIES, *families.DERIVED])
def test_an_argument_may_quote_whole_calls(family):
    format = markup(family).format
    for code in quoting(family):
        calls = [("run", {"code": code, "count": 7}), ("run", {"code": "x"})]
        calls = calls[:1] if format.single else calls
        _, text, read = parse_whole_and_split(markup(family), written(family, calls, "Hm"))
        assert (text, loaded(read)) == ("", calls)


@pytest.mark.parametrize(
    ("family", "code"),
    [
        ("qwen3-coder", "START = '<tool_call>\n<function=run>\n<parameter=path>'"),
        ("glm4.5", "START = '<tool_call>run<arg_key>'"),
        ("gemma4", "START = '<|tool_call>call:run{'"),
    ],
)
def test_the_mere_start_of_a_call_in_an_argument_takes_nothing_with_it(family, code):
    calls = [("run", {"code": code, "count": 7}), ("run", {"code": "x"})]
    assert loaded(parse_whole_and_split(markup(family), written(family, calls))[2]) == calls


def test_a_call_with_its_name_last_may_quote_a_call():
    arguments = {"code": quoting("qwen3")[0]}
    reply = f"<tool_call>{json.dumps({'arguments': arguments, 'name': 'run'})}</tool_call>"
    _, text, calls = parse_whole_and_split(markup("qwen3"), reply)
    assert (text, loaded(calls)) == ("", [("run", arguments)])


def test_the_older_mistral_list():
    call = '{"name": "run_all", "arguments": {}, "id": "a1b2c3d4e"}'
    expected = Markup(format=FORMATS["mistral-list"], tools=OFFERED)
    assert parse_whole_and_split(expected, f"[TOOL_CALLS] [{call}, {call}]") == (
        "",
        "",
        [("run_all", "{}")] * 2,
    )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({}, "2026-01-15", "2026-01-15"),
        ({}, "NaN", "NaN"),
        ({"type": "string"}, "'</parameter>' ends it", "'</parameter>' ends it"),
    ],
)
def test_a_value_without_quotes_is_typed_by_its_schema(schema, text, value):
    tools = Tools([Tool("", "run", "", {"properties": {"code": schema}})])
    *_, calls = parse_whole_and_split(markup("qwen3-coder", tools), families.CALL.format(text, ""))
    assert loaded(calls) == [("run", {"code": value})]


def test_harmonys_messages():
    reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    reply += "<|channel|>final<|message|>It is 4"
    assert parse_whole_and_split(markup("gpt-oss", Tools()), reply) == ("Hm", "It is 4", [])


def test_a_call_inside_the_reasoning_stays_reasoning():
    call = FORMATS["hermes"].write([("run_all", {})])
    assert parse_whole_and_split(markup("qwen3"), f"<think>{call}</think>No") == (call, "No", [])


def test_a_call_that_ends_unclosed_reasoning_is_made():
    thought, text, calls = parse_whole_and_split(
        markup("qwen3.5"), "Hm\n" + families.CALL.format("a", "")
    )
    assert thought.startswith("Hm") and (text, calls) == ("", [("run", '{"code": "a"}')])


def test_nothing_in_a_structured_answer_is_markup():
    answer = ' {"tip": "use <function=run></function>"} '
    bound = dataclasses.replace(markup("qwen3.5"), answer_is_bound=True)
    assert parse_whole_and_split(bound, f"Hm</think>\n\n{answer}") == ("Hm", answer, [])


def test_half_of_a_surrogate_pair_stays_text():
    *_, calls = parse_whole_and_split(
        markup("qwen3"), HERMES.format('{"code": "\\ud83d \\ud83d\\ude42"}}')
    )
    assert loaded(calls) == [("run", {"code": "\\ud83d 🙂"})]
