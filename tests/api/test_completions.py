"""/v1/completions. The reciter's reply is known byte for byte."""

import pytest

from tests.support.checkpoints import RECITAL, TOKEN


def recite(server, **options):
    """Return the text and the finish reason, checking that streaming gives the same."""
    (whole,) = server.complete("reciter", "x", **options).choices
    stream = server.client.completions.create(
        model="reciter", prompt="x", stream=True, extra_body=options
    )
    # The client's type says that every chunk has a finish reason, which not even OpenAI's have.
    stream._client = server.client.copy()
    stream._client._strict_response_validation = False
    chunks = [chunk.choices[0] for chunk in stream]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [whole.finish_reason]
    return whole.text, whole.finish_reason


def test_byte_tokens_arrive_as_whole_characters(server):
    *chunks, _ = server.events("/v1/completions", model="reciter", prompt="x")
    assert [chunk["choices"][0]["text"] for chunk in chunks][1:5] == list("ď日本🙂")


def test_the_checkpoint_supplies_the_defaults_and_its_own_end_token(server):
    assert recite(server) == (RECITAL, "stop")
    params = server.http.get("/props?model=reciter").json()["default_generation_settings"]["params"]
    assert params["temperature"] == 0


@pytest.mark.parametrize(
    ("stop", "text"),
    [("STOP", "ď日本🙂 ab "), (["never", "本"], "ď日"), ("ď", ""), (["STX", ""], RECITAL)],
)
def test_stop_strings(server, stop, text):
    assert recite(server, stop=stop) == (text, "stop")


def test_text_that_was_held_back_is_released_at_the_token_limit(server):
    assert recite(server, stop="STOP", max_tokens=18) == ("ď日本🙂 ab ST", "length")


@pytest.mark.parametrize("limit", [None, -1, 1000])
def test_a_reply_runs_until_the_context_is_full(server, limit):
    reply = server.complete("reciter", "x", ignore_eos=True, max_tokens=limit)
    assert reply.choices[0].text.rstrip(".") == RECITAL
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 64)


def test_text_and_token_ids_are_the_same_prompt(server):
    def texts(prompt):
        reply = server.complete("llama", prompt, seed=3, n=2, max_tokens=20, ignore_eos=True)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    assert texts("one") == texts(list(b"one"))
    assert (
        texts(["one", "two"]) == texts([list(b"one"), list(b"two")]) == texts("one") + texts("two")
    )


def test_logprobs(server):
    found = server.complete("reciter", "x" * 13, logprobs=2, max_tokens=3).choices[0].logprobs
    assert (found.tokens, found.text_offset) == ([" ", "a", "b"], [0, 1, 2])
    for token, value, best in zip(
        found.tokens, found.token_logprobs, found.top_logprobs, strict=True
    ):
        assert len(best) == 2
        assert max(best.values()) == best[token] == value <= 0


def test_suffix_asks_for_fill_in_the_middle(server):
    options = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    filled = server.complete("llama", "def f(", suffix="): pass", **options)
    by_hand = "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"
    assert filled.usage.prompt_tokens == 16
    markers = {str(token): -100 for token in TOKEN.values()}
    texts = [
        server.complete("llama", prompt, suffix=suffix, logit_bias=markers, **options)
        .choices[0]
        .text
        for prompt, suffix in [("def f(", "): pass"), (by_hand, None)]
    ]
    assert texts[0] == texts[1]


def test_fill_in_the_middle_also_ends_at_the_end_of_text(server):
    bias = {str(TOKEN["<|endoftext|>"]): 100}
    (choice,) = server.complete("llama", "a", suffix="b", logit_bias=bias, max_tokens=5).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")
