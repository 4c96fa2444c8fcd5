"""Real weights: SmolLM2-135M, served from the Hugging Face cache, and SmolVLM2-256M."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from transformers import AutoTokenizer

from tests.support import drawings, reference
from tests.support.checkpoints import SMOLLM
from tests.support.dialects import EVERY_WAY
from tests.support.media import BLUE, RED, asking, clip, picture, video
from tests.support.server import Server, mlxserve

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Translate into French: the café opens at nine 🙂",
]
LENGTH = 12


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def smollm_server(smollm):
    with Server(HF_HUB_CACHE=HF_HUB_CACHE) as server:
        yield server


def test_a_tool_round_trip_is_the_same_in_every_dialect_streamed_or_not(smollm_server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"name": "get_weather", "description": "The weather in a city", "parameters": schema}]

    def trip(dialect, stream):
        conversation = dialect(
            smollm_server, SMOLLM, stream, "What is the weather in Paris?", tools, 40
        )
        asked = conversation.ask(required=True)
        conversation.answer(asked.ids[0], "Sunny, 21 degrees")
        conversation.limit = 10
        return asked, conversation.ask()

    with ThreadPoolExecutor(len(EVERY_WAY)) as pool:
        trips = list(pool.map(trip, *zip(*EVERY_WAY, strict=True)))
    asked, answered = trips[0]
    assert (asked.calls, asked.reason) == ([("get_weather", {"city": "Paris"})], "tool_calls")
    assert answered.text and trips == [trips[0]] * len(EVERY_WAY)


def test_greedy_tokens_are_mlx_lms_alone_in_a_batch_and_from_the_cache(smollm_server, smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)

    def ours(question):
        options = {"temperature": 0, "logprobs": True, "ignore_eos": True}
        reply = smollm_server.chat(SMOLLM, [user(question)], max_tokens=LENGTH, **options)
        return [entry.token for entry in reply.choices[0].logprobs.content]

    def theirs(question):
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)
        generated = reference.greedy(smollm, prompt["input_ids"], LENGTH)
        return [tokenizer.decode([token]) for token in generated]

    expected = list(map(theirs, QUESTIONS))
    assert ours(QUESTIONS[0]) == expected[0]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ours, QUESTIONS)) == expected


def test_a_conversation_ends_by_itself_and_its_next_turn_is_cached(smollm_server):
    messages = [user("What is the capital of France?")]
    first = smollm_server.chat(SMOLLM, messages, temperature=0, max_tokens=None)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"
    messages += [first.choices[0].message.to_dict(), user("And of Italy?")]
    second = smollm_server.chat(SMOLLM, messages, temperature=0, max_tokens=20)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_run_command_in_the_default_dtype(smollm):
    question = "What is the capital of France?"
    flags = "--temp", 0, "--dtype", "auto"
    result = mlxserve("run", "-m", SMOLLM, "-p", question, *flags, HF_HUB_CACHE=HF_HUB_CACHE)
    assert "Paris" in result.stdout


@pytest.fixture(scope="module")
def ask_smolvlm(smolvlm):
    """A function from a message's parts to the reply, in lower case."""

    def answer(*parts):
        reply = server.chat("smolvlm", asking(*parts), temperature=0, max_tokens=16)
        return reply.choices[0].message.content.lower()

    with Server("-m", smolvlm) as server:
        yield answer


def square(colour):
    return Image.new("RGB", (256, 256), colour)


def test_a_red_then_a_blue_square(ask_smolvlm):
    assert "red" in ask_smolvlm(picture(square(RED)), "What colour is this square?")
    assert "blue" in ask_smolvlm(picture(square(BLUE)), "What colour is this square?")


def test_a_cat(ask_smolvlm):
    assert "cat" in ask_smolvlm(picture(drawings.cat()), "What animal is this?")


def test_a_flower(ask_smolvlm):
    frames = [drawings.flower(step / 10) for step in range(6, 11)]
    opening = video(clip(frames, codec="libx264"), max_frames=2)
    assert "flower" in ask_smolvlm(opening, "What is in this video?")


def test_a_brief_event_in_a_long_clip_that_even_frames_miss(ask_smolvlm):
    wall = Image.new("RGB", drawings.cat().size, "lightgrey")
    frames = [drawings.cat() if 301 <= second < 305 else wall for second in range(600)]
    long = clip(frames, 1, "libx264")
    assert "cat" in ask_smolvlm(video(long), "What animal appears in this video?")
