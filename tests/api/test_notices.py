"""What does not reach the model is reported to the user, in every dialect and in `run`."""

import json

import ollama
import pytest

from tests.support.documents import encoded
from tests.support.media import asking, clip, noise, video, with_sound
from tests.support.server import HELLO, mlxserve

UNKNOWN = [{"role": "user", "content": [{"type": "hologram", "depth": 3}]}]
NOTICES = [{"message": "left out content of the type 'hologram'", "param": None}]
NO_SOUND = "left out the sound of a clip"


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_clients_get_them_in_the_reply_or_its_first_event(server, stream):
    common = {"model": "llama", "stream": stream}
    replies = [
        server.client.chat.completions.create(messages=UNKNOWN, max_tokens=2, **common),
        server.client.responses.create(input=UNKNOWN, max_output_tokens=2, **common),
        server.anthropic.messages.create(messages=UNKNOWN, max_tokens=2, **common),
    ]
    for reply in replies:
        first, *others = reply if stream else [reply]
        assert first.notices == NOTICES
        assert not any(hasattr(other, "notices") for other in others)


def test_ollama_gets_them_too(server):
    messages = [{"role": "user", "content": "", "images": [encoded(b"%PDF-1.4\n")]}, *HELLO]
    body = {"model": "llama", "messages": messages, "options": {"num_predict": 2}}
    first = json.loads(server.http.post("/api/chat", json=body).text.splitlines()[0])
    assert "damaged PDF" in first["notices"][0]["message"]
    with ollama.Client(server.url) as client:
        assert list(client.chat(**body, stream=True))[-1].done


def test_a_reply_has_few_and_mostly_none(server):
    assert not hasattr(server.chat("llama", HELLO), "notices")
    parts = [{"type": f"kind{number}"} for number in range(100)]
    notices = server.chat("llama", asking(*parts)).notices
    assert len(notices) == 9 and "more than is listed" in notices[-1]["message"]


def test_a_clip_whose_sound_is_not_heard(server, models, tmp_path):
    images = [noise(0), noise(1)]
    assert not hasattr(server.chat("qwen3-vl", asking(video(clip(images)))), "notices")
    (tmp_path / "a.mp4").write_bytes(talk := clip(images, setup=with_sound(1)))
    (notice,) = server.chat("qwen3-vl", asking("Look", video(talk))).notices
    assert notice["message"].startswith(NO_SOUND) and notice["param"] == "messages[0].content[1]"

    flags = "--video", tmp_path / "a.mp4", "-n", 1, "--json"
    ran = mlxserve("run", models / "qwen3-vl", "Why?", *flags)
    assert f"Warning: --video {tmp_path / 'a.mp4'}: {NO_SOUND}" in ran.stderr
    assert json.loads(ran.stdout)["notices"][0]["message"] == notice["message"]
