"""A model's defaults in the settings file, which a request's own values override."""

import itertools
import shutil

import msgspec
import ollama
import pytest

from mlxserve.api.dialects.ollama.bodies import OllamaGenerateBody
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request
from mlxserve.router.tasks.defaults import with_defaults
from mlxserve.settings.declared import Settings
from tests.support import families
from tests.support.server import HELLO, Server

FILE = """
[models.tuned]
system_prompt = "Be brief, 日本"
thinking = true
max_tokens = 3
chat_template_kwargs = { mood = "calm", pace = 2 }
"""


def test_defaults_reach_every_dialect(tmp_path):
    families.build(tmp_path / "models" / "tuned", "qwen3.5", families.SCRIPTS["qwen3.5"])
    template = tmp_path / "models" / "tuned" / "chat_template.jinja"
    template.write_text("{{ mood }}{{ pace }}" + template.read_text())
    shutil.copytree(tmp_path / "models" / "tuned", tmp_path / "models" / "plain")
    (tmp_path / "settings.toml").write_text(FILE)

    def prompt(model="tuned", messages=HELLO, **options):
        body = {"model": model, "messages": messages} | options
        return server.http.post("/apply-template", json=body).json()["prompt"]

    with Server(
        "--models-dir", tmp_path / "models", "--config", tmp_path / "settings.toml"
    ) as server:
        assert prompt().startswith("calm2<|im_start|>system\nBe brief, 日本<|im_end|>")
        assert prompt("plain").startswith("<|im_start|>user")
        own = prompt(
            messages=[{"role": "system", "content": "Mine"}, *HELLO],
            chat_template_kwargs={"pace": 5},
        )
        assert own.startswith("calm5<|im_start|>system\nMine<|im_end|>\n<|im_start|>user")
        assert server.chat("tuned", max_tokens=None).usage.completion_tokens == 3
        assert server.chat("tuned", max_tokens=5).usage.completion_tokens == 5
        with server.chat(
            "tuned", max_tokens=-1, ignore_eos=True, logprobs=True, stream=True
        ) as reply:
            tokens = (chunk for chunk in reply if chunk.choices[0].logprobs)
            assert len(list(itertools.islice(tokens, 5))) == 5
        assert server.client.responses.create(model="tuned", input="a").usage.output_tokens == 3
        with ollama.Client(server.url) as client:
            assert client.chat("tuned", HELLO).eval_count == 3
        for options, first in ({}, "thinking"), ({"thinking": {"type": "disabled"}}, "text"):
            body = {"model": "tuned", "messages": HELLO, "max_tokens": 2} | options
            assert server.anthropic.messages.create(**body).content[0].type == first


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (7, 64, 0.5)),
        ({"seed": 0, "repeat_last_n": 0, "typical_p": 1}, (0, 0, 1)),
        ({"seed": -1, "repeat_last_n": -1}, (None, None, 0.5)),
    ],
)
def test_a_request_can_override_or_turn_off_a_seed_a_window_and_typical_p(options, expected):
    body = msgspec.convert({"prompt": "Hi", "options": options}, OllamaGenerateBody)
    request = with_defaults(body.request(), Settings(seed=7, repeat_last_n=64, typical_p=0.5))
    logits = request.logits_options
    assert (request.seed, logits.repetition_window, logits.typical_p) == expected


OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("settings", "asked", "variables", "result"),
    [
        ({"thinking": False}, Reasoning(), {}, (Reasoning(False), {})),
        ({"thinking": False}, Reasoning(effort="low"), {}, (Reasoning(effort="low"), {})),
        ({"thinking": True}, Reasoning(), OFF, (Reasoning(), OFF)),
        ({"reasoning_effort": "low"}, Reasoning(), {}, (Reasoning(effort="low"), {})),
        ({"reasoning_effort": "low"}, Reasoning(True), {}, (Reasoning(True, "low"), {})),
        ({"reasoning_effort": "low"}, Reasoning(False), {}, (Reasoning(False), {})),
        ({"reasoning_effort": "none"}, Reasoning(True), {}, (Reasoning(True), {})),
        ({"chat_template_kwargs": OFF}, Reasoning(), {}, (Reasoning(), OFF)),
        ({"chat_template_kwargs": OFF}, Reasoning(True), {}, (Reasoning(True), {})),
    ],
)
def test_a_request_that_speaks_of_reasoning_wins(settings, asked, variables, result):
    request = Request(prompts=[ChatPrompt([Message("user", ["a"])], variables, reasoning=asked)])
    (prompt,) = with_defaults(request, Settings(**settings)).prompts
    assert (prompt.reasoning, prompt.template_options) == result
