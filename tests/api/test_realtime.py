"""/v1/realtime through the official client, on the tiny Voxtral."""

import os
import signal

import pytest

from tests.support.server import Server, eventually
from tests.support.speech import chirps, connect, recording

FIRST, SECOND = chirps(1, 1), chirps(0.7, 2)


def two_items(server, size):
    with connect(server, "voxtral") as socket:
        socket.append(FIRST, size)
        socket.commit()
        socket.commit()
        socket.append(SECOND, size)
        return socket, socket.finish()


def test_commits_back_to_back_however_the_bytes_are_cut(server):
    socket, texts = two_items(server, 10**6)
    assert [bool(text) for text in texts] == [True, False, True]
    assert two_items(server, 333)[1] == texts
    ids = [event["item_id"] for event in socket.of("completed")]
    committed = [(event["item_id"], event["previous_item_id"]) for event in socket.of("committed")]
    assert committed == [(ids[0], None), (ids[1], ids[0])]
    assert [event["usage"]["seconds"] for event in socket.of("completed")] == [1, 0, 0.7]
    for ending in ("item.added", "item.done"):
        assert [event["item"]["id"] for event in socket.of(ending)] == ids
    file = server.client.audio.transcriptions.create(model="voxtral", file=recording(FIRST))
    assert file.text == texts[0]


def test_text_comes_before_any_commit_and_a_clear_starts_afresh(server):
    with connect(server, "voxtral") as socket:
        socket.append(chirps(2, 9))
        dropped = socket.until("delta")["item_id"]
        socket.link.input_audio_buffer.clear()
        socket.until("cleared")
        socket.append(FIRST)
        assert socket.finish() == two_items(server, 999)[1][:1]
    assert socket.of("completed")[0]["item_id"] != dropped


def test_an_update_keeps_what_it_leaves_out(server):
    with connect(server, rate=None, intent="transcription") as socket:
        opening = socket.events[0]["session"]["audio"]["input"]
        assert (opening["format"]["rate"], opening["turn_detection"]["threshold"]) == (24000, 0.5)
        socket.update(
            transcription={"model": "voxtral"}, turn_detection={"silence_duration_ms": 900}
        )
        socket.until("session.updated")
        old_style = {"input_audio_format": "g711_ulaw"}
        socket.link.send({"type": "transcription_session.update", "session": old_style})
        settings = socket.until("session.updated")["session"]["audio"]["input"]
        assert settings["format"] == {"type": "audio/pcmu"}
        assert settings["transcription"]["model"] == "voxtral"
        assert settings["turn_detection"] == opening["turn_detection"] | {
            "silence_duration_ms": 900
        }
        socket.update(turn_detection=None)
        socket.append(bytes(range(250)) * 32)
        socket.finish()
    assert socket.of("completed")[0]["usage"]["seconds"] == pytest.approx(1, abs=0.01)


def test_a_bad_event_gets_an_error_and_the_socket_goes_on(server):
    def update(**settings):
        return {"type": "session.update", "session": {"audio": {"input": settings}}}

    mistakes = [
        ({"type": "response.create"}, "no event 'response.create'"),
        ({"type": "input_audio_buffer.append"}, "`audio` is required"),
        ({"type": "input_audio_buffer.append", "audio": "!!"}, "not valid base64"),
        ({"type": "input_audio_buffer.append", "audio": "A" * (20 * 2**20 + 4)}, "over 15 MiB"),
        ({"type": "input_audio_buffer.commit", "final": "yes"}, "`final`"),
        (update(format={"rate": 100}), "rate"),
        (update(transcription={"language": "klingon"}), "'klingon'"),
        (update(transcription={"prompt": "Hi"}), "`prompt`"),
        (update(transcription={"model": "voxtrol"}), "did you mean voxtral"),
        (update(transcription={"model": "llama"}), "/v1/chat/completions"),
    ]
    with connect(server, "voxtral") as socket:
        for number, (event, cause) in enumerate(mistakes):
            socket.link.send(event | {"event_id": str(number)})
            error = socket.next()["error"]
            assert cause in error["message"]
            assert error["event_id"] == str(number)
        for frame in ("{", b"\0"):
            socket.link._connection.send(frame)
            assert "JSON" in socket.next()["error"]["message"]
        socket.append(FIRST)
        assert socket.finish() == two_items(server, 999)[1][:1]


def test_a_dead_worker_fails_each_open_item_and_more_audio_reloads_it(server):
    with connect(server, "voxtral") as socket:
        socket.commit()
        socket.until("item.done")
        pid = server.worker("voxtral")["pid"]
        os.kill(pid, signal.SIGSTOP)
        socket.append(FIRST)
        socket.commit()
        socket.append(SECOND)
        socket.update()
        socket.until("session.updated")
        os.kill(pid, signal.SIGKILL)
        failed = [socket.until("failed") for _ in range(2)]
        assert failed[0]["item_id"] == socket.of("committed")[-1]["item_id"]
        assert "signal 9" in failed[1]["error"]["message"]
        socket.append(FIRST)
        assert socket.finish()[-1] == two_items(server, 999)[1][0]


# As the front's sitecustomize.py: resampling says that it has begun, and waits to be let go.
PAUSE_IN_CONVERSION = """
import sys

if "serve" in sys.orig_argv:
    from pathlib import Path

    from mlxserve.media.microphone import LiveAudioDecoder

    def convert(self, data, original=LiveAudioDecoder.convert):
        Path(__file__).with_name("converting").touch()
        Path(__file__).with_name("gate").read_bytes()
        return original(self, data)

    LiveAudioDecoder.convert = convert
"""


def test_audio_that_is_being_converted_when_its_worker_dies_is_transcribed(models, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PAUSE_IN_CONVERSION)
    os.mkfifo(tmp_path / "gate")
    with (
        Server("--models-dir", models, PYTHONPATH=tmp_path) as server,
        connect(server, "voxtral") as socket,
    ):
        socket.commit()
        socket.until("item.done")
        pid = server.worker("voxtral")["pid"]
        socket.append(FIRST, 10**6)
        eventually((tmp_path / "converting").exists)
        with (tmp_path / "gate").open("wb"):
            os.kill(pid, signal.SIGKILL)
            # The front tells a worker's connections of its death before it stops listing it.
            eventually(lambda: not server.worker("voxtral"))
        socket.finish()
    assert not socket.of("failed")
    assert socket.of("completed")[-1]["usage"]["seconds"] == 1


def test_a_sender_that_waits_for_the_model_still_has_its_pings_answered(server):
    with connect(server, "voxtral") as socket:
        socket.commit()
        socket.until("item.done")
        pid = server.worker("voxtral")["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            # One more than may be outstanding, so that what follows has to wait.
            for _ in range(65):
                socket.commit()
                socket.until("item.added")
            socket.append(chirps(3))
            assert socket.link._connection.ping().wait(60)
        finally:
            os.kill(pid, signal.SIGCONT)
        socket.link.input_audio_buffer.clear()
        assert socket.finish() == [""] * 67


def test_an_unload_finishes_what_is_committed_and_lets_the_socket_go_on(server):
    with connect(server, "voxtral") as socket:
        socket.append(FIRST)
        socket.commit()
        socket.until("committed")
        assert server.http.post("/models/unload", json={"model": "voxtral"}).is_success
        socket.append(FIRST)
        first, second = socket.finish()
    assert first == second != ""


def test_live_transcription_locks_out_no_chat_and_a_fast_sender_loses_nothing(models):
    flags = ["--models-max", 1, "--audio-backlog", 31, "--realtime-sample-rate", 16000]
    with Server("--models-dir", models, *flags) as server:
        with connect(server, "voxtral", rate=None) as socket:
            socket.append(chirps(45), 10**5)
            socket.update()
            socket.until("session.updated")
            assert socket.of("delta"), "the update waited behind sound that was held back"
            assert server.chat("llama").choices
            (text,) = socket.finish()
        assert socket.of("completed")[0]["usage"]["seconds"] == 45
        assert len(text.split()) > 100
        with connect(server, "voxtral", rate=None) as socket:
            socket.append(chirps(20), 10**6)
            socket.until("delta")
        eventually(lambda: not server.worker("voxtral")["running"])
        assert server.http.post("/models/unload", json={"model": "voxtral"}).is_success
