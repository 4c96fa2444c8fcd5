"""Names as people type them, in requests and in commands."""

import pytest

from tests.support.hub import User, assert_fails, changed, write
from tests.support.server import Server

WHISPER = changed({"config.json": b'{"model_type": "whisper"}'})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    for name in ("org/Solo", "org/twin", "other/twin", "org/plain", "plain", "org/taken"):
        write(folder / name)
    write(folder / "openai/ears", WHISPER)
    aliases = "--alias", "taken=plain", "--alias", "claude-*=solo"
    with Server("--models-dir", folder, *aliases) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("solo", "org/Solo"),
        ("Solo:latest", "org/Solo"),
        ("plain", "plain"),
        ("taken", "plain"),
        ("taken:latest", "plain"),
        ("claude-opus", "org/Solo"),
    ],
)
def test_a_short_name_yields_to_a_full_name_and_to_an_alias(served, typed, meant):
    assert served.client.models.retrieve(typed).id == meant


def test_a_name_that_could_mean_several_lists_them(served):
    def refusal(name):
        response = served.http.get(f"/v1/models/{name}")
        assert response.status_code == 404
        return response.json()["error"]["message"]

    assert "org/twin or other/twin" in refusal("twin")
    assert served.client.models.retrieve("whisper-1").id == "openai/ears"
    for name in ("gpt-transcribe", "gpt-live-transcribe", "gpt-realtime-whisper"):
        assert served.client.models.retrieve(name).id == "openai/ears"
    assert "gpt-5.6 could be " in refusal("gpt-5.6")
    assert "no model" in refusal("gpt-oss-20b")
    write(served.folder / "second", WHISPER)
    assert "openai/ears or second" in refusal("whisper-1")


def test_commands_take_the_same_names_but_rm_needs_a_full_one(served, tmp_path):
    user = User(tmp_path, MLXSERVE_MODELS_DIR=served.folder)
    assert user.json("show", "solo:latest")["id"] == "org/Solo"
    stopped = user("stop", "solo:latest", "--port", served.http.base_url.port)
    assert stopped.stdout == "org/Solo was not loaded\n"
    assert_fails(user("run", "twin", "Hi"), "org/twin or other/twin")
    assert_fails(user("rm", "--yes", "solo"), "did you mean org/Solo")
