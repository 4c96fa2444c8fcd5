"""Nothing in a conversation's history gets a 400, since a client would send it again for ever."""

import json
import typing

import anthropic.types
import ollama
import pytest
import typing_extensions
from openai.types import chat, responses

from mlxserve.api.dialects.anthropic.bodies import MessagesBody
from mlxserve.api.dialects.ollama.messages import OllamaMessage
from mlxserve.api.dialects.openai.bodies import ChatBody
from mlxserve.api.dialects.responses.bodies import ResponsesBody
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.request import Message
from tests.support.server import HELLO, eventually

ANSWER = {"role": "assistant", "content": "Hi"}
# Its fields have the names of known ones, and other types.
UNKNOWN = {"type": "hologram", "text": {"a": 1}, "content": [1], "id": 2, "role": 3, "source": 4}
NOTE = "[Left out content of the type 'hologram'.]"
UNREADABLE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


def translate(shape, **fields):
    """The neutral prompt that a body becomes."""
    body = decode(json.dumps(fields).encode(), shape)
    if shape is ResponsesBody:
        return body.request(body.translated(body.items)).prompts[0]
    return (body.request(False) if shape is MessagesBody else body.request()).prompts[0]


def members(hint):
    """The TypedDicts that a hint, or a list of hints, holds at its top level."""
    if typing_extensions.is_typeddict(hint):
        return [hint]
    hints = hint if isinstance(hint, list) else typing.get_args(hint)
    return [member for inner in hints for member in members(inner)]


def field(typed_dict, name):
    return typing_extensions.get_type_hints(typed_dict)[name]


def example(hint, depth=0):
    """A value of this type, with every field filled in. Of a union, it takes the first member."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if typing_extensions.is_typeddict(hint):
        hints = typing_extensions.get_type_hints(hint) if depth < 6 else {}
        return {name: example(inner, depth + 1) for name, inner in hints.items()}
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Union, typing.Annotated):
        return example(arguments[0], depth)
    if origin is dict or hint is object:
        return {}
    if origin:
        return [example(arguments[0], depth)]
    return {bool: False, int: 1, float: 1.0}.get(hint, "text")


def in_message(shape, role):
    key = "input" if shape is ResponsesBody else "messages"
    return lambda blocks: translate(shape, **{key: [{"role": role, "content": blocks}]})


def in_result(blocks):
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    return in_message(MessagesBody, "user")([result])


def in_output(parts):
    return translate(ResponsesBody, input=[{"type": "function_call_output", "output": parts}])


BETA = anthropic.types.beta
# For each place: the SDK's types, how to put them there, and what becomes of each kind. It is
# shown to the model, or left out with a note, or left out with none.
PLACES = {
    "Responses items": (
        responses.ResponseInputItemParam,
        lambda items: translate(ResponsesBody, input=[*HELLO, *items]),
        "message function_call function_call_output custom_tool_call custom_tool_call_output "
        "reasoning tool_search_call tool_search_output additional_tools configuration_update "
        "current_time_reminder",
        "apply_patch_call_output clock_call_output code_interpreter_call compaction "
        "computer_call_output file_search_call image_generation_call local_shell_call_output "
        "mcp_call program_output shell_call_output video_metadata_call_output "
        "video_read_call_output",
        "apply_patch_call clock_call compaction_trigger computer_call item_reference "
        "local_shell_call mcp_approval_request mcp_approval_response mcp_list_tools program "
        "reasoning_deadline shell_call video_metadata_call video_read_call web_search_call",
    ),
    "Responses parts": (
        [
            typing_extensions.get_type_hints(item).get(name, str)
            for item in members(responses.ResponseInputItemParam)
            for name in ("content", "output")
            if example(field(item, "type")).endswith(
                ("message", "tool_call_output", "function_call_output")
            )
        ],
        in_output,
        "input_text output_text refusal input_image input_file input_audio",
        "input_video_reference",
        "",
    ),
    "Responses tools": (
        responses.ToolParam,
        lambda tools: translate(ResponsesBody, input="a", tools=tools),
        "function custom namespace",
        "apply_patch clock code_interpreter computer computer_use_preview file_search "
        "image_generation local_shell mcp programmatic_tool_calling shell video_read "
        "web_search web_search_preview",
        "tool_search",
    ),
    "Messages blocks": (
        [BETA.BetaContentBlockParam, anthropic.types.ContentBlockParam],
        in_message(MessagesBody, "assistant"),
        "text image document search_result thinking tool_use tool_result compaction "
        "tool_addition tool_removal",
        "advisor_tool_result bash_code_execution_tool_result code_execution_tool_result "
        "container_upload mcp_tool_result text_editor_code_execution_tool_result "
        "web_fetch_tool_result web_search_tool_result",
        "fallback mcp_tool_listing mcp_tool_use redacted_thinking server_tool_use "
        "tool_search_tool_result",
    ),
    "Messages results": (
        field(BETA.BetaToolResultBlockParam, "content"),
        in_result,
        "text image document search_result tool_reference browser_state",
        "",
        "",
    ),
    "Messages sources": (
        field(BETA.BetaRequestDocumentBlockParam, "source"),
        lambda sources: in_result([{"type": "document", "source": source} for source in sources]),
        "base64 text content url",
        "file",
        "",
    ),
    "chat parts": (
        [field(turn, "content") for turn in members(chat.ChatCompletionMessageParam)],
        in_message(ChatBody, "user"),
        "text refusal image_url input_audio file",
        "",
        "",
    ),
    "chat calls": (
        field(chat.ChatCompletionAssistantMessageParam, "tool_calls"),
        lambda calls: translate(ChatBody, messages=[{"role": "assistant", "tool_calls": calls}]),
        "function custom",
        "",
        "",
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_each_kind_in_the_sdks_has_been_decided_on(place):
    hint, put, *decisions = PLACES[place]
    found = {}
    for block in map(example, members(hint)):
        prompt = put([block])
        outcome = 2 if prompt == put([]) else int("[Left out" in repr(prompt))
        # A kind with several forms, such as by its bytes or by its id, counts by the best.
        found[block["type"]] = min(outcome, found.get(block["type"], 2))
    assert found == {kind: n for n, kinds in enumerate(decisions) for kind in kinds.split()}


def test_each_role_and_field_in_the_sdks_has_been_decided_on():
    roles = {}
    for turn in map(example, members(chat.ChatCompletionMessageParam)):
        roles[turn["role"]] = translate(ChatBody, messages=[turn]).messages[0].role
    same = {role: role for role in ("developer", "system", "user", "assistant", "tool")}
    assert roles == same | {"function": "tool"}
    turns = list(map(example, members(BETA.BetaMessageParam)))
    translated = translate(MessagesBody, messages=turns).messages
    assert [turn.role for turn in translated] == [turn["role"] for turn in turns]
    assert set(ollama.Message.model_fields) <= set(OllamaMessage.__struct_fields__)


@pytest.mark.parametrize("shape", [ChatBody, MessagesBody, ResponsesBody])
def test_an_unknown_block_gets_a_note_only_if_it_held_content(shape):
    put = in_message(shape, "User")
    assert put([UNKNOWN | {"caption": "cut \ud83d"}]).messages == [Message("user", [NOTE])]
    assert not any(put([{"type": "marker", "id": "a"}]).messages[0].parts)


def test_a_note_does_not_part_the_calls_of_one_turn():
    call = {"type": "function_call", "name": "run"}
    *_, note, turn = translate(ResponsesBody, input=[*HELLO, call, UNKNOWN, call]).messages
    assert (note.parts, len(turn.calls)) == ([NOTE], 2)


@pytest.mark.parametrize(
    ("path", "history"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [UNKNOWN]}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": [UNKNOWN]}]}),
        ("/v1/responses", {"input": [UNKNOWN, *HELLO]}),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_gone"}, *HELLO]}),
        ("/api/chat", {"messages": [ANSWER | {"tool_calls": [{"type": "hologram"}]}, *HELLO]}),
    ],
)
def test_it_is_answered_and_logged_in_one_line(talkers, path, history):
    before = talkers.log.count("left out")
    response = talkers.http.post(path, json={"model": "qwen3", "stream": False} | history)
    assert "It is 4" in response.text
    assert eventually(lambda: talkers.log.count("left out") - before) == 1


def test_a_malformed_block_beside_an_unknown_one_is_still_named(talkers):
    messages = [{"role": "user", "content": [UNKNOWN, {"type": "text", "text": 1}]}]
    error = talkers.http.post("/v1/chat/completions", json={"messages": messages}).json()["error"]
    assert error["param"] == "messages[0].content[1].text"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE42\ud83d\ud83d\ude42", "\ufffd\ufffd🙂"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced(talkers, written, read):
    body = '{"model": "qwen3", "messages": [{"role": "user", "content": "%s"}]}'
    response = talkers.http.post("/apply-template", content=body.replace("%s", written))
    assert f"\n{read}<|im_end|>" in response.json()["prompt"]


def test_verbosity_is_a_hint(talkers):
    assert talkers.chat("qwen3", verbosity="low").choices == talkers.chat("qwen3").choices


def test_ollamas_roles_in_any_case(talkers):
    with ollama.Client(talkers.url) as client:
        reply = client.chat("qwen3", [{"role": "User", "content": "Hello"}])
    assert reply.message.content.startswith("It is 4")


@pytest.mark.parametrize("model", ["llama", "qwen3-vl"])
def test_a_picture_that_cannot_be_shown_is_refused_only_as_the_users_own(server, model):
    def status(*messages):
        body = {"model": model, "messages": messages}
        return server.http.post("/v1/messages/count_tokens", json=body).status_code

    result = {"type": "tool_result", "tool_use_id": "a", "content": [UNREADABLE]}
    assert status({"role": "user", "content": [result, UNREADABLE]}) == 200
    shown = {"role": "user", "content": [UNREADABLE]}
    assert status(shown) == 400
    # It is history now, but a model that takes no pictures at all is the wrong choice of model.
    assert status(shown, ANSWER, *HELLO) == (400 if model == "llama" else 200)
