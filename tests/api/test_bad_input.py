"""Invalid requests get the right status, and a message that names the cause."""

import openai
import pytest

from tests.support.server import HELLO


def user(content):
    return [{"role": "user", "content": content}]


def refusal(response, status=400):
    """Check the response's status, and return its error."""
    assert response.status_code == status, response.text
    return response.json()["error"]


CHAT = [
    ({"messages": []}, "messages", "empty"),
    ({"messages": "Hello"}, "messages", "Expected `array`"),
    ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "robot"),
    ({"messages": user(5)}, "messages[0].content", "got `int`"),
    ({"messages": user(None)}, "messages[0].content", "required"),
    ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text", "required"),
    ({"messages": user([{"type": "file"}])}, "messages[0].content[0].file", "required"),
    ({"messages": user("raise")}, "messages", "no raising allowed"),
    ({"temperature": "hot"}, "temperature", "got `str`"),
    ({"temperature": -0.1}, "temperature", ">= 0"),
    ({"top_p": 1.5}, "top_p", "<= 1"),
    ({"top_k": 1.5}, "top_k", "got `float`"),
    ({"min_p": 2}, "min_p", "<= 1"),
    ({"presence_penalty": 3}, "presence_penalty", "<= 2"),
    ({"repetition_penalty": 0}, "repetition_penalty", ">= 0.01"),
    ({"n": 0}, "n", ">= 1"),
    ({"n": 1000}, "n", "--max-choices is 128"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_completion_tokens": -5}, "max_completion_tokens", ">= -1"),
    ({"seed": 2**70}, "seed", "64 bits"),
    ({"stop": [1]}, "stop[0]", "Expected `str`"),
    ({"logit_bias": {"cat": 1}}, "logit_bias", "'cat'"),
    ({"logit_bias": {"9999": 1}}, "logit_bias", "0 to 262"),
    ({"top_logprobs": 3}, "top_logprobs", "`logprobs`"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "<= 20"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot set"),
    ({"functions": [{"name": "f"}]}, "functions", "use `tools`"),
    ({"allowed_token_ids": [9999]}, "allowed_token_ids", "0 to 262"),
    ({"bad_words": ["x" * 99]}, "bad_words", "64 tokens"),
    ({"dry_multiplier": 1, "dry_sequence_breakers": "["}, "dry_sequence_breakers", "a list"),
    ({"echo": True}, "echo", "/v1/completions"),
    ({"mirostat": 2}, "mirostat", "not supported"),
]
COMPLETIONS = [
    ({"prompt": ""}, "prompt", "no tokens"),
    ({"prompt": []}, "prompt", "is empty"),
    ({"prompt": [1, 9999]}, "prompt", "9999"),
    ({"prompt": [-1]}, "prompt[0]", ">= 0"),
    ({"prompt": [1, "a"]}, "prompt", "mixes"),
    ({"prompt": ["a"] * 65, "n": 2}, "n", "128"),
    ({"prompt": "a", "echo": True, "suffix": "b"}, "echo", "`suffix`"),
    ({"prompt": [1], "suffix": "b"}, "suffix", "text"),
    ({"prompt": "a", "suffix": "b", "model": "reciter"}, "suffix", "fill in the middle"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("change", "field", "cause"), CHAT + COMPLETIONS)
def test_a_400_names_the_field_and_the_cause(server, change, field, cause, stream):
    path = "/v1/completions" if "prompt" in change else "/v1/chat/completions"
    body = {"model": "llama", "messages": HELLO, "stream": stream, "max_tokens": 1} | change
    error = refusal(server.http.post(path, json=body))
    assert error["param"] == field
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "llama", ', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b"[]", "Expected `object`"),
        (b'{"model": "llama"}', "`messages`"),
        (b'{"x": ' + b"[" * 100_000, "--max-json-depth"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_body_that_cannot_be_read(server, body, cause):
    assert cause in refusal(server.http.post("/v1/chat/completions", content=body))["message"]


def test_a_body_saved_with_a_byte_order_mark_works(server):
    body = '{"model": "reciter", "prompt": "x", "max_tokens": 2}'.encode("utf-8-sig")
    assert server.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "ď"


def test_a_prompt_past_the_context_gets_both_counts(server):
    with pytest.raises(openai.BadRequestError, match=r"70 tokens.* is 64 tokens") as raised:
        server.complete("reciter", "x" * 70)
    assert raised.value.code == "context_length_exceeded"
    assert server.complete("reciter", "x" * 63).usage.completion_tokens == 1


def test_an_unknown_model_gets_similar_names(server):
    with pytest.raises(openai.NotFoundError, match=r"did you mean qwen3\.5, .*qwen3\?"):
        server.chat("Qwen-3.5")


def test_a_request_cannot_name_a_path(server, models):
    with pytest.raises(openai.NotFoundError):
        server.chat(str(models / "llama"))


def test_a_router_needs_a_model(server):
    error = refusal(server.http.post("/v1/chat/completions", json={"messages": HELLO}))
    assert error["param"] == "model"


def test_a_wrong_route_gets_the_right_one(server):
    assert "POST /tokenize" in refusal(server.http.post("/v1/tokenize"), 404)["message"]
    assert "POST /tokenize" in refusal(server.http.get("/tokenize"), 405)["message"]
