"""llama-server's /completion and /infill, and its routes without /v1."""

import pytest

from tests.support.checkpoints import RECITAL, TOKEN
from tests.support.server import HELLO

GREEDY = {"model": "llama", "temperature": 0, "n_predict": 8}
# What llama.vim sends for a suggestion.
SUGGESTION = {
    "model": "llama",
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "prompt": "    return ",
    "input_suffix": "\nf()",
    "input_extra": [{"text": "x = 1\n", "time": [1, 2], "filename": "a.py"}],
    "n_predict": 8,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "tokens_cached", "no/such"],
}


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("options", "content", "kind", "word"),
    [
        ({}, RECITAL, "eos", ""),
        ({"stop": ["STOP"]}, "ď日本🙂 ab ", "word", "STOP"),
        ({"n_predict": 2}, "ď", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
    ],
)
def test_a_completion_whole_and_streamed(server, options, content, kind, word):
    body = {"model": "reciter", "prompt": "x"} | options
    whole = post(server, "/completion", **body)
    *chunks, last = server.events("/completions", **body)
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == content
    assert not any(chunk["stop"] for chunk in chunks)
    for reply in (whole, last):
        assert (reply["stop"], reply["stop_type"], reply["stopping_word"]) == (True, kind, word)
        assert reply["tokens_evaluated"] == 1
        assert reply["tokens_predicted"] == reply["timings"]["predicted_n"]


def test_each_choice_counts_its_own_tokens(server):
    replies = post(server, "/completion", prompt=[[1], [1, 2, 3]], ignore_eos=True, **GREEDY)
    counts = [(reply["tokens_evaluated"], reply["tokens_predicted"]) for reply in replies]
    assert counts == [(1, 8), (3, 8)]


def test_several_prompts_with_tokens_and_probabilities(server):
    options = GREEDY | {"n_probs": 2, "logit_bias": [[65, 100], [66, False]]}
    replies = post(server, "/completion", prompt=["one", list(b"two")], **options)
    assert [(reply["index"], reply["tokens"]) for reply in replies] == [
        (0, [65] * 8),
        (1, [65] * 8),
    ]
    first = replies[0]["completion_probabilities"][0]
    assert (first["id"], first["token"], len(first["top_logprobs"])) == (65, "A", 2)


def test_a_sampler_that_is_not_listed_is_off(server):
    def content(**options):
        body = GREEDY | {"prompt": "a", "seed": 1, "temperature": 1} | options
        return post(server, "/completion", **body)["content"]

    assert content(top_k=1, samplers=["temperature"]) == content() != content(top_k=1)


def test_infill_as_llama_vim_asks_for_it(server):
    warming = SUGGESTION | {"input_prefix": "", "prompt": "", "input_suffix": "", "n_predict": 0}
    salt = {"cache_salt": "vim"}
    assert post(server, "/infill", **warming | salt | {"response_fields": [""]}) == {}
    reply = post(server, "/infill", **SUGGESTION | salt)

    extra = "\n\n--- a.py ---\n\nx = 1\n"
    by_hand = f"{extra}<|fim_prefix|>def f():\n    return <|fim_suffix|>\nf()<|fim_middle|>"
    ends = [token for name, token in TOKEN.items() if "fim" in name or "endoftext" in name]
    plain = post(server, "/completion", prompt=by_hand, stop_token_ids=ends, n_indent=4, **GREEDY)
    assert reply == {
        "content": plain["content"],
        "tokens_cached": len(extra) + 1,
        "timings/prompt_n": plain["tokens_evaluated"] - len(extra) - 1,
    }


def test_extra_files_that_do_not_fit_are_left_out_oldest_first(server):
    def reply(*texts):
        extra = [{"text": text} for text in texts]
        body = SUGGESTION | {"input_extra": extra, "response_fields": [], "n_predict": 0}
        return post(server, "/infill", **body)

    context = server.models()["llama"]["context_length"]
    cut, whole = reply("old", "x" * context, "new"), reply("new")
    assert cut["tokens_evaluated"] == whole["tokens_evaluated"] > reply()["tokens_evaluated"]
    assert "first 2 extra files" in cut["notices"][0]["message"] and "notices" not in whole


@pytest.mark.parametrize(("indent", "content"), [(1, "\n"), (0, "\na\na")])
def test_n_indent_ends_a_reply_at_a_line_that_is_indented_less(server, indent, content):
    body = GREEDY | {"prompt": "a", "grammar": 'root ::= "\\na\\na\\na"', "n_predict": 4}
    reply = post(server, "/completion", **body, n_indent=indent)
    assert (reply["content"], reply["stop_type"]) == (content, "limit")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", {"messages": HELLO, "max_tokens": 3}),
        ("/responses", {"input": "Hi", "max_output_tokens": 3}),
        ("/embeddings", {"model": "bert", "input": "Hi"}),
    ],
)
def test_routes_without_v1(server, path, body):
    short, usual = (post(server, prefix + path, **GREEDY | body) for prefix in ("", "/v1"))
    assert short.keys() == usual.keys()
    assert short["usage"]["total_tokens"] == usual["usage"]["total_tokens"]
