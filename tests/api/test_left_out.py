"""What a chat request holds that the model does not get as it is, in every dialect."""

import re

import pytest

from tests.support.server import HELLO, eventually

RULES = "Be brief. " * 10


def text(content):
    return {"type": "text", "text": content}


def counter(number):
    return f"<total_tokens>{number} tokens left</total_tokens>"


def system(content):
    return {"role": "system", "content": content}


def ask(server, path, **body):
    limits = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    response = server.http.post(path, json={"model": "llama", "stream": False} | limits | body)
    assert response.status_code == 200, response.text
    return response


def prompt_tokens(response):
    reply = response.json()
    usage = reply.get("usage", {})
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return reply.get("prompt_eval_count") or sum(usage.get(name, 0) for name in names)


def test_a_system_prompt_that_gains_a_counter_each_turn_stays_cached(server):
    history, blocks, before = [], [text(RULES)], 0
    for turn in range(3):
        history.append({"role": "user", "content": f"Question {turn} " * 20})
        usage = server.anthropic.messages.create(
            model="llama", system=blocks, messages=history, max_tokens=1
        ).usage
        assert usage.cache_read_input_tokens >= before
        before = usage.input_tokens + usage.cache_read_input_tokens
        history.append({"role": "assistant", "content": "Answer"})
        blocks.append(text(counter(9000 - turn)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [system([text(RULES), text(counter(1))]), *HELLO]}),
        ("/v1/chat/completions", {"messages": [system(RULES), system(counter(2)), *HELLO]}),
        ("/v1/messages", {"system": [text(counter(3)), text(RULES)], "messages": HELLO}),
        ("/v1/responses", {"instructions": f"{RULES}\n\n{counter(4)}", "input": HELLO}),
        (
            "/api/generate",
            {"system": f"x-anthropic-billing-header: a\n{RULES}\n{counter(5)}", "prompt": "Hello"},
        ),
    ],
)
def test_a_counter_is_left_out_however_a_proxy_passes_it_on(server, path, body):
    plain = ask(server, "/v1/chat/completions", messages=[system(RULES), *HELLO])
    response = ask(server, path, **body)
    assert prompt_tokens(response) == prompt_tokens(plain)
    assert "token counter" in response.json()["notices"][0]["message"]


def test_a_counter_stays_where_it_costs_nothing_or_is_quoted(server):
    messages = [system(f"Obey {counter(1)}"), {"role": "user", "content": counter(2)}]
    reply = ask(server, "/apply-template", messages=[*messages, system(counter(3))]).json()
    assert all(counter(number) in reply["prompt"] for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("path", "tool", "name"),
    [
        ("/v1/responses", {"type": "mcp", "server_label": "wiki"}, "mcp wiki"),
        ("/v1/responses", {"type": "file_search", "vector_store_ids": ["a"]}, "file_search"),
        ("/v1/messages", {"type": "web_search_20250305", "name": "web"}, "web"),
        ("/v1/chat/completions", {"type": "web_search"}, "web_search"),
        ("/api/chat", {"type": "code_interpreter"}, "code_interpreter"),
    ],
)
def test_a_vendors_tool_is_named_to_the_user_the_log_and_the_model(server, path, tool, name):
    response = ask(server, path, messages=HELLO, input=HELLO, tools=[tool])
    (notice,) = response.json()["notices"]
    assert repr(name) in notice["message"] and notice["param"] == "tools[0]"
    eventually(lambda: re.search(f"{response.headers['x-request-id']} 200 .*'{name}'", server.log))
    note = system(f"[Left out the tool {name!r}: this server cannot provide it.]")
    told = ask(server, "/v1/chat/completions", messages=[note, *HELLO])
    assert prompt_tokens(response) == prompt_tokens(told)
