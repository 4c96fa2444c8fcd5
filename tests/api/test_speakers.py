"""Who spoke, through the server: real Whisper on a call, and a random diarization model."""

import base64
import io
import re

import av
import numpy as np
import openai
import pytest

from tests.support import diarization
from tests.support.server import Server, mlxserve
from tests.support.speech import RATE, SENTENCE, chirps, plain, recording, spoken, with_tracks

REPLY = "Please let us know if you have any questions."
LAST = "Today we are going to talk about computers."


@pytest.fixture(scope="module")
def call():
    """Two channels. The second person begins in the middle of the first one's sentence."""
    channels = np.zeros((2, 10 * RATE), "<i2")
    for channel, start, text, voice in [
        (0, 0, SENTENCE, "en-us"),
        (1, 1, REPLY, "en-gb"),
        (0, 6, LAST, "en-us"),
    ]:
        samples = spoken(text, voice=voice)
        channels[channel, start * RATE :][: len(samples)] = samples
    return channels


def stereo(channels):
    frame = av.AudioFrame.from_ndarray(channels, format="s16p", layout="stereo")
    frame.sample_rate, frame.pts = RATE, 0
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="wav") as container:
        stream = container.add_stream("pcm_s16le", rate=44100, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@pytest.fixture(scope="module")
def folder(whisper, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speakers")
    (folder / "whisper").symlink_to(whisper)
    (folder / "voxtral").symlink_to(models / "voxtral")
    diarization.build(folder / "sortformer")
    return folder


@pytest.fixture(scope="module")
def listener(folder):
    with Server("--models-dir", folder) as server:
        yield server


def transcribe(server, file, model="whisper", response_format="diarized_json", **options):
    create = server.client.audio.transcriptions.create
    return create(model=model, file=file, response_format=response_format, **options)


def test_a_calls_channels_separate_people_who_talk_at_once(listener, call):
    *events, done = transcribe(listener, stereo(call), stream=True, chunking_strategy="auto")
    deltas, segments = events[::2], events[1::2]
    assert [(each.speaker, round(each.start), plain(each.text)) for each in segments] == [
        ("A", 0, plain(SENTENCE)),
        ("B", 1, plain(REPLY)),
        ("A", 6, plain(LAST)),
    ]
    assert [delta.segment_id for delta in deltas] == [segment.id for segment in segments]
    assert "".join(delta.delta for delta in deltas) == done.text

    body = {"segments": [segment.to_dict() for segment in segments], "response_format": "vtt"}
    cues = listener.http.post("/v1/audio/subtitles", json=body).text
    assert re.findall(r"<v (\w)>(\w): ", cues) == [("A", "A"), ("B", "B"), ("A", "A")]


def test_the_command_names_each_tracks_speaker(listener, folder, call, tmp_path):
    file = tmp_path / "call.mkv"
    file.write_bytes(with_tracks((call[0, : 4 * RATE], None, 0), (call[1, RATE:], None, 1)))
    names = ["--speaker", "Ann", "--speaker", "Bob"]
    result = mlxserve("transcribe", "-m", folder / "whisper", file, *names)
    paragraphs = [paragraph.split(": ") for paragraph in result.stdout.split("\n\n")]
    assert [(name, plain(text)) for name, text in paragraphs] == [
        ("Ann", plain(SENTENCE)),
        ("Bob", plain(REPLY)),
    ]


def test_a_model_labels_the_same_words_and_is_managed_like_any_other(listener):
    file = recording(spoken(SENTENCE), channels=(1, 1))
    reply = transcribe(listener, file)
    assert isinstance(reply, openai.types.audio.TranscriptionDiarized)
    assert plain(" ".join(each.text for each in reply.segments)) == plain(SENTENCE)
    assert (reply.segments[0].speaker, reply.task) == ("A", "transcribe")

    listed = listener.models()["sortformer"]
    assert (listed["task"], listed["status"]["value"]) == ("diarization", "loaded")
    assert listener.http.get("/health?probe=1&model=sortformer").json()["probed"] == ["sortformer"]
    listener.http.post("/models/unload", json={"model": "sortformer"}).raise_for_status()
    assert listener.models()["sortformer"]["status"]["value"] == "unloaded"
    with pytest.raises(openai.BadRequestError, match="is a diarization model: name a speech model"):
        transcribe(listener, file, model="sortformer")


def test_a_known_voice_gets_its_name(listener):
    """The sample is the recording itself. Voxtral times no words, so its text is cut at turns."""
    file = recording(chirps(2))
    sample = f"data:audio/wav;base64,{base64.b64encode(file).decode()}"
    options = {"known_speaker_names": ["Ann"], "known_speaker_references": [sample]}
    reply = transcribe(listener, file, "voxtral", **options)
    assert "Ann" in {segment.speaker for segment in reply.segments}
    assert reply.text.split() == transcribe(listener, file, "voxtral", "json").text.split()
    assert all(0 <= segment.start <= segment.end <= 2 for segment in reply.segments)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"known_speaker_names": ["Ann"], "response_format": "json"}, "known_speaker_names"),
        ({"known_speaker_names": ["Ann", "Ann "]}, "known_speaker_names"),
        ({"known_speaker_references": ["data:,x"]}, "known_speaker_references"),
        (
            {
                "known_speaker_names": ["Ann"],
                "known_speaker_references": ["data:audio/wav;base64,AAAA"],
            },
            "known_speaker_references[0]",
        ),
        ({"diarization_model": "whisper"}, "diarization_model"),
    ],
)
def test_bad_fields_are_refused_by_name(listener, fields, param):
    form = {"model": "voxtral", "response_format": "diarized_json"} | fields
    reply = listener.http.post(
        "/v1/audio/transcriptions", data=form, files={"file": recording(chirps(1))}
    )
    assert (reply.is_client_error, reply.json()["error"]["param"]) == (True, param)
