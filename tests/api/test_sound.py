"""Audio in chat, and the audio routes' refusals, on tiny checkpoints."""

import base64
import json

import mlx.core as mx
import numpy as np
import openai
import pytest

from tests.support import checkpoints, reference, vision
from tests.support.media import asking, clip, noise, part, picture, video, with_sound
from tests.support.server import Server, mlxserve
from tests.support.speech import chirps, recording

AUDIO_MODEL = "gemma4-vl"


def sound(samples, **options):
    data = base64.b64encode(recording(samples)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}} | options


def scored(server, messages):
    """Return a reply, and each of its tokens with its log-probability."""
    bytes_only = {str(token): -100 for token in range(256, 266)}
    reply = server.chat(AUDIO_MODEL, messages, logprobs=True, logit_bias=bytes_only, seed=1)
    return reply, [(entry.bytes[0], entry.logprob) for entry in reply.choices[0].logprobs.content]


def rendered(server, messages, model=AUDIO_MODEL):
    return server.http.post("/apply-template", json={"model": model, "messages": messages}).json()[
        "prompt"
    ]


def test_a_sound_among_pictures_and_text_agrees_with_mlx_vlm(server, models):
    messages = asking("Hear ", sound(chirps(1.3)), " and see ", picture(noise(0)), "Alike?")
    text = rendered(server, messages)
    assert "Hear <sound> and see <soft>Alike?" in text
    with server.endless(AUDIO_MODEL):
        reply, generated = scored(server, messages)

    def error(samples):
        heard = [samples.astype(np.float32) / 32768]
        tokens = [token for token, _ in generated]
        prompt, expected = vision.logprobs(
            models / AUDIO_MODEL, text, tokens, [noise(0)], sounds=heard
        )
        assert len(prompt) == reply.usage.prompt_tokens
        return reference.difference(expected, [[pair] for pair in generated])

    assert error(chirps(1.3)) < reference.TOLERANCE < error(chirps(1.3, seed=1)) / 10


def test_sound_past_thirty_seconds_is_split_and_not_dropped(server):
    long, short = (asking(part("audio", recording(chirps(seconds)))) for seconds in (61, 1))
    assert "<sound>" * 3 in rendered(server, long)
    counts = [
        server.chat(AUDIO_MODEL, messages, max_tokens=1).usage.prompt_tokens
        for messages in (long, short)
    ]
    assert counts[0] - counts[1] == pytest.approx(60 * 25, abs=6)


def test_the_same_uuid_with_other_bytes_never_gets_the_old_answer(server):
    def ask(seed, **options):
        return scored(
            server, asking(sound(chirps(1, seed), **options), "What is this sound, then?")
        )

    (_, first), (again, same), (_, other) = ask(5, uuid="a"), ask(5, uuid="a"), ask(6, uuid="a")
    assert again.timings["prompt_n"] == 1
    assert same[0] == pytest.approx(first[0], abs=1e-4)
    assert other[0][1] != pytest.approx(first[0][1], abs=1e-3)
    assert ask(5, uuid="b")[0].timings["prompt_n"] > 25


def test_the_command_line_takes_audio_too(server, models, tmp_path):
    (tmp_path / "a.flac").write_bytes(recording(chirps(1), "flac", "flac"))
    flags = ["--audio", tmp_path / "a.flac", "-p", "Well?", "--temp", 0, "-n", 4, "--json"]
    printed = json.loads(mlxserve("run", "-m", models / AUDIO_MODEL, *flags).stdout)
    served = server.chat(AUDIO_MODEL, asking(sound(chirps(1)), "Well?"), temperature=0)
    assert printed["choices"][0]["message"]["content"] == served.choices[0].message.content
    assert printed["usage"]["prompt_tokens"] == served.usage.prompt_tokens


def test_audio_input_fails_closed(models, tmp_path):
    checkpoints.copy(models / AUDIO_MODEL, tmp_path / "whole")
    checkpoints.copy(models / AUDIO_MODEL, tmp_path / "no-config", audio_config=None)
    processor = (
        checkpoints.copy(models / AUDIO_MODEL, tmp_path / "no-processor") / "processor_config.json"
    )
    checkpoints.write_json(processor, feature_extractor=None)
    weights = mx.load(str(models / AUDIO_MODEL / "model.safetensors"))
    kept = {name: weight for name, weight in weights.items() if "audio" not in name}
    mx.save_safetensors(
        str(checkpoints.copy(models / AUDIO_MODEL, tmp_path / "no-tower") / "model.safetensors"),
        kept,
    )
    with Server("--models-dir", tmp_path) as server:
        for name, model in server.models().items():
            assert ("audio" in model["architecture"]["input_modalities"]) == (name == "whole")
            cause = "--video-dir-allowlist" if name == "whole" else "takes no sound"
            with pytest.raises(openai.BadRequestError, match=cause):
                server.chat(name, asking(part("audio", "/absent.wav")))


def test_a_clips_speech_follows_its_frames_and_every_dialect_agrees(models, tmp_path):
    video_file = clip([noise(seed) for seed in range(4)], setup=with_sound(2, chirps(2)))
    (tmp_path / "film.mp4").write_bytes(video_file)
    flags = ["-m", models / "gemma3-vl", "--video-transcriber", models / "voxtral"]
    run = mlxserve("run", *flags, "--video", tmp_path / "film.mp4", "-p", "Who?", "-n", 1, "--json")
    messages = asking(video(video_file), "Who?")
    with Server(*flags) as server:
        prompt = rendered(server, messages)
        counted = server.http.post("/v1/chat/completions/input_tokens", json={"messages": messages})
        served = server.chat("any", messages)
        assert "Speech" not in rendered(server, asking(video(clip([noise(0)]))))
        assert server.http.get("/props").json()["media"]["reserved_bytes"] == 0
    assert "<boi><boi><boi>\nSpeech:\n[0.0 to 2." in prompt
    assert "\n<boi>Who?" in prompt
    printed = json.loads(run.stdout)["usage"]["prompt_tokens"]
    assert printed == counted.json()["input_tokens"] == served.usage.prompt_tokens


def test_each_kind_of_model_names_its_own_route(server):
    assert server.models()["voxtral"]["architecture"]["input_modalities"] == ["audio"]
    with pytest.raises(openai.BadRequestError, match="use /v1/audio/transcriptions"):
        server.chat("voxtral")
    with pytest.raises(openai.BadRequestError, match="use /v1/chat/completions"):
        server.client.audio.transcriptions.create(model="llama", file=recording(chirps(1)))
    assert server.http.get("/props?model=llama").json()["takes_token_ids"] is True


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        (b"", {}, "`file`: it is empty"),
        (b"hello" * 99, {}, "not sound in a format"),
        (clip([noise(0)]), {}, "has no sound"),
        (None, {"language": "xx"}, "'xx'"),
        (None, {"temperature": "hot"}, "`temperature`"),
        (None, {"response_format": "docx"}, "docx"),
        (None, {"response_format": "srt", "stream": "true"}, "json or text"),
        (None, {"timestamp_granularities[]": "word"}, "verbose_json"),
        (None, {"include[]": "words"}, "verbose_json"),
        (None, {"include[]": "logprobs"}, "`include` is not supported"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_upload_gets_a_400_that_names_the_cause(server, content, fields, cause):
    files = {"file": ("a.wav", recording(chirps(1)) if content is None else content)}
    response = server.http.post(
        "/v1/audio/transcriptions", data={"model": "voxtral"} | fields, files=files
    )
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert server.http.get("/props").json()["media"]["reserved_bytes"] == 0


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("application/json", b"{}", "multipart/form-data"),
        ("multipart/form-data; boundary=b", b"nonsense", "cannot be read"),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n',
            "cut short",
        ),
    ],
)
def test_a_body_that_is_no_form(server, kind, body, cause):
    response = server.http.post(
        "/v1/audio/translations", content=body, headers={"content-type": kind}
    )
    assert cause in response.json()["error"]["message"]


def test_a_model_with_no_word_times_still_gives_subtitles(server):
    late = clip([noise(0)] * 12, format="matroska", setup=with_sound(1, chirps(1), start=5))
    transcribe = server.client.audio.transcriptions.create
    options = {"model": "voxtral", "file": late}
    reply = transcribe(**options, response_format="verbose_json", include=["words"])
    assert [segment.words for segment in reply.segments] == [[]]
    assert 4.9 < reply.segments[0].start < reply.segments[0].end <= reply.duration < 6.2
    assert transcribe(**options, response_format="srt").startswith("1\n00:00:0")
