"""whisper-tiny, on real recordings."""

import itertools
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import openai
import pytest
from mlx.utils import tree_flatten
from mlx_audio.stt.utils import load_model

from tests.support.checkpoints import write_json
from tests.support.media import shared
from tests.support.server import COMMAND, Server, environment, eventually, mlxserve
from tests.support.speech import JFK, RATE, connect, plain, recording, samples_of

YOUNG_MAN = "he was not an ill disposed young man"


@pytest.fixture(scope="module")
def ears(whisper):
    with Server("-m", whisper) as server:
        yield server


@pytest.fixture
def jfk():
    return samples_of(shared("jfk.flac"))


def running(server):
    (model,) = server.models().values()
    return model["worker"]["running"]


def transcribe(server, file, **options):
    return server.client.audio.transcriptions.create(model="whisper-1", file=file, **options)


@pytest.mark.parametrize("format", ["json", "text", "srt", "vtt"])
def test_every_word_in_each_format(ears, format):
    reply = transcribe(ears, shared("jfk.flac"), response_format=format)
    text = reply.text if format == "json" else reply
    if format in ("srt", "vtt"):
        assert text.startswith("1\n00:00:00," if format == "srt" else "WEBVTT\n\n00:00:00.")
        text = " ".join(re.findall(r"--> .*\n(.*)", text))
    assert plain(text) == JFK


def test_words_are_timed_after_a_silence(ears, jfk):
    late = recording(np.concatenate([np.zeros(40 * RATE), jfk]), "ipod", "aac", 44100, (0, 1))
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    reply = transcribe(ears, late, **options, language="en-US", prompt="A speech.")
    assert plain(" ".join(each.word for each in reply.words)) == plain(reply.text) == JFK
    times = [time for each in reply.words for time in (each.start, each.end)]
    assert times == sorted(times)
    assert 39.5 < times[0] < 41 and 50 < times[-1] <= reply.duration == pytest.approx(51, abs=0.1)
    assert (reply.language, reply.words[4].end) == ("english", pytest.approx(42.3, abs=0.4))


def test_a_translation(ears):
    reply = ears.client.audio.translations.create(model="any", file=shared("librivox-0880.wav"))
    assert "young man" in plain(reply.text)
    assert ears.http.get("/props").json()["takes_token_ids"] is False


def test_silence_and_noise_are_no_words(ears):
    noise = np.random.default_rng(0).normal(0, 300, 5 * RATE)
    assert [transcribe(ears, recording(each)).text for each in (np.zeros(90 * RATE), noise)] == [
        "",
        "",
    ]


def test_quiet_speech_at_a_telephones_rate(ears, jfk):
    assert plain(transcribe(ears, recording(jfk / 300, rate=8000)).text) == JFK


def test_two_minutes_stream_lose_nothing_and_hold_nobody_up(ears, jfk):
    stream = transcribe(
        ears, recording(np.tile(jfk, 11), "flac", "flac"), stream=True, language="en"
    )
    events = [next(stream)]
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, stream)
        assert plain(transcribe(ears, shared("librivox-0880.wav")).text) == YOUNG_MAN
        assert not rest.done()
        *deltas, done = events + rest.result()
    assert len(deltas) > 3
    assert "".join(each.delta for each in deltas) == done.text
    assert plain(done.text) == " ".join([JFK] * 11)


def test_a_client_that_leaves_ends_its_transcription(ears, jfk):
    with transcribe(ears, recording(np.tile(jfk, 300)), stream=True):
        eventually(lambda: running(ears))
    eventually(lambda: not running(ears), seconds=20)
    assert ears.http.get("/props").json()["media"]["reserved_bytes"] == 0


@pytest.mark.parametrize("rate", [16000, 24000])
def test_two_sentences_committed_back_to_back(ears, rate):
    with connect(ears, rate=rate) as socket:
        socket.append(samples_of(shared("jfk.flac"), rate), 10**6)
        socket.commit()
        socket.append(samples_of(shared("librivox-0880.wav"), rate))
        socket.commit()
        # This is for what comes next, and must not reach what is committed.
        socket.update(transcription={"language": "ja"})
        assert list(map(plain, socket.finish())) == [JFK, YOUNG_MAN, ""]


def test_words_come_while_the_item_is_open(ears, jfk):
    with connect(ears) as socket:
        for piece in np.split(jfk, [8 * RATE]):
            socket.append(piece, 10**6)
            socket.update()
            socket.until("session.updated")
            eventually(lambda: running(ears))
            eventually(lambda: not running(ears))
        socket.update()
        socket.until("session.updated")
        assert plain("".join(each["delta"] for each in socket.of("delta"))).startswith("and so my")
        assert list(map(plain, socket.finish())) == [JFK]


def test_the_server_finds_the_turns(ears):
    said, pause = samples_of(shared("librivox-0880.wav")), np.zeros(2 * RATE, "<i2")
    with connect(ears, intent="transcription") as socket:
        socket.append(np.concatenate([pause, said, pause, said]))
        # In mid-turn, which must still end.
        socket.update(turn_detection={"prefix_padding_ms": 200})
        socket.append(pause)
        *turns, rest = map(plain, socket.finish())
    assert [bool(re.fullmatch("he was not .* young man", each)) for each in turns] == [True, True]
    assert rest == ""
    starts, stops = socket.of("speech_started"), socket.of("speech_stopped")
    assert [each["audio_start_ms"] for each in starts] == pytest.approx([1900, 6900], abs=400)
    assert [each["audio_end_ms"] for each in stops] == pytest.approx([5300, 10300], abs=400)
    ids = [
        [each["item_id"] for each in events] for events in (starts, stops, socket.of("committed"))
    ]
    assert all(first == second for first, second in itertools.pairwise(ids))


def test_the_shell_writes_files_and_goes_on_past_a_bad_one(whisper, tmp_path):
    files = [tmp_path / "absent.mp3", shared("librivox-0880.wav"), shared("flower.mp4")]
    command = ["transcribe", "-m", whisper, "--format", "json", "-o", tmp_path / "out"]
    result = mlxserve(*command, *files)
    assert (result.returncode, result.stdout) == (1, "")
    assert "absent.mp3: it cannot be read" in result.stderr
    written = {
        file.name: json.loads(file.read_text())["text"] for file in (tmp_path / "out").iterdir()
    }
    assert {name: plain(text) for name, text in written.items()} == {
        "librivox-0880.json": YOUNG_MAN,
        "flower.json": "",
    }
    assert "would be overwritten" in mlxserve(*command, *files).stderr


def test_the_shell_hears_standard_input_with_an_mlx_conversion(whisper, tmp_path):
    """As mlx-whisper converts one: OpenAI's names, 8 bits, `weights.npz` and no tokenizer."""
    model = load_model(whisper)
    nn.quantize(model, bits=8)
    mx.savez(str(tmp_path / "weights.npz"), **dict(tree_flatten(model.parameters())))
    quantization = {"bits": 8, "group_size": 64}
    write_json(tmp_path / "config.json", **vars(model.dims), quantization=quantization)
    refused = mlxserve("transcribe", "-m", tmp_path, "-")
    assert "tokenizer.json: is missing" in refused.stderr
    assert "openai/whisper-tiny" in refused.stderr
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(whisper / name)
    sound = samples_of(shared("librivox-0880.wav")).tobytes()
    command = [COMMAND, "transcribe", "-m", tmp_path, "-"]
    result = subprocess.run(
        command, input=sound, capture_output=True, env=environment(), check=True
    )
    assert plain(result.stdout.decode()) == YOUNG_MAN


def test_an_unknown_language(ears):
    with pytest.raises(openai.BadRequestError, match="'yue'"):
        transcribe(ears, recording(np.zeros(99)), language="yue")
