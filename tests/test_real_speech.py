"""Real weights: whisper-tiny, on speech from espeak-ng."""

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
from tests.support.media import clip, noise, with_sound
from tests.support.server import COMMAND, Server, environment, eventually, mlxserve
from tests.support.speech import (
    PARAGRAPH,
    RATE,
    SENTENCE,
    connect,
    plain,
    recording,
    spoken,
    with_tracks,
)

PARAGRAPH_WORDS, SENTENCE_WORDS = plain(PARAGRAPH), plain(SENTENCE)
GERMAN = "Guten Morgen. Wir sprechen heute über das Wetter in Deutschland."


@pytest.fixture(scope="module")
def whisper_server(whisper):
    with Server("-m", whisper) as server:
        yield server


@pytest.fixture
def paragraph():
    return spoken(PARAGRAPH)


def last_sound(samples):
    """When the voice ends, in seconds. espeak-ng adds silence after it."""
    return np.flatnonzero(np.abs(samples) > 100)[-1] / RATE


def running(server):
    """How many transcriptions the only model has in progress."""
    (model,) = server.models().values()
    return model["worker"]["running"]


def transcribe(server, file, **options):
    return server.client.audio.transcriptions.create(model="whisper-1", file=file, **options)


@pytest.mark.parametrize("format", ["json", "text", "srt", "vtt"])
def test_every_word_in_each_format(whisper_server, paragraph, format):
    stereo = recording(paragraph, "flac", "flac", 44100, (1, 1))
    reply = transcribe(whisper_server, stereo, response_format=format)
    text = reply.text if format == "json" else reply
    if format in ("srt", "vtt"):
        assert text.startswith("1\n00:00:00," if format == "srt" else "WEBVTT\n\n00:00:00.")
        text = " ".join(re.findall(r"--> .*\n(.*\n.*)", text))
    assert plain(text) == PARAGRAPH_WORDS


def test_words_are_timed_after_a_silence(whisper_server, paragraph):
    onset = 40.3
    late = recording(
        np.concatenate([np.zeros(round(onset * RATE)), paragraph]), "ipod", "aac", 44100, (0, 1)
    )
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    reply = transcribe(whisper_server, late, **options, language="en-US", prompt="A speech.")
    assert (
        plain(" ".join(word.word for word in reply.words)) == plain(reply.text) == PARAGRAPH_WORDS
    )
    times = [time for word in reply.words for time in (word.start, word.end)]
    assert times == sorted(times)
    end = onset + len(paragraph) / RATE
    assert 39.5 < times[0] < 41
    assert end - 1 < times[-1] <= reply.duration == pytest.approx(end, abs=0.1)
    assert reply.language == "english"
    first_sentence = PARAGRAPH[: PARAGRAPH.index(".") + 1]
    last_word = reply.words[len(first_sentence.split()) - 1]
    assert last_word.end == pytest.approx(onset + last_sound(spoken(first_sentence)), abs=0.4)


def test_subtitles_keep_a_videos_clock_and_start_at_words(whisper_server, paragraph):
    late = clip([noise(0)] * 12, format="matroska", setup=with_sound(0, paragraph, start=5))
    verbose = transcribe(whisper_server, late, response_format="verbose_json", include=["words"])
    words = [word for segment in verbose.segments for word in segment.words]
    assert words[0]["start"] == pytest.approx(5, abs=0.3)
    assert words[-1]["end"] == pytest.approx(5 + last_sound(paragraph), abs=0.4)
    subtitles = transcribe(whisper_server, late, response_format="srt")
    assert whisper_server.http.post("/v1/audio/subtitles", json=verbose.to_dict()).text == subtitles
    cues = re.findall(r"00:00:(\S+) --> .*\n(\S+)", subtitles)
    assert len(cues) > 1
    timed = {(f"{word['start']:06.3f}".replace(".", ","), word["word"]) for word in words}
    assert set(cues) <= timed
    assert max(map(len, subtitles.splitlines())) <= 42


def test_each_language_is_transcribed_in_itself(whisper_server):
    parts = [spoken(SENTENCE), np.zeros(25 * RATE), spoken(GERMAN, voice="de")]
    reply = transcribe(whisper_server, recording(np.concatenate(parts)))
    assert plain(reply.text).startswith(f"{SENTENCE_WORDS} guten morgen")
    assert "sprechen heute über" in reply.text
    assert [language.code for language in reply.languages] == ["en", "de"]


def test_languages_limit_what_is_detected(whisper_server):
    file = recording(spoken(GERMAN, voice="de"))
    *_, done = transcribe(whisper_server, file, languages=["nl", "fr"], stream=True)
    assert [language.code for language in done.languages] == ["nl"]
    with pytest.raises(openai.BadRequestError, match="`languages` names 'xx'"):
        transcribe(whisper_server, file, languages=["de", "xx"])


def test_keywords_decide_a_spelling_in_a_file_and_live(whisper_server):
    # Without the hint, whisper-tiny writes "Smith".
    samples, keywords = spoken("Please welcome Katherine Smith."), ["Kathryn Smyth"]
    assert keywords[0] in transcribe(whisper_server, recording(samples), keywords=keywords).text
    with connect(whisper_server) as socket:
        socket.update(transcription={"language": "ja"})
        socket.update(transcription={"keywords": keywords, "languages": ["en", "de"]})
        socket.append(samples, 10**6)
        assert keywords[0] in socket.finish()[0]
    assert socket.of("completed")[0]["languages"] == [{"code": "en"}]


def test_hints_that_are_too_long_are_reported(whisper_server):
    (notice,) = transcribe(whisper_server, recording(np.zeros(99)), prompt="word " * 300).notices
    assert notice["message"].startswith("left out the start of `prompt`")


def test_speech_beside_a_silent_track(whisper_server):
    speech = spoken(SENTENCE)
    file = with_tracks((np.zeros_like(speech), None, 0), (speech, None, 0))
    assert plain(transcribe(whisper_server, file).text) == SENTENCE_WORDS
    assert transcribe(whisper_server, file, extra_body={"track": 1}).text == ""


def test_a_translation(whisper_server):
    reply = whisper_server.client.audio.translations.create(
        model="any", file=recording(spoken(SENTENCE))
    )
    assert "what you think" in plain(reply.text)
    assert whisper_server.http.get("/props").json()["takes_token_ids"] is False


def test_silence_and_noise_are_no_words(whisper_server):
    hiss = np.random.default_rng(0).normal(0, 300, 5 * RATE)
    assert transcribe(whisper_server, recording(np.zeros(90 * RATE))).text == ""
    quiet, loud = (transcribe(whisper_server, recording(hiss * gain)) for gain in (1, 10))
    assert quiet.text == loud.text == "" and not hasattr(quiet, "notices")
    assert loud.notices[0]["message"].startswith("left out 5 s of sound: no speech was detected")


def test_quiet_speech_at_a_telephones_rate(whisper_server):
    # At 8 kHz, whisper-tiny mishears the other sentences from this voice.
    sentence = "Please let us know if you have any questions."
    reply = transcribe(whisper_server, recording(spoken(sentence) / 300, rate=8000))
    assert plain(reply.text) == plain(sentence)


def test_a_long_recording_streams_whole_and_blocks_no_other_request(whisper_server, paragraph):
    stream = transcribe(
        whisper_server,
        recording(np.tile(paragraph, 11), "flac", "flac"),
        stream=True,
        language="en",
    )
    events = [next(stream)]
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, stream)
        assert plain(transcribe(whisper_server, recording(spoken(SENTENCE))).text) == SENTENCE_WORDS
        assert not rest.done()
        *deltas, done = events + rest.result()
    assert len(deltas) > 3
    assert "".join(event.delta for event in deltas) == done.text
    assert plain(done.text) == " ".join([PARAGRAPH_WORDS] * 11)


def test_a_client_that_leaves_ends_its_transcription(whisper_server, paragraph):
    with transcribe(whisper_server, recording(np.tile(paragraph, 300)), stream=True):
        eventually(lambda: running(whisper_server))
    eventually(lambda: not running(whisper_server), seconds=20)
    assert whisper_server.http.get("/props").json()["media"]["reserved_bytes"] == 0


@pytest.mark.parametrize("rate", [16000, 24000])
def test_two_sentences_committed_back_to_back(whisper_server, rate):
    with connect(whisper_server, rate=rate) as socket:
        socket.append(spoken(PARAGRAPH, rate), 10**6)
        socket.commit()
        socket.append(spoken(SENTENCE, rate))
        socket.commit()
        # The new language must apply only to later sound, not to what is committed.
        socket.update(transcription={"language": "ja"})
        assert list(map(plain, socket.finish())) == [PARAGRAPH_WORDS, SENTENCE_WORDS, ""]


def test_deltas_arrive_before_the_commit(whisper_server, paragraph):
    with connect(whisper_server) as socket:
        for piece in np.split(paragraph, [8 * RATE]):
            socket.append(piece, 10**6)
            socket.update()
            socket.until("session.updated")
            eventually(lambda: running(whisper_server))
            eventually(lambda: not running(whisper_server))
        socket.update()
        socket.until("session.updated")
        so_far = "".join(event["delta"] for event in socket.of("delta"))
        assert plain(so_far).startswith("welcome to the")
        assert list(map(plain, socket.finish())) == [PARAGRAPH_WORDS]


def test_server_vad_finds_the_turns(whisper_server):
    sentence, pause = spoken(SENTENCE), np.zeros(2 * RATE, "<i2")
    sentence = sentence[: round(last_sound(sentence) * RATE)]
    with connect(whisper_server, intent="transcription") as socket:
        socket.append(np.concatenate([pause, sentence, pause, sentence]))
        # An update in mid-turn must not keep that turn from ending.
        socket.update(turn_detection={"prefix_padding_ms": 200})
        socket.append(pause)
        *turns, rest = map(plain, socket.finish())
    assert turns == [SENTENCE_WORDS] * 2
    assert rest == ""
    starts, stops = socket.of("speech_started"), socket.of("speech_stopped")
    # A turn starts 300 ms before the voice, and ends 500 ms after it.
    onsets = 1000 * np.array([2, 4 + len(sentence) / RATE])
    ends = onsets + 1000 * len(sentence) / RATE
    assert [event["audio_start_ms"] for event in starts] == pytest.approx(onsets - 300, abs=400)
    assert [event["audio_end_ms"] for event in stops] == pytest.approx(ends + 500, abs=400)
    ids = [
        [event["item_id"] for event in events] for events in (starts, stops, socket.of("committed"))
    ]
    assert all(first == second for first, second in itertools.pairwise(ids))


def test_the_command_writes_files_and_goes_on_past_a_bad_one(whisper, tmp_path):
    files = [tmp_path / name for name in ("absent.mp3", "sentence.wav", "wordless.mp4")]
    files[1].write_bytes(recording(spoken(SENTENCE)))
    hiss = np.random.default_rng(0).normal(0, 300, RATE).astype("<i2")
    files[2].write_bytes(clip([noise(0), noise(1)], setup=with_sound(1, hiss)))
    command = ["transcribe", "-m", whisper, "--format", "json", "-o", tmp_path / "out"]
    result = mlxserve(*command, *files)
    assert (result.returncode, result.stdout) == (1, "")
    assert "absent.mp3: it cannot be read" in result.stderr
    written = {
        file.name: json.loads(file.read_text())["text"] for file in (tmp_path / "out").iterdir()
    }
    assert {name: plain(text) for name, text in written.items()} == {
        "sentence.json": SENTENCE_WORDS,
        "wordless.json": "",
    }
    assert "would be overwritten" in mlxserve(*command, *files).stderr


def test_the_command_reads_standard_input_with_an_mlx_conversion(whisper, tmp_path):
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
    sound = spoken(SENTENCE).tobytes()
    command = [COMMAND, "transcribe", "-m", tmp_path, "-"]
    result = subprocess.run(
        command, input=sound, capture_output=True, env=environment(), check=True
    )
    assert plain(result.stdout.decode()) == SENTENCE_WORDS


def test_an_unknown_language(whisper_server):
    with pytest.raises(openai.BadRequestError, match="'yue'"):
        transcribe(whisper_server, recording(np.zeros(99)), language="yue")
