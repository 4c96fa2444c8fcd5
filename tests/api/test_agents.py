"""What agents use of the Responses API: namespaces, added tools, compaction and truncation."""

import json

import openai
import pytest

from mlxserve.api.dialects.responses.bodies import ResponsesBody
from mlxserve.api.server.decoding import decode
from tests.support import checkpoints, families
from tests.support.server import HELLO, Server

CONTEXT = 2000
SUMMARY = "We were counting sheep."
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {}}}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "My notes", "tools": [LOOK]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools"}
ANSWERED = [*HELLO, {"role": "assistant", "content": "Hi"}]


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    script = calling("mcp__notes__look") + "\n" + calling("tool_search", query="notes")
    families.build(folder / "caller", "qwen3", script)
    families.build(folder / "short", "qwen3", SUMMARY)
    checkpoints.write_json(folder / "short" / "config.json", max_position_embeddings=CONTEXT)
    with Server("--models-dir", folder) as server:
        yield server


def create(server, model="caller", **body):
    return server.client.responses.create(model=model, temperature=0, **body)


def prompt_of(**fields):
    """The neutral prompt that a body becomes."""
    body = decode(json.dumps(fields).encode(), ResponsesBody)
    return body.request(body.translated(body.items)).prompts[0]


def test_a_namespaces_tool_is_offered_and_its_call_has_two_names(agents):
    call, search = create(agents, input=HELLO, tools=[NOTES, SEARCH]).output
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__notes", "look")
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"query": "notes"}
    prompt = prompt_of(input=[*HELLO, call.to_dict(), search.to_dict()], tools=[NOTES, SEARCH])
    offered = [(tool.name, tool.description) for tool in prompt.tools.offered]
    assert offered == [("mcp__notes__look", "My notes"), ("tool_search", "Finds tools")]
    assert [call.name for call in prompt.messages[-1].calls] == [name for name, _ in offered]


def test_tool_choice_names_a_tool_inside_a_namespace():
    choice = {"type": "function", "name": "look"}
    assert prompt_of(input="a", tools=[NOTES], tool_choice=choice).tools.only == [
        "mcp__notes__look"
    ]


@pytest.mark.parametrize(
    "item",
    [
        {"type": "additional_tools", "role": "developer", "tools": [NOTES]},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [NOTES]},
        {"type": "configuration_update", "tools": {"add": [{"definition": NOTES}]}},
    ],
    ids=lambda item: item["type"],
)
def test_an_added_tool_can_be_called_from_then_on_and_the_start_stays_cached(agents, item):
    before = create(agents, input=HELLO, tools=[SEARCH])
    added = create(agents, input=[*ANSWERED, *HELLO, item], tools=[SEARCH])
    assert added.usage.input_tokens_details.cached_tokens >= before.usage.input_tokens - 1
    later = create(agents, input="More", previous_response_id=added.id, tools=[SEARCH])
    assert [reply.output[0].namespace for reply in (added, later)] == ["mcp__notes"] * 2


def test_which_tools_the_template_lists():
    def listed(**body):
        return [tool.name for tool in prompt_of(**body).tools.offered if not tool.deferred]

    later = LOOK | {"defer_loading": True}
    assert listed(input="a", tools=[SEARCH, later]) == ["tool_search"]
    assert listed(input="a", tools=[{"type": "tool_search"}, later]) == ["look"]
    added = {"type": "additional_tools", "role": "developer", "tools": [LOOK, LOOK | {"name": " "}]}
    assert listed(input=[added, *ANSWERED]) == ["look"]
    assert listed(input=[*ANSWERED, added]) == []


def test_a_configuration_update_stays_in_effect():
    update = {"reasoning": {"effort": "low"}, "tools": {"remove": [NOTES]}}
    items = [{"type": "configuration_update"} | update, *HELLO]
    prompt = prompt_of(input=items, tools=[NOTES, LOOK], reasoning={"effort": "high"})
    assert (prompt.reasoning.effort, prompt.tools.only) == ("low", ["look"])
    items.append({"type": "configuration_update", "tools": {"replace": [{"reference": NOTES}]}})
    assert prompt_of(input=items, tools=[NOTES, LOOK]).tools.only == ["mcp__notes__look"]


def turns(count):
    roles = ["user", "assistant"] * count
    return [{"role": role, "content": f"{index:03} sheep " * 9} for index, role in enumerate(roles)]


def test_a_compacted_conversation_goes_on_from_its_summary(agents):
    rules = {"role": "developer", "content": "Be brief"}
    # The client's output type lacks the messages that its docs say are kept, so it is not strict.
    with openai.OpenAI(base_url=f"{agents.url}/v1", api_key="unused") as client:
        reply = client.responses.compact(model="short", input=[rules, *turns(20)])
    compacted = reply.to_dict(warnings=False)
    first, *questions, summary = compacted["output"]
    assert first["content"][0]["text"] == "Be brief" and 0 < len(questions) < 20
    assert questions[-1]["content"][0]["text"].startswith("038 sheep")
    assert prompt_of(input=[summary]).messages[0].parts[0].endswith(SUMMARY)
    assert create(agents, "short", input=[*compacted["output"], *HELLO]).output_text == SUMMARY


def test_a_trigger_gets_one_compaction_item(agents):
    items = [*turns(3), {"type": "compaction_trigger"}]
    events = list(create(agents, "short", input=items, stream=True))
    (item,) = [event.item for event in events if event.type == "response.output_item.done"]
    assert events[-1].response.output == [item] and item.type == "compaction"
    stored = create(agents, "short", input=HELLO, previous_response_id=events[-1].response.id)
    assert (
        stored.usage.input_tokens
        == create(agents, "short", input=[item, *HELLO]).usage.input_tokens
    )


def test_truncation_drops_the_oldest_turns_and_the_next_is_cached(agents):
    def ask(count, **options):
        return create(
            agents, "short", input=[*turns(count), *HELLO], instructions="Count", **options
        )

    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        ask(20)
    assert ask(2, truncation="auto").usage.input_tokens == ask(2).usage.input_tokens
    usages = [ask(count, truncation="auto").usage for count in range(20, 26)]
    assert all(CONTEXT / 8 < usage.input_tokens <= CONTEXT * 3 / 4 for usage in usages)
    cached = [usage.input_tokens_details.cached_tokens / usage.input_tokens for usage in usages]
    assert sum(share > 0.5 for share in cached[1:]) >= 3
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        create(
            agents,
            "short",
            input=[*turns(2), {"role": "user", "content": "a" * CONTEXT}],
            truncation="auto",
        )


def test_truncation_keeps_the_task_and_each_result_with_its_call(agents):
    def run(number):
        call = {"type": "function_call", "call_id": str(number), "name": "look", "arguments": "{}"}
        return [
            call,
            {"type": "function_call_output", "call_id": str(number), "output": "x" * 1200},
        ]

    def count(items, **options):
        body = {"model": "short", "input": items, "instructions": "Count"} | options
        return agents.client.responses.input_tokens.count(**body).input_tokens

    items = [*ANSWERED, {"role": "user", "content": "The task"}, *run(1), *run(2), *run(3)]
    assert count(items, truncation="auto") == count([items[2], *run(3)])
