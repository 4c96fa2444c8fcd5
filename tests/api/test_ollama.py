"""Ollama's API, through its official client."""

import base64
import contextlib
import json
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest

from tests.support.families import CODE, SCHEMA
from tests.support.media import asking, encoded, noise, picture
from tests.support.server import HELLO, eventually

GREEDY = {"temperature": 0, "num_predict": 6}
RUN = {"type": "function", "function": {"name": "run", "description": "", "parameters": SCHEMA}}


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(ollama.Client(server.url, trust_env=False))


@pytest.fixture
def client(connect, server):
    return connect(server)


def test_chat_whole_and_streamed_is_openais_text(server, client):
    from_openai = server.chat("llama", temperature=0, max_tokens=6, logprobs=True)
    whole = client.chat("llama:latest", HELLO, options=GREEDY | {"num_ctx": 9}, logprobs=True)
    *chunks, last = client.chat("llama", HELLO, options=GREEDY, stream=True)
    text = from_openai.choices[0].message.content
    assert whole.message.content == "".join(chunk.message.content for chunk in chunks) == text
    assert not any(chunk.done for chunk in chunks)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.eval_count) == (True, "length", 6)
        assert end.prompt_eval_count == from_openai.usage.prompt_tokens
        assert end.total_duration >= end.eval_duration > 0
    assert whole.model == "llama:latest"
    expected = [entry.logprob for entry in from_openai.choices[0].logprobs.content]
    assert [entry.logprob for entry in whole.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_reply_is_streamed_unless_told_otherwise(server):
    response = server.http.post(
        "/api/generate", json={"model": "reciter", "prompt": "a", "raw": True}
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = list(map(json.loads, response.text.removesuffix("\n").split("\n")))
    assert "".join(line["response"] for line in lines) == "ď日本🙂 ab STOP cd ST"


def test_generate_has_the_template_unless_it_is_raw(server, client):
    messages = [{"role": "system", "content": "Be"}, *HELLO]
    chat = client.chat("llama", messages, options=GREEDY).message.content
    assert client.generate("llama", "Hello", system="Be", options=GREEDY).response == chat
    stopped = client.generate("reciter", "a", template="{{ .Prompt }}", options={"stop": ["STOP"]})
    assert (stopped.response, stopped.done_reason) == ("ď日本🙂 ab ", "stop")
    filled = server.complete("llama", "a", suffix="b", temperature=0, max_tokens=6).choices[0].text
    assert client.generate("llama", "a", suffix="b", options=GREEDY).response == filled


def test_a_last_message_of_the_assistant_is_continued(client):
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    for begun in ("Once", ""):
        chat = client.chat(
            "llama", [*HELLO, {"role": "assistant", "content": begun}], options=GREEDY
        )
        raw = client.generate("llama", prompt + begun, raw=True, options=GREEDY)
        assert (chat.message.content, chat.prompt_eval_count) == (
            raw.response,
            raw.prompt_eval_count,
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(connect, talkers, stream):
    client = connect(talkers)
    reply = client.chat("qwen3.5", HELLO, tools=[RUN], think=True, stream=stream)
    messages = [chunk.message for chunk in (reply if stream else [reply])]
    calls = [call for message in messages for call in message.tool_calls or []]
    assert [call.function.arguments for call in calls] == [
        {"code": CODE, "count": 7},
        {"code": "007"},
    ]
    assert "".join(message.thinking or "" for message in messages).strip() == "Let me see."
    assert "".join(message.content for message in messages).strip() == "I will run it."

    results = [{"role": "tool", "tool_name": "run", "content": text} for text in ("one", "two")]
    history = [*HELLO, ollama.Message(role="assistant", tool_calls=calls), *results]
    counts = [
        client.chat("qwen3.5", history[:end], options=GREEDY).prompt_eval_count for end in (3, 4)
    ]
    assert counts[1] - counts[0] == len("\n<tool_response>\ntwo\n</tool_response>")


def test_a_call_that_is_cut_off_is_not_sent(connect, talkers):
    options = {"num_predict": 20}
    reply = connect(talkers).chat("qwen3.5", HELLO, tools=[RUN], think=True, options=options)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_thinking_can_be_turned_off(connect, talkers):
    client = connect(talkers)
    assert client.generate("qwen3.5", "a", think="high").thinking.strip() == "Let me see."
    assert client.generate("qwen3.5", "a", think=False).thinking is None
    assert client.show("qwen3.5").capabilities == ["completion", "tools", "thinking"]


def test_a_picture_goes_before_the_text(server, client):
    image = noise(1)
    from_openai = server.chat("qwen3-vl", asking(picture(image), "Hi"), temperature=0, max_tokens=6)
    message = {"role": "user", "content": "Hi", "images": [encoded(image)]}
    chat = client.chat("qwen3-vl", [message], options=GREEDY)
    generated = client.generate("qwen3-vl", "Hi", images=[encoded(image)], options=GREEDY)
    assert chat.message.content == generated.response == from_openai.choices[0].message.content
    assert chat.prompt_eval_count == from_openai.usage.prompt_tokens
    assert "vision" in client.show("qwen3-vl").capabilities


def test_format(client):
    reply = client.chat("llama", HELLO, format={"enum": ["yes", "no"]}, options={"seed": 1})
    assert json.loads(reply.message.content) in ("yes", "no")
    assert client.generate("llama", "a", format="json", options=GREEDY).response.startswith("{")


def test_embeddings(server, client):
    from_openai = server.client.embeddings.create(
        model="bert", input=["a", "b"], encoding_format="float"
    )
    reply = client.embed("bert:latest", ["a", "b", "long" * 99])
    np.testing.assert_allclose(
        reply.embeddings[:2], [item.embedding for item in from_openai.data], atol=1e-5
    )
    assert reply.prompt_eval_count == 3 + 3 + 130
    assert client.embeddings("bert", "a").embedding == pytest.approx(reply.embeddings[0], abs=1e-5)
    with pytest.raises(ollama.ResponseError, match="398 tokens"):
        client.embed("bert", "long" * 99, truncate=False)
    assert client.show("bert").capabilities == ["embedding"]


def test_tags_show_and_version(server, client):
    listed = {model.model: model for model in client.list().models}
    assert listed["llama-4bit:latest"].details.quantization_level == "4bit"
    assert "whisper:latest" not in listed
    assert len({model.digest for model in listed.values()}) == len(listed)
    facts = client.show("gemma3:latest").modelinfo
    context = facts[facts["general.architecture"] + ".context_length"]
    assert context == server.models()["gemma3"]["context_length"]
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_a_model_that_is_served_needs_no_pull(client):
    assert client.pull("llama:latest").status == "success"
    assert [progress.status for progress in client.pull("llama", stream=True)] == ["success"]


def test_a_window_of_0_turns_the_penalties_off(client):
    off = {"repeat_last_n": 0, "repeat_penalty": 0.1, "presence_penalty": -2}
    plain, again = (client.chat("llama", HELLO, options=GREEDY | options) for options in ({}, off))
    assert again.message.content == plain.message.content
    # Its prompt was cached, and clients divide by this.
    assert again.prompt_eval_duration > 1


def test_ollamas_own_defaults_and_a_high_temperature_are_honoured(server, client):
    options = {"repeat_penalty": 1.1, "repeat_last_n": 64, "temperature": 2.5, "typical_p": 0.7}
    options |= {"seed": 1}
    reply = client.chat("llama", HELLO, options=options | {"num_predict": 20})
    same = server.chat("llama", **options, max_tokens=20)
    assert reply.message.content == same.choices[0].message.content


def test_context_carries_a_conversation_on(client):
    messages, context = [{"role": "system", "content": "Be brief."}], None
    for system, prompt in [("Be brief.", "Un café"), (None, "Two"), ("Be brief.", "Three")]:
        stream = client.generate(
            "llama", prompt, system=system, context=context, options=GREEDY, stream=True
        )
        *chunks, last = stream
        messages.append({"role": "user", "content": prompt})
        chat = client.chat("llama", messages, options=GREEDY)
        assert "".join(chunk.response for chunk in chunks) == chat.message.content
        assert last.prompt_eval_count == chat.prompt_eval_count
        messages.append(chat.message)
        context = last.context
    # A client that keeps only the end of it keeps whole turns.
    cut = client.generate("llama", "Four", context=context[6:], options=GREEDY)
    chat = client.chat(
        "llama", [*messages[3:], {"role": "user", "content": "Four"}], options=GREEDY
    )
    assert cut.prompt_eval_count == chat.prompt_eval_count
    assert client.generate("llama", "a", raw=True, options=GREEDY).context is None


def test_a_picture_that_context_cannot_hold_is_missed_aloud(server):
    def generate(**body):
        common = {"model": "qwen3-vl", "prompt": "What?", "stream": False, "options": GREEDY}
        return server.http.post("/api/generate", json=common | body).json()

    first = generate(images=[base64.b64encode(encoded(noise(0))).decode()])
    assert "notices" not in first
    assert generate(context=first["context"])["notices"][0]["param"] == "context"


def test_a_tool_with_an_empty_type_is_a_function(server):
    def count(tool):
        body = {"model": "llama", "messages": HELLO, "tools": [tool], "options": GREEDY}
        reply = server.http.post("/api/chat", json=body | {"stream": False})
        return reply.json()["prompt_eval_count"]

    bare = {"function": {"name": "run"}}
    assert count(bare | {"type": ""}) == count(bare)


def test_keep_alive(client):
    def left():
        found = [model for model in client.ps().models if model.model == "reciter:latest"]
        return [(model.expires_at - datetime.now(UTC)).total_seconds() for model in found]

    assert client.generate("reciter", keep_alive="1h30m").done_reason == "load"
    assert left() == [pytest.approx(5400, abs=120)]
    client.generate("reciter", "a", raw=True, keep_alive=-1)
    assert left()[0] > 10**9
    assert client.chat("reciter", keep_alive=0).done_reason == "unload"
    assert left() == []
    assert client.generate("reciter", "a", raw=True, keep_alive="0s").done_reason == "stop"
    eventually(lambda: left() == [])


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("lama:7b", HELLO), 404, "did you mean llama"),
        (
            lambda client: next(client.chat("llama", HELLO, options={"top_p": 2}, stream=True)),
            400,
            "top_p",
        ),
        (lambda client: client.chat("llama", HELLO, options={"mirostat": 2}), 400, "`mirostat`"),
        (lambda client: client.chat("llama", HELLO, keep_alive="soon"), 400, "`keep_alive`"),
        (lambda client: client.generate("llama", "a", context=[1]), 400, "`context` is not"),
        (
            lambda client: client.generate("llama", "a", template="[{{ .Prompt }}]"),
            400,
            "`template`",
        ),
        (
            lambda client: client.generate("llama", "a", images=[b"abc"]),
            400,
            r"images\[0\].*no pictures",
        ),
        (lambda client: client.pull("lama"), 400, "mlxserve pull.*did you mean llama"),
        (lambda client: client.delete("llama"), 400, "mlxserve rm"),
    ],
)
def test_errors_have_ollamas_shape(client, call, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        call(client)
    assert (caught.value.status_code, type(caught.value.error)) == (status, str)
