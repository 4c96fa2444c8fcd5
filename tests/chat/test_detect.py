"""Formats, reasoning tags and end tokens that are derived from a template's own rendering."""

import random
import runpy
from pathlib import Path

import jsonschema
import pytest

from mlxserve.chat.formats import FORMATS
from mlxserve.chat.output.parser import Markup, OutputParser
from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol.events import CallDelta
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Tool, ToolCall, Tools
from mlxserve.settings.declared import Settings
from tests.support import checkpoints, families, templates
from tests.support.families import CODE, DERIVED, TOOLS
from tests.support.grammars import REQUIRED, STRICT, Walk
from tests.support.replies import OFFERED, QUESTION, loaded, markup, parsed, written

ARGUMENTS = {"code": CODE, "count": 7, "done": True, "mode": "slow", "place": {"at": [1, -2.5]}}
CALLS = [("run", ARGUMENTS), ("run_all", {}), ("run", {"code": "007"})]
TEXT = "I will <b>run</b> [it], to=you."


def thought_of(family):
    return "" if family == "deepseek-v3.1" else "Is a < b?"


def read(family, reply, **options):
    """Parse a reply, and check that it parses the same a character at a time."""
    expected = markup(family)
    whole = parsed(expected, reply, **options)
    assert parsed(expected, reply, range(len(reply)), **options) == whole
    return whole


@pytest.mark.parametrize("family", DERIVED)
def test_calls_text_and_reasoning_are_read_back(family):
    thought = thought_of(family)
    for calls, text in [(CALLS, ""), (CALLS[:1], TEXT), ([], TEXT)]:
        if calls and text and family == "muse":
            continue
        for given in {thought, ""}:
            reply = written(family, calls, given or None, text)
            *said, made = read(family, reply)
            assert (*said, loaded(made)) == (given, text, calls), reply


@pytest.mark.parametrize("family", DERIVED)
def test_the_canonical_spelling_is_read_back(family):
    format = markup(family).format
    _, text, calls = parsed(Markup(format=format, tools=OFFERED), format.write(CALLS))
    assert (text, loaded(calls)) == ("", CALLS)


@pytest.mark.parametrize("family", DERIVED)
def test_arguments_stream_and_a_reply_cut_anywhere_leaks_no_markup(family):
    reply = written(family, [("run", {"code": "first second"}), ("run_all", {})], "Hm")
    expected = markup(family)
    events = OutputParser(expected).feed(reply[: reply.index("second")])
    assert events[-1] == CallDelta(0, '{"code": "first ')
    for end in range(len(reply)):
        assert not parsed(expected, reply[:end], truncated=True)[1].strip(), reply[:end]


@pytest.mark.parametrize("family", DERIVED)
def test_any_jumble_of_markup_parses_the_same_however_it_is_split(family):
    reply, rng = written(family, CALLS, "Hm", "Text"), random.Random(0)
    for _ in range(15):
        ends = [sorted(rng.sample(range(len(reply)), 2)) for _ in range(3)]
        jumble = reply[: ends[0][1]] + "".join(reply[start:end] for start, end in ends[1:])
        assert all(isinstance(arguments, dict) for _, arguments in loaded(read(family, jumble)[2]))


@pytest.mark.parametrize("family", DERIVED)
def test_the_grammar_allows_the_templates_own_call_and_only_valid_ones(family):
    good = written(family, CALLS, "Hm")
    # These two write an empty answer first, which a required call goes without.
    tools = STRICT if family in ("inkling", "three-tokens") else REQUIRED
    walk = Walk(family, tools)
    assert walk.feed(good + "<|im_end|>"), walk.tokenizer.decode(walk.tokens)
    assert loaded(read(family, good, guided=True)[2]) == CALLS
    assert not Walk(family, STRICT).feed(
        written(family, [("run", {"code": "", "count": 700})], "Hm")
    )
    assert not Walk(family, Tools(TOOLS, "none")).feed(good)
    assert Walk(family, STRICT).feed(written(family, [], "Hm", TEXT) + "<|im_end|>")
    for seed in range(3):
        reply = Walk(family).sample_reply(random.Random(seed))
        _, text, calls = parsed(markup(family), reply, guided=True)
        assert calls and not text, reply
        for name, arguments in loaded(calls):
            jsonschema.validate(arguments, {tool.name: tool.parameters for tool in TOOLS}[name])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("json-list", '{"name": "run", "arguments": {}} goes in <TOOLCALL> tags'),
        ("tags", "<function=run></function> is Qwen's"),
        ("bare-python", "[walk(steps=2)] is no tool of yours"),
    ],
)
def test_text_that_only_looks_like_a_call_is_kept(family, text):
    assert read(family, text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("json-list", '<TOOLCALL>[{"arguments": {"code": "12"}, "name": "run"}]</TOOLCALL>'),
        ("json-list", '<TOOLCALL> [ {"name":"run","arguments":{"code":"12"} </TOOLCALL>'),
        ("name-in-id", '<|s|> <|call|> functions.run:41 <|arguments|> {"code": "12"} <|/s|>'),
        ("tags", "<seed:tool_call><function=run><parameter=code>12</parameter>"),
        ("lfm2", '<|tool_call_start|>[run(code="""12""",)]<|tool_call_end|>'),
    ],
)
def test_a_call_in_another_spelling_or_with_a_mistake(family, reply):
    assert read(family, reply) == ("", "", [("run", '{"code": "12"}')])


def test_a_label_gives_the_type_where_the_schema_does_not():
    arguments = {"unlisted": "12", "other": 12}
    *_, calls = read("deepseek-v4", written("deepseek-v4", [("run", arguments)], "Hm"))
    assert loaded(calls) == [("run", arguments)]


def test_nested_tags_are_typed_by_the_schema():
    row = {"type": "object", "properties": {"zip": {"type": "string"}}}
    schema = {"properties": {"rows": {"type": "array", "items": row}, "none": {"type": "array"}}}
    arguments = {"rows": [{"zip": "12"}, {}], "none": []}
    expected = markup("nested", Tools([Tool("", "run", "", schema)]))
    assert loaded(parsed(expected, written("nested", [("run", arguments)]))[2]) == [
        ("run", arguments)
    ]


def test_ids_are_numbered_through_the_conversation_where_they_hold_the_name():
    turn = [
        Message("assistant", [""], calls=[ToolCall("same", "run", "{}")]),
        Message("tool", ["Done"], call_id="same"),
    ]
    text, _ = families.builder("name-in-id").render(ChatPrompt(QUESTION + turn * 2, tools=OFFERED))
    assert text.index("<|call|>functions.run:0") < text.index("<|call|>functions.run:1")


def test_a_template_that_lists_no_tools_is_told_of_them_in_its_own_format():
    text, _ = families.builder("deepseek-v3.1").render(ChatPrompt(QUESTION, tools=OFFERED))
    assert "Runs code" in text and "tool_name<\uff5ctool\u2581sep\uff5c>{" in text


def test_a_template_that_writes_no_calls_has_the_format_that_its_vocabulary_shows():
    builder = families.builder("lfm2", source=families.template("lfm2"))
    assert builder.capabilities.format is FORMATS["lfm2"]


def test_a_call_after_text_where_the_prompt_holds_the_opener():
    speech = "{% if m.content %}>>>all\n{{ m.content }}{% endif %}"
    source = templates.chat(r">>>{{ name }}\n{{ arguments | tojson }}", speech=speech)
    builder = families.builder(
        "qwen3", source=source.removesuffix("{% endif %}") + ">>>{% endif %}"
    )
    expected = builder.prepare(ChatPrompt(QUESTION, tools=OFFERED), {}).markup
    reply = "all\nIs 2 >>> 1?>>>run_all\n{}"
    assert parsed(expected, reply, range(len(reply))) == ("", "Is 2 >>> 1?", [("run_all", "{}")])


@pytest.mark.parametrize(("enabled", "word"), [(True, "high"), (False, "no_think")])
def test_reasoning_is_switched_by_the_templates_own_word_for_none(enabled, word):
    source = "{{ messages[0].content }} {{ reasoning_effort }}{# 'no_think', 'low', 'high' #}"
    prompt = ChatPrompt(QUESTION, reasoning=Reasoning(enabled=enabled))
    assert families.builder("qwen3", source=source).render(prompt)[0] == f"Question {word}"


BACKWARDS = '{"%s": {{ arguments | tojson }}, "%s": "{{ name }}"}'
DESCRIPTION = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<\|do\|>\s*",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{content.tool}", "arguments": "{content.with}"}},
        }
    },
}


def builder_for(models, folder, source, **tokenizer_config):
    checkpoints.copy(models / "llama", folder)
    (folder / "chat_template.jinja").write_text(source)
    checkpoints.write_json(folder / "tokenizer_config.json", **tokenizer_config)
    return PromptBuilder(inspect(folder, False), Settings())


@pytest.mark.parametrize(
    ("source", "description", "reply"),
    [
        (
            templates.chat(f"<|do|>{BACKWARDS % ('with', 'tool')}<|done|>"),
            DESCRIPTION,
            '<|do|>{"with": {"code": "a"}, "tool": "run"}<|done|>',
        ),
        (
            templates.chat(
                BACKWARDS % ("parameters", "tool_name"), "<|START_ACTION|>[", "]<|END_ACTION|>", ","
            ),
            None,
            '<|START_ACTION|>[{"parameters": {"code": "a"}, "tool_name": "run"}]<|END_ACTION|>',
        ),
    ],
    ids=["the checkpoint's", "mlx-vlm's"],
)
def test_another_parser_reads_what_cannot_be_derived(models, tmp_path, source, description, reply):
    builder = builder_for(models, tmp_path / "model", source, response_template=description)
    expected = builder.prepare(ChatPrompt(QUESTION, tools=Tools(TOOLS[1:])), {}).markup
    assert parsed(expected, f"Well. {reply}") == ("", "Well.", [("run", '{"code": "a"}')])


def test_calls_that_nothing_reads_are_taught_in_hermess_format(models, tmp_path):
    source = templates.chat("Use {{ arguments | tojson }} for {{ name }}.")
    builder = builder_for(models, tmp_path / "model", source)
    text, _ = builder.render(ChatPrompt(QUESTION, tools=OFFERED))
    assert FORMATS["hermes"].write([("tool_name", {"parameter_name": "value"})]) in text


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        ("gemma3", {"<end_of_turn>"}),
        ("glm4.7", {"<|user|>", "<|observation|>"}),
        ("gpt-oss", {"<|call|>"}),
        ("muse", {"<|eot|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("three-tokens", set()),
    ],
)
def test_the_end_of_a_turn_ends_a_reply_and_no_marker_inside_one_does(family, ends):
    builder = families.builder(family)
    tokens = builder.prepare(ChatPrompt(QUESTION), {}).end_tokens
    assert {builder.tokenizer.decode([token]) for token in tokens} == ends | {"<|im_end|>"}


def test_the_script_counts_templates_that_are_read_back(tmp_path, capsys):
    sources = {"a": templates.OWN["tags"], "b": families.template("smollm2")}
    sources["c"] = templates.chat("Use {{ arguments | tojson }} for {{ name }}.")
    sources["d"] = "{{ messages.append(0) }}"
    for name, source in sources.items():
        (tmp_path / f"{name}.jinja").write_text(source)
    script = Path(__file__).parents[2] / "scripts" / "tool_formats.py"
    runpy.run_path(str(script))["main"](tmp_path)
    *lines, total = capsys.readouterr().out.splitlines()
    assert lines[0] == "a: derived, read back" and "MISREAD" in lines[2]
    assert lines[3] == "d: does not render"
    assert total == (
        "4 templates, 3 render, 3 keep plain answers, 2 write calls, 1 are read back, "
        "1 also fit the grammar"
    )
