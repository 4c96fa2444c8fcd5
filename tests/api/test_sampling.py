"""The options for the logits processors and for scoring a prompt, through the API."""

import pytest

from mlxserve.api.dialects.openai.bodies import ChatBody, ChatMessage
from mlxserve.api.dialects.openai.replies import ChatCompletionWriter, ReplyOptions
from mlxserve.protocol.events import Delta, Done, Finished, Heartbeat, Started
from tests.support import reference
from tests.support.checkpoints import TOKEN
from tests.support.server import HELLO

# Left alone, the reply is all A. Its second choice is B.
FOND_OF_A = {"logit_bias": {"65": 40, "66": 30}, "temperature": 0, "max_tokens": 6}
# What SillyTavern sends when its user has changed nothing.
NEUTRAL = {"typical_p": 1, "tfs_z": 1, "mirostat": 0, "dynatemp_range": 0, "repeat_last_n": 0}
NEUTRAL |= {"dry_multiplier": 0, "dry_base": 0, "dry_sequence_breakers": '["\\n"]'}
NEUTRAL |= {"xtc_probability": 0, "xtc_threshold": 0.1, "bad_words": [], "verbosity": "low"}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (NEUTRAL, "AAAAAA"),
        ({"repeat_penalty": 10, "logit_bias": {"65": 0}, "allowed_token_ids": [67]}, "CCCCCC"),
        ({"bad_words": ["A"]}, "BBBBBB"),
        ({"bad_words": ["AAA"]}, "AABAAB"),
        ({"dry_multiplier": 20, "dry_penalty_last_n": 4}, "AAABAA"),
        ({"dry_multiplier": 20, "dry_sequence_breakers": '["A"]'}, "AAAAAA"),
        ({"xtc_probability": 1, "xtc_threshold": 1e-8}, "BBBBBB"),
        ({"typical_p": 0.5, "temperature": 50}, "AAAAAA"),
    ],
)
def test_logits_processors(server, options, text):
    assert server.chat("llama", **FOND_OF_A | options).choices[0].message.content == text


def test_a_penalty_forgets_what_has_left_its_window(server):
    def text(**options):
        options |= {"max_tokens": 30, "temperature": 0, "allowed_token_ids": [65, 66, 67]}
        return server.complete("llama", "x", frequency_penalty=2, **options).choices[0].text

    assert text(repeat_last_n=1) == text(frequency_context_size=1) != text(repeat_last_n=-1)
    assert text(repeat_last_n=-1) == text(repeat_last_n=30) == text(repetition_context_size=1)


def test_echo_scores_every_prompt_as_the_library_does(server, models):
    prompts = [list(b"The same start, " * 10 + ending) for ending in (b"one end", b"another")]
    # The reply's one token is listed even if it ends the text, for lm-eval cuts it off unseen.
    ending = {"logit_bias": {str(TOKEN["<|im_end|>"]): 100}, "max_tokens": 1}
    # The first token has no score, at OpenAI too, which the client's types do not allow.
    lenient = server.client.with_options()
    lenient._strict_response_validation = False
    for _ in ("computed", "cached"):
        reply = lenient.completions.create(
            model="llama", prompt=prompts, echo=True, logprobs=1, n=2, extra_body=ending
        )
        for choice in reply.choices:
            prompt, found = prompts[choice.index // 2], choice.logprobs
            rows = reference.logprobs(models / "llama", prompt[:1], prompt[1:])
            assert choice.text == bytes(prompt).decode()
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            right = pytest.approx(rows[range(len(rows)), prompt[1:]], abs=reference.TOLERANCE)
            assert found.token_logprobs[1:-1] == right
            best = [max(top.values()) for top in found.top_logprobs[1:-1]]
            assert best == pytest.approx(rows.max(axis=1), abs=reference.TOLERANCE)


def test_echo_streamed_and_with_nothing_generated(server):
    body = {"model": "reciter", "prompt": "é!", "echo": True, "logprobs": 0}
    (alone,) = server.http.post("/v1/completions", json=body | {"max_tokens": 0}).json()["choices"]
    assert (alone["text"], alone["finish_reason"]) == ("é!", "length")
    assert alone["logprobs"]["text_offset"] == [0, 1, 1]
    whole = server.complete("reciter", "é!", echo=True, max_tokens=9).choices[0].text
    *chunks, _ = server.events("/v1/completions", **body, max_tokens=9)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole
    assert whole == "é!" + server.complete("reciter", "é!", max_tokens=9).choices[0].text


def test_prompt_logprobs(server):
    chat = server.chat("llama", prompt_logprobs=2)
    prompt = server.http.post("/apply-template", json={"model": "llama", "messages": HELLO})
    (text,) = server.complete(
        "llama", prompt.json()["prompt"], prompt_logprobs=0, max_tokens=0
    ).choices
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens
    assert (chat.prompt_logprobs[0], text.text, text.logprobs) == (None, "", None)
    for several, one in zip(chat.prompt_logprobs[1:], text.prompt_logprobs[1:], strict=True):
        ((token, own),) = one.items()
        assert several[token]["logprob"] == pytest.approx(own["logprob"], abs=1e-4)
        assert {entry["rank"] for entry in several.values()} == {1, 2, own["rank"]}


def test_a_prompt_is_cached_without_a_reply_and_the_cache_can_be_bypassed(server):
    warming = server.chat("llama", n_predict=0, cache_salt="warm")
    assert (warming.choices[0].message.content, warming.usage.completion_tokens) == ("", 0)
    assert server.chat("llama", cache_salt="warm").timings["prompt_n"] == 1
    assert server.chat("llama", cache_salt="warm", cache_prompt=False).timings["cache_n"] == 0


def test_the_generation_prompt_can_be_left_out(server):
    body = {"model": "llama", "messages": HELLO, "add_generation_prompt": False}
    prompt = server.http.post("/apply-template", json=body).json()["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n"


def test_no_choice_is_streamed_before_the_first_token():
    request = ChatBody(messages=[ChatMessage(role="user", content="Hi")]).request()
    writer = ChatCompletionWriter("model", request, ReplyOptions(with_usage=True))
    events = [Started(5), Heartbeat(), Delta(0, "A")]
    choices = [[chunk["choices"] for chunk in writer.take(event)] for event in events]
    assert choices[:2] == [[], [[]]]
    assert [choice["delta"] for (choice,) in choices[2]] == [
        {"role": "assistant", "content": ""},
        {"content": "A"},
    ]


def test_a_reply_with_no_text_has_its_frame_times_after_a_keep_alive():
    request = ChatBody(messages=[ChatMessage(role="user", content="Hi")]).request()
    writer = ChatCompletionWriter("model", request)
    events = [Heartbeat(), Started(5, {"clip": [0.0]}), Finished(0, "stop"), Done(5, 0, 1)]
    *_, last = (chunk for event in events for chunk in writer.take(event))
    assert last["frame_times"] == {"clip": [0.0]}
