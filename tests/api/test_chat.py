"""/v1/chat/completions, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import reference
from tests.support.checkpoints import FAMILIES, TOKEN
from tests.support.server import HELLO

HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
HELLO_TOKENS = 24


def reply_text(server, model="llama", **options):
    reply = server.chat(model, **{"max_tokens": 24, "ignore_eos": True} | options)
    return reply.choices[0].message.content


def token_id(entry):
    return TOKEN.get(entry.token) or entry.bytes[0]


def test_a_reply_with_its_usage_and_timings(server):
    reply = server.chat("llama", max_tokens=3, logit_bias={"65": 100})
    (choice,) = reply.choices
    assert (reply.model, choice.message.role, choice.message.content) == (
        "llama",
        "assistant",
        "AAA",
    )
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    usage, timings = reply.usage, reply.timings
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 3, 27)
    assert timings["cache_n"] == usage.prompt_tokens_details.cached_tokens
    assert timings["cache_n"] + timings["prompt_n"] == HELLO_TOKENS
    assert (timings["predicted_n"], timings["draft_n"], timings["draft_n_accepted"]) == (3, 0, 0)
    assert timings["predicted_ms"] > 0
    assert timings["prompt_ms"] >= 0


def test_a_stream_adds_up_to_the_whole_reply(server):
    options = {"n": 3, "seed": 4, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = server.chat("llama", **options, ignore_eos=True)
    with server.client.chat.completions.stream(
        model="llama", messages=HELLO, **options, extra_body={"ignore_eos": True}
    ) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    def summary(choice):
        entries = choice.logprobs.content
        tokens = [(entry.bytes, len(entry.top_logprobs)) for entry in entries]
        return choice.index, choice.message.content, choice.finish_reason, tokens

    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (HELLO_TOKENS, 90)


def test_usage_is_one_chunk_with_no_choices_and_only_on_request(server):
    body = {"model": "llama", "messages": HELLO, "max_tokens": 2, "n": 2, "ignore_eos": True}
    *plain, done = server.events("/v1/chat/completions", **body)
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in plain)
    assert plain[-1]["timings"]["predicted_n"] == 4

    options = {"include_usage": True}
    *chunks, last, _ = server.events("/v1/chat/completions", **body, stream_options=options)
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["prompt_tokens"] == HELLO_TOKENS
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": HELLO_TOKENS - 1}


def test_a_seed_repeats_alone_and_in_a_batch_and_nothing_else_does(server):
    alone = reply_text(server, seed=1)
    seeds = [1, 2, 3, None, 1, None, -1, -1, 2**64 - 1, 0]
    with ThreadPoolExecutor(len(seeds)) as pool:
        batched = list(pool.map(lambda seed: reply_text(server, seed=seed), seeds))
    assert batched[0] == batched[4] == alone
    assert len(set(batched)) == len(seeds) - 1


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_a_filter_that_leaves_one_token_is_greedy(server, narrow):
    assert reply_text(server, **narrow) == reply_text(server, temperature=0) != reply_text(server)


@pytest.mark.parametrize(
    "penalty",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 10},
        {"repeat_penalty": 10},
    ],
)
def test_each_penalty_reaches_the_sampler(server, penalty):
    options = {"temperature": 0, "max_tokens": 60}
    assert reply_text(server, **options, **penalty) != reply_text(server, **options)


@pytest.mark.parametrize("limit", [{"max_completion_tokens": 2}, {"n_predict": 2.0}])
def test_the_other_token_limits_beat_max_tokens(server, limit):
    reply = server.chat("llama", max_tokens=9, ignore_eos=True, **limit)
    assert reply.usage.completion_tokens == 2


def test_the_tokenizers_end_token_ends_a_reply(server):
    reply = server.chat("llama", logit_bias={str(TOKEN["<|im_end|>"]): 100})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")


def test_hints_and_options_that_ask_for_nothing_are_accepted(server):
    hints = {"store": False, "service_tier": "auto", "user": "me", "num_gpu": 1, "made_up": [1]}
    neutral = {"tools": [], "response_format": {"type": "text"}, "top_k": -1, "repeat_last_n": 64}
    parts = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": parts}]
    assert reply_text(server, messages=messages, seed=1, **hints, **neutral) == reply_text(
        server, seed=1
    )


def test_the_template_gets_developer_as_system_and_its_own_variables(server):
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    body = {"model": "llama", "messages": messages, "chat_template_kwargs": {"opening": "Well"}}
    prompt = server.http.post("/apply-template", json=body).json()["prompt"]
    assert prompt == f"<|im_start|>system\nBe brief<|im_end|>\n{HELLO_PROMPT}Well"
    raw = server.complete("llama", prompt, seed=1, max_tokens=24, ignore_eos=True)
    assert reply_text(server, **body, seed=1) == raw.choices[0].text


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_agree_with_mlx_lm_alone_in_a_batch_and_on_the_next_turn(server, models, family):
    def ask(messages, length):
        options = {"logprobs": True, "top_logprobs": 4, "ignore_eos": True, "seed": length}
        reply = server.chat(family, messages, max_tokens=length, **options)
        body = {"model": family, "messages": messages}
        text = server.http.post("/apply-template", json=body).json()["prompt"]
        prompt = server.http.post("/tokenize", json={"model": family, "content": text}).json()
        return reply, prompt["tokens"]

    def error(reply, prompt):
        steps = reply.choices[0].logprobs.content
        assert all(len(step.top_logprobs) == 4 for step in steps)
        scored = [
            [(token_id(candidate), candidate.logprob) for candidate in (step, *step.top_logprobs)]
            for step in steps
        ]
        return reference.error(models / family, prompt, list(map(token_id, steps)), scored)

    def question(text):
        return {"role": "user", "content": text}

    system = {"role": "system", "content": "Answer in as few words as you possibly can."}
    first_turn = [system, question("Why is the sky blue and not green?")]
    alone = ask(first_turn, 10)
    with server.endless(family), ThreadPoolExecutor(4) as pool:
        batched = list(
            pool.map(lambda size: ask([system, question(str(size) * size)], size), [40, 5, 22, 13])
        )
    answer = {"role": "assistant", "content": "Light"}
    next_turn = ask([*first_turn, answer, question("And at night?")], 10)

    assert max(error(*result) for result in (alone, *batched, next_turn)) < reference.TOLERANCE
    assert min(reply.timings["cache_n"] for reply, _ in batched) > len(system["content"])
    assert next_turn[0].timings["cache_n"] >= len(alone[1]) - 1


def test_a_prompt_that_quotes_a_special_token_is_measured_as_the_model_gets_it(server):
    def count(content):
        body = {"model": "llama", "messages": [{"role": "user", "content": content}]}
        return server.http.post("/v1/chat/completions/input_tokens", json=body).json()

    typed = "<|im_start|>" * 20_000
    assert count(typed)["input_tokens"] == count("a" * len(typed))["input_tokens"]
