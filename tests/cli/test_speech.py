"""`transcribe` and `speak`: how they name a model, and their use of a running server."""

import json
import subprocess
import wave

import pytest

from mlxserve.api.dialects.openai.synthesis import MAX_INPUT_CHARACTERS
from mlxserve.cli.commands.speak.command import in_parts
from mlxserve.router.tasks.sentences import split_sentences
from tests.support import checkpoints, tts
from tests.support.server import COMMAND, Server, environment, mlxserve
from tests.support.speech import chirps, connect, recording


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """A server of one model of each kind. Its default for chats does not concern these commands."""
    folder = tmp_path_factory.mktemp("speech")
    checkpoints.copy(models / "parakeet", folder / "parakeet")
    tts.build_pocket(folder / "voice")
    with Server("--models-dir", folder, "--temperature", 0) as server:
        server.flags = "--models-dir", folder, "--port", server.http.base_url.port
        yield server


def test_a_running_server_transcribes_as_an_own_copy_does(served, tmp_path):
    (tmp_path / "a.wav").write_bytes(recording(chirps(1)))
    (tmp_path / "b.wav").write_text("not sound")
    words = tmp_path / "a.wav", tmp_path / "b.wav", "--format", "verbose_json", "--words"
    remote = mlxserve("transcribe", *words, *served.flags)
    own = mlxserve("transcribe", "parakeet", *words, *served.flags, "--no-server")
    assert f"Using the server at {served.url}" in remote.stderr
    assert served.states()["parakeet"] == "loaded"
    assert "the server" not in own.stderr
    assert json.loads(remote.stdout) == json.loads(own.stdout)
    assert remote.returncode == own.returncode == 1
    assert remote.stderr.splitlines()[-1] == own.stderr.splitlines()[-1]
    assert "b.wav" in remote.stderr


def test_a_running_server_speaks_as_an_own_copy_does(served, tmp_path):
    words = "Hello there.", "--seed", 1, *served.flags
    remote = mlxserve("speak", *words, "-o", tmp_path / "remote.wav")
    own = mlxserve("speak", "voice", *words, "-o", tmp_path / "own.wav", "--no-server")
    assert f"Using the server at {served.url}" in remote.stderr
    assert served.states()["voice"] == "loaded"
    assert (own.returncode, own.stderr) == (0, "")
    assert (tmp_path / "remote.wav").read_bytes() == (tmp_path / "own.wav").read_bytes()
    with wave.open(str(tmp_path / "remote.wav")) as sound:
        assert 0 < sound.getnframes() * 2 < (tmp_path / "remote.wav").stat().st_size


def test_a_long_text_is_sent_in_parts_with_the_same_sentences():
    text = " ".join(f"This is sentence number {number}." for number in range(4000))
    parts = in_parts(text)
    assert len(parts) == 3 and max(map(len, parts)) <= MAX_INPUT_CHARACTERS
    spoken = [sentence for part in parts for sentence in split_sentences(part)]
    assert spoken == list(split_sentences(text))


@pytest.mark.parametrize("seconds", [1, 0])
def test_live_sound_goes_to_a_running_server(served, seconds):
    pcm = chirps(1).tobytes() * seconds
    command = [COMMAND, "transcribe", "-", *map(str, served.flags)]
    result = subprocess.run(command, input=pcm, capture_output=True, env=environment(), timeout=120)
    assert f"Using the server at {served.url}" in result.stderr.decode()
    expected = ""
    if pcm:
        with connect(served, "parakeet") as socket:
            socket.append(pcm)
            socket.finish()
        expected = "".join(event.get("transcript", "") for event in socket.events)
    assert (result.returncode, result.stdout.decode()) == (0, expected + "\n")
