"""Text to speech, through the server and the command, held against mlx-audio's own `generate`."""

import base64
import importlib.util
import io
import json
import os
import shutil
import signal
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import numpy as np
import openai
import pytest

from mlxserve.hub.catalog.catalog import scan
from tests.support import checkpoints, tts
from tests.support.hub import WEIGHTS, Hub, User, assert_fails, write
from tests.support.server import Server, eventually, mlxserve

RATE = 24_000
# The brackets make it load from a folder of links, which is gone when its voices are read.
POCKET = "pocket [tiny]"
SENTENCES = ["Hello there, dear everybody.", "Goodbye everybody, again!"]
# Hours of sound, which no test waits for.
ENDLESS = "Here is one more sentence. " * 1800


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    tts.build_pocket(folder / "pocket").rename(folder / POCKET)
    tts.build_qwen3(folder / "qwen3")
    shutil.rmtree(checkpoints.copy(folder / "qwen3", folder / "no-codec") / "speech_tokenizer")
    voices = {f"voices/{name}.safetensors": WEIGHTS for name in ("af_heart", "am_onyx", "ef_dora")}
    files = {"config.json": json.dumps(tts.KOKORO).encode(), "kokoro-v1_0.safetensors": WEIGHTS}
    write(folder / "kokoro", files | voices)
    return folder


@pytest.fixture(scope="module")
def speaker(folder):
    with Server("--models-dir", folder, "--alias", "pocket=pocket [tiny]") as server:
        yield server


def say(server, text="Hi.", model="qwen3", voice="alloy", seed=7, format="pcm", **options):
    return server.client.audio.speech.create(
        model=model,
        input=text,
        voice=voice,
        response_format=format,
        extra_body={"seed": seed},
        **options,
    )


def samples(response):
    return np.frombuffer(response.content, "<i2")


def streaming(server, text, model="qwen3", **options):
    body = {"model": model, "input": text, "response_format": "pcm"} | options
    return server.http.stream("POST", "/v1/audio/speech", json=body)


def assert_same_sound(ours, theirs):
    assert len(ours) == len(theirs)
    assert np.abs(ours.astype(int) - theirs).max() <= 1 < theirs.std() / 10


def test_pocket_tts_says_what_the_library_does(speaker, folder, tmp_path):
    copy = shutil.copytree(folder / POCKET, tmp_path / "pocket")
    ours = samples(say(speaker, model="pocket", voice="Marius"))
    assert_same_sound(ours, tts.reference(copy, "Hi.", 7, voice="marius"))
    assert not np.array_equal(ours, samples(say(speaker, model="pocket")))
    # The voice's prompt is cached by now.
    assert np.array_equal(ours, samples(say(speaker, model="pocket", voice="marius")))


def test_qwen3_says_each_sentence_as_the_library_does(speaker, folder):
    ours = say(speaker, " ".join(SENTENCES), voice={"id": "Vivian"}, instructions="Whisper.")
    options = {"voice": "vivian", "instruct": "Whisper."}
    theirs = [tts.reference(folder / "qwen3", text, 7, **options) for text in SENTENCES]
    assert_same_sound(samples(ours), np.concatenate(theirs))


def test_only_a_seed_repeats_a_sound(speaker):
    sounds = [say(speaker, seed=seed).content for seed in (-1, None, -1, None, 2)]
    assert sounds[0] == sounds[2]
    assert len(set(sounds)) == 4


@pytest.mark.parametrize(
    ("format", "codec", "media_type"),
    [
        (openai.omit, "mp3", "audio/mpeg"),
        ("opus", "opus", "audio/ogg"),
        ("aac", "aac", "audio/aac"),
        ("flac", "flac", "audio/flac"),
        ("wav", "pcm_s16le", "audio/wav"),
    ],
)
def test_each_format_holds_the_speech(speaker, format, codec, media_type):
    plain, encoded = say(speaker), say(speaker, format=format)
    assert encoded.response.headers["content-type"] == media_type
    with av.open(io.BytesIO(encoded.content)) as container:
        assert container.streams.audio[0].codec.canonical_name == codec
        frames = list(container.decode(audio=0))
    # A lossy codec pads both ends.
    seconds = sum(frame.samples / frame.rate for frame in frames)
    assert 0 <= round(seconds - len(samples(plain)) / RATE, 6) < 0.1
    if format in ("flac", "wav"):
        assert b"".join(frame.to_ndarray().tobytes() for frame in frames) == plain.content
    if format == "wav":
        assert encoded.content[44:] == plain.content


def test_speed_changes_the_length(speaker):
    normal, fast = (len(say(speaker, speed=speed).content) for speed in (1, 2))
    assert fast == pytest.approx(normal / 2, rel=0.1)


def test_events_carry_the_same_bytes_in_pieces(speaker):
    lines = say(speaker, stream_format="sse").text.removesuffix("data: [DONE]\n\n").split("\n\n")
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines if line)
    assert [delta["type"] for delta in deltas] == ["speech.audio.delta"] * 3
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == say(speaker).content
    usage = {"input_tokens": 3, "output_tokens": 14, "total_tokens": 17}
    assert done == {"type": "speech.audio.done", "usage": usage}


def test_clients_take_turns_and_do_not_change_each_others_sound(speaker):
    text = " ".join(SENTENCES)
    alone = say(speaker, text).content
    with streaming(speaker, ENDLESS) as endless, ThreadPoolExecutor() as pool:
        sound = endless.iter_bytes()
        next(sound)
        crowded = pool.submit(say, speaker, text)
        while not crowded.done():
            next(sound)
    assert crowded.result().content == alone


def test_a_client_that_leaves_stops_its_sentence(speaker):
    # One sentence of 1,900 frames.
    with streaming(speaker, "a " * 150, "pocket") as response:
        next(response.iter_bytes())
    eventually(lambda: speaker.worker(POCKET)["running"] == 0)
    assert 0 < speaker.worker(POCKET)["generated_tokens"] < 1000


def test_the_models_and_their_voices_are_listed(speaker, folder):
    listed = speaker.models()["qwen3"]
    assert listed["task"] == "tts"
    assert listed["architecture"] == {"input_modalities": ["text"], "output_modalities": ["audio"]}
    weights = (folder / "qwen3").rglob("*.safetensors")
    assert listed["size_bytes"] == sum(file.stat().st_size for file in weights)
    assert speaker.http.get("/v1/audio/voices?model=qwen3").json()["voices"] == [
        {"id": "ryan", "name": "ryan", "model": "qwen3", "default": True},
        {"id": "vivian", "name": "vivian", "model": "qwen3", "default": False},
    ]
    everyone = speaker.http.get("/v1/audio/voices").json()["voices"]
    assert {voice["id"] for voice in everyone if voice["default"]} == {"af_heart", "alba", "ryan"}
    assert say(speaker, voice="alloy").content == say(speaker, voice="ryan").content
    assert say(speaker, voice="ash").content == say(speaker, voice="vivian").content
    assert speaker.http.get("/health?probe=1&model=qwen3").json()["probed"] == ["qwen3"]


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        ({"input": " \n"}, "input", "is empty"),
        ({"input": "a" * 50_001}, "input", "the limit is 50000"),
        ({"speed": 5}, "speed", "<= 4"),
        ({"response_format": "midi"}, "response_format", "midi"),
        ({"voice": "nobody"}, "voice", "alba, marius"),
        ({"voice": "../embeddings/alba"}, "voice", "alba, marius"),
        ({"voice": "{folder}/pocket [tiny]/embeddings/alba.safetensors"}, "voice", "alba, marius"),
        ({"voice": "{url}/health"}, "voice", "alba, marius"),
    ],
)
def test_a_bad_request_is_refused_by_name(speaker, folder, change, field, cause):
    body = {"model": "pocket", "input": "Hi.", "voice": "alba"} | change
    body["voice"] = body["voice"].format(folder=folder, url=speaker.url)
    response = speaker.http.post("/v1/audio/speech", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field
    assert cause in response.json()["error"]["message"]


def test_what_cannot_be_spoken_is_left_out_with_a_notice(speaker):
    emoji = say(speaker, "... 🙂", "pocket")
    assert emoji.content == bytes(RATE // 5)
    hinted = say(speaker, model="pocket", instructions="Whisper.")
    assert hinted.content == say(speaker, model="pocket").content
    assert "it holds no words" in emoji.response.headers["x-notices"]
    assert "`instructions`: this model takes none" in hinted.response.headers["x-notices"]


def test_a_model_that_cannot_speak_says_why(speaker):
    with pytest.raises(openai.BadRequestError, match="use /v1/audio/speech"):
        speaker.chat("qwen3")
    with pytest.raises(openai.InternalServerError, match=r"speech_tokenizer/model\.safetensors"):
        say(speaker, model="no-codec")
    with pytest.raises(openai.NotFoundError, match="tts-1 could be kokoro or"):
        say(speaker, model="tts-1")


@pytest.mark.skipif(bool(importlib.util.find_spec("misaki")), reason="misaki is installed")
def test_kokoro_names_the_packages_that_a_voice_needs(speaker):
    with pytest.raises(openai.BadRequestError, match=r"am_onyx needs .* misaki, .*en_core_web_sm"):
        say(speaker, model="kokoro", voice="onyx")
    with pytest.raises(openai.BadRequestError, match=r"misaki, phonemizer-fork, espeakng-loader$"):
        say(speaker, model="kokoro", voice="ef_dora")


def test_the_command_writes_what_the_server_says(speaker, folder, tmp_path):
    flags = "speak", "-m", folder / "qwen3", "-o", tmp_path / "hello.WAV"
    result = mlxserve(*flags, "--seed", 7, "--voice", "vivian", stdin="\ufeffHello\r\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert_fails(mlxserve(*flags, stdin=""), "the text is empty")
    assert [file.name for file in tmp_path.iterdir()] == ["hello.WAV"]
    expected = say(speaker, "Hello", voice="vivian").content
    with wave.open(str(tmp_path / "hello.WAV")) as file:
        assert (file.getframerate(), file.getnframes()) == (RATE, len(expected) // 2)
        assert file.readframes(file.getnframes()) == expected
    assert mlxserve(*flags[:3], "--list-voices").stdout == "ryan\nvivian\n"


def test_pull_fetches_the_voices_and_the_codec(folder, tmp_path):
    def contents(checkpoint):
        files = filter(Path.is_file, checkpoint.rglob("*"))
        return {str(file.relative_to(checkpoint)): file.read_bytes() for file in files}

    needed = {f"org/{name[:6]}": contents(folder / name) for name in ("kokoro", POCKET, "qwen3")}
    unused = dict.fromkeys(["voices/af_heart.pt", "samples/a.wav", "kokoro-v1_0.pth"], b"unused")
    with Hub() as hub:
        hub.repositories = {name: files | unused for name, files in needed.items()}
        user = User(tmp_path, HF_ENDPOINT=hub.url)
        assert user("pull", *needed).returncode == 0
    entries = scan([user.cache]).entries
    assert {entry.id: contents(entry.path) for entry in entries if entry.task == "tts"} == needed


def test_a_crash_cuts_the_stream(speaker):
    with streaming(speaker, ENDLESS) as response:
        sound = response.iter_bytes()
        next(sound)
        os.kill(speaker.worker("qwen3")["pid"], signal.SIGKILL)
        with pytest.raises(httpx.RemoteProtocolError):
            list(sound)
