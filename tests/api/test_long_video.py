"""Scenes, speech, thinning and the cache, through the real server and `run`."""

import json
import os
import re
import shutil

import pytest

from tests.api.test_media import count_tokens, refusal, rendered
from tests.support import vision
from tests.support.media import asking, clip, noise, video, with_sound
from tests.support.server import Server, mlxserve
from tests.support.speech import chirps

PART = "messages[0].content[0]"


def deck(*seconds, first=0, **options):
    """Slides that each stay for this long."""
    slides = [noise(seed) for seed, length in enumerate(seconds, first) for _ in range(2 * length)]
    return clip(slides, **options)


TALK = deck(61, 4, 30)
MOTION = clip([noise(seed) for seed in range(300)])


def shown(server, part, model="gemma3-vl"):
    reply = server.chat(model, asking(part), max_tokens=1)
    notices = [notice["message"] for notice in getattr(reply, "notices", [])]
    return reply.frame_times[PART], notices


def test_the_server_and_run_choose_the_same_scenes(server, models, tmp_path):
    assert shown(server, video(TALK)) == ([0, 61.5, 65.5], [])
    assert shown(server, video(TALK, start="1:02", end="0:01:30.5")) == ([62, 65.5], [])
    chunks = server.chat("gemma3-vl", asking(video(TALK)), max_tokens=2, stream=True)
    assert [getattr(chunk, "frame_times", None) for chunk in chunks][:2] == [
        {PART: [0, 61.5, 65.5]},
        None,
    ]
    (tmp_path / "talk.mp4").write_bytes(TALK)
    command = "run", models / "gemma3-vl", "Why?", "-n", 1, "--video", tmp_path / "talk.mp4"
    ran = mlxserve(*command, "--start", "1:02", "--end", 90.5, "--json")
    assert "clip 1: 2 frames, at 1:02.0, 1:05.5" in ran.stderr
    assert json.loads(ran.stdout)["frame_times"] == {PART: [62, 65.5]}
    assert "a time such as 10:05" in mlxserve(*command, "--start", "1:75").stderr


@pytest.mark.parametrize("time", ["1:75", "1:2", "-5", "ten", "", "1:60:00", "nan"])
def test_a_bad_time_is_refused(server, time):
    assert "`start` must be seconds" in refusal(server, asking(video(TALK, start=time)))["message"]


def test_left_out_scenes_and_a_rate_that_is_cut_are_told_of(server):
    times, (notice,) = shown(server, video(TALK, max_frames=2))
    assert len(times) == 2 and "all but 2 of the 3 distinct scenes" in notice
    assert shown(server, video(TALK, fps=0.25)) == (list(range(0, 95, 4)), [])
    times, (notice,) = shown(server, video(TALK, fps=1, max_frames=5))
    assert len(times) == 5 and "all but 5 of the 95 frames that `fps` gives" in notice
    times, notices = shown(server, video(TALK, sampling="even"))
    assert (len(times), notices) == (16, [])


def test_a_format_without_timestamps_gets_even_frames_or_pictures(server):
    assert len(shown(server, video(TALK), "qwen2.5-vl")[0]) == 16
    prompt = rendered(server, asking(video(TALK, sampling="scenes")), "qwen2.5-vl")
    assert f"0.0, 61.5, 65.5 seconds.\n{vision.QWEN_IMAGE * 3}" in prompt


@pytest.mark.parametrize("model", ["gemma3-vl", "qwen3-vl"])
def test_frames_are_thinned_to_the_context(models, model):
    messages = asking(video(MOTION, max_frames=256), "Why?")
    with Server("-m", models / model, "--context-length", 800) as server:
        reply = server.chat(model, messages, max_tokens=1)
        assert 400 < reply.usage.prompt_tokens == count_tokens(server, messages) <= 700
        times = reply.frame_times[PART]
        assert (times[0], times[-1]) == (0, 149.5)
        assert f"all but {len(times)} of a clip's 256 frames" in reply.notices[0]["message"]
        messages += asking("So.", role="assistant") + asking("And?")
        assert server.chat(model, messages, max_tokens=1).frame_times[PART] == times


def test_speech_comes_as_soon_as_a_speech_model_does(models, tmp_path):
    talk = deck(3, 9, setup=with_sound(2, chirps(2), start=0))
    messages = asking(video(talk), "Who?")
    shutil.copytree(models / "gemma3-vl", tmp_path / "models" / "gemma3-vl")
    with Server("--models-dir", tmp_path / "models", HF_HOME=tmp_path / "hub") as server:
        _, (notice,) = shown(server, video(talk))
        assert notice.startswith("left out the sound of a clip: no speech model is on disk")
        assert shown(server, video(talk, sound=False))[1] == []

        shutil.copytree(models / "voxtral", tmp_path / "models" / "voxtral")
        prompt = rendered(server, messages)
        assert re.search(r"<boi>\nSpeech:\n\[0\.\d to 2\.\d s\] .*\n<boi>Who\?", prompt, re.DOTALL)
        assert "Speech" not in rendered(server, asking(video(talk, sound=False)))

        server.http.post("/models/unload", json={"model": "voxtral"}).raise_for_status()
        assert rendered(server, messages) == prompt
        assert server.states()["voxtral"] == "unloaded"


def test_a_changed_file_is_noticed_though_its_size_and_time_are_the_same(server, allowed):
    first, second = deck(3, 9), deck(9, 3, first=5)
    size = max(len(first), len(second)) + 8
    path = allowed / "changing.mp4"

    def write(content):
        spare = size - len(content)
        path.write_bytes(content + spare.to_bytes(4) + b"free" + bytes(spare - 8))
        os.utime(path, (1e9, 1e9))

    write(first)
    assert shown(server, video(path))[0] == shown(server, video(path))[0] == [0, 3.5]
    write(second)
    assert shown(server, video(path))[0] == [0, 9.5]
