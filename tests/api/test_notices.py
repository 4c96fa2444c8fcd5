"""What does not reach the model is reported to the user, in every dialect and in `run`."""

import json

import av
import ollama
import pytest

from tests.support import media
from tests.support.documents import encoded
from tests.support.fleet import Fleet, item
from tests.support.media import asking, clip, noise, video, with_sound
from tests.support.server import HELLO, Server, mlxserve
from tests.support.speech import chirps, connect, recording, with_tracks

UNKNOWN = [{"role": "user", "content": [{"type": "hologram", "depth": 3}]}]
NOTICES = [{"message": "left out content of the type 'hologram'", "param": None}]
NO_SOUND = "left out the sound of a clip"


def test_an_error_has_its_message_in_parts_from_the_front_and_from_a_worker(server):
    for body, field in (
        ({"input": []}, "input"),
        ({"input": "a", "dimensions": 999}, "dimensions"),
    ):
        error = server.http.post("/v1/embeddings", json=body | {"model": "bert"}).json()["error"]
        lead, subject, cause = (error["wording"][name] for name in ("lead", "subject", "cause"))
        assert (subject, lead + subject + cause) == (f"`{field}`", error["message"])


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


def test_grpc_gets_them_as_metadata(server):
    cut = item("audio", recording(chirps(1))[:9001])
    with Fleet(server) as fleet:
        stream = fleet.start("voxtral", "", media=[cut], stopping={})
        (notice,) = json.loads(dict(stream.initial_metadata())["x-notices"])
        assert "truncated" in notice["message"] and list(stream)


def test_inputs_that_ollamas_route_truncates_unasked(server):
    def embed(*texts):
        return server.http.post("/api/embed", json={"model": "bert", "input": texts}).json()

    long = embed("a" * 9000)
    assert long["notices"][0]["message"].startswith("left out the end of 1 of the texts")
    # Each letter is a token, so with its two special tokens this just fits.
    fitting = embed("a" * (long["prompt_eval_count"] - 2))
    assert fitting["prompt_eval_count"] == long["prompt_eval_count"] and "notices" not in fitting


def test_a_reply_has_few_and_mostly_none(server):
    assert not hasattr(server.chat("llama", HELLO), "notices")
    parts = [{"type": f"kind{number}"} for number in range(100)]
    notices = server.chat("llama", asking(*parts)).notices
    assert len(notices) == 9 and "more than is listed" in notices[-1]["message"]


def test_a_clip_whose_sound_is_not_heard(server, models, tmp_path):
    images = [noise(0), noise(1)]
    assert not hasattr(server.chat("qwen3-vl", asking(video(clip(images)))), "notices")
    (tmp_path / "a.mp4").write_bytes(talk := clip(images, setup=with_sound(1)))
    # No speech model is in these folders.
    with Server("-m", models / "qwen3-vl", HF_HOME=tmp_path) as deaf:
        (notice,) = deaf.chat("qwen3-vl", asking("Look", video(talk))).notices
    assert notice["message"].startswith(NO_SOUND) and notice["param"] == "messages[0].content[1]"

    flags = "--video", tmp_path / "a.mp4", "-n", 1, "--json"
    ran = mlxserve("run", models / "qwen3-vl", "Why?", *flags, HF_HOME=tmp_path)
    assert f"Warning: --video {tmp_path / 'a.mp4'}: {NO_SOUND}" in ran.stderr
    assert json.loads(ran.stdout)["notices"][0]["message"] == notice["message"]


def test_further_pictures_and_video_tracks_in_a_file(server):
    def second_camera(container, _):
        stream = container.add_stream("mpeg4", rate=2, width=48, height=32)
        container.mux([*stream.encode(av.VideoFrame.from_image(noise(1))), *stream.encode()])

    burst = media.encoded(noise(0), "HEIF", save_all=True, append_images=[noise(1)])
    parts = media.picture(burst), video(clip([noise(0)], setup=second_camera))
    first, second = server.chat("qwen3-vl", asking(*parts)).notices
    assert "of the 2 images" in first["message"] and "of the 2 video tracks" in second["message"]


def test_a_transcription_has_them_in_every_format(server):
    create = server.client.audio.transcriptions.with_raw_response.create
    options = {"model": "voxtral", "file": recording(chirps(1))[:9001], "keywords": ["MLX"]}
    notices = create(**options).parse().notices
    assert [notice["param"] for notice in notices] == ["keywords", "file"]
    assert list(create(**options, stream=True).parse())[-1].notices == notices
    assert json.loads(create(**options, response_format="srt").headers["x-notices"]) == notices
    with connect(server, "voxtral") as socket:
        socket.update(transcription={"keywords": ["MLX"]})
        assert socket.until("session.updated")["notices"] == notices[:1]


def test_transcribe_names_the_file_and_the_flag(models, tmp_path):
    (tmp_path / "cut.wav").write_bytes(recording(chirps(1))[:9001])
    (tmp_path / "two.mkv").write_bytes(with_tracks((chirps(1), "eng", 0), (chirps(1), "ger", 0)))
    files = tmp_path / "cut.wav", tmp_path / "two.mkv"
    ran = mlxserve("transcribe", "-m", models / "parakeet", "--languages", "en,de", *files)
    assert ran.returncode == 0 and "left out --languages" in ran.stderr
    assert ran.stderr.count("truncated") == ran.stderr.count("cut.wav: the file is truncated") == 1
    assert "two.mkv: left out audio track 2 (ger)" in ran.stderr and "with --track" in ran.stderr
