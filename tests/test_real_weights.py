"""SmolLM2-135M, served from the Hugging Face cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.checkpoints import SMOLLM
from tests.support.server import Server, mlxserve

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Translate into French: the café opens at nine 🙂",
]
LENGTH = 24


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def hub(smollm):
    with Server() as server:
        yield server


def test_greedy_tokens_are_mlx_lms_alone_in_a_batch_and_from_the_cache(hub, smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)

    def ours(question):
        options = {"temperature": 0, "logprobs": True, "ignore_eos": True}
        reply = hub.chat(SMOLLM, [user(question)], max_tokens=LENGTH, **options)
        return [each.token for each in reply.choices[0].logprobs.content]

    def theirs(question):
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)
        said = reference.greedy(smollm, prompt["input_ids"], LENGTH)
        return [tokenizer.decode([token]) for token in said]

    expected = list(map(theirs, QUESTIONS))
    assert ours(QUESTIONS[0]) == expected[0]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ours, QUESTIONS)) == expected


def test_a_conversation_ends_by_itself_and_its_next_turn_is_cached(hub):
    messages = [user("What is the capital of France?")]
    first = hub.chat(SMOLLM, messages, temperature=0, max_tokens=None)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"
    messages += [first.choices[0].message.to_dict(), user("And of Italy?")]
    second = hub.chat(SMOLLM, messages, temperature=0, max_tokens=20)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_shell(smollm):
    result = mlxserve("run", "-m", SMOLLM, "-p", "What is the capital of France?", "--temp", 0)
    assert "Paris" in result.stdout
