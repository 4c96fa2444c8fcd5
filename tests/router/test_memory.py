"""The memory limit and the settings of each model, on a real server."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import pytest

from mlxserve.hub.checkpoint.footprint import cache_shape
from tests.support import checkpoints
from tests.support.engine import Rig
from tests.support.server import Server, eventually

SETTINGS = """
idle-timeout = "1s"
memory_limit = "259 MiB"

[models.kept]
pin = true
preload = true
temperature = 0
"""


@pytest.fixture(scope="module")
def tight(models, tmp_path_factory):
    """A server whose memory limit leaves about 2 MB for caches."""
    folder = tmp_path_factory.mktemp("tight")
    checkpoints.copy(models / "llama", folder / "kept")
    checkpoints.copy(models / "voxtral", folder / "large")
    (folder / "config.toml").write_text(SETTINGS)
    with Server("--models-dir", folder, "--config", folder / "config.toml") as server:
        eventually(lambda: server.states()["kept"] == "loaded")
        yield server


def test_a_model_that_can_never_fit_is_refused_with_both_figures(tight):
    error = tight.http.post("/models/load", json={"model": "large"}).json()["error"]
    assert re.search(r"needs \d+ MB, and --memory-limit is 259 MB", error["message"])
    assert tight.states()["kept"] == "loaded"


def test_the_context_is_what_fits(tight):
    context = tight.models()["kept"]["context_length"]
    assert 2000 < context < 5000
    assert tight.complete("kept", "a" * (context - 2)).usage.total_tokens <= context
    with pytest.raises(openai.BadRequestError, match="raise --memory-limit"):
        tight.complete("kept", "a" * context)


def test_sequences_that_outgrow_the_limit_are_preempted_and_give_the_same_text(tight):
    def say(letter):
        return tight.complete("kept", letter * 500, max_tokens=750, ignore_eos=True).choices[0].text

    with ThreadPoolExecutor(4) as pool:
        replies, seen = [pool.submit(say, letter) for letter in "abcd"], []
        while not all(reply.done() for reply in replies):
            seen.append(tight.worker("kept"))
    running = [stats["running"] for stats in seen if stats["running"] + stats["waiting"] == 4]
    assert 4 in running and running[-1] < 4
    assert (
        max(stats["sequence_bytes"] + stats["prefix_cache_bytes"] for stats in seen) < 3.1 * 2**20
    )
    assert replies[-1].result() == say("d")


def test_a_pinned_model_comes_back_after_a_crash_with_its_own_defaults(tight):
    pid = tight.worker("kept")["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: tight.worker("kept").get("pid", pid) != pid)
    eventually(lambda: tight.states()["kept"] == "loaded")
    assert (
        tight.http.get("/props?model=kept").json()["default_generation_settings"]["params"][
            "temperature"
        ]
        == 0
    )


def test_an_idle_model_is_unloaded_and_a_busy_one_is_not(models):
    with Server("--models-dir", models, "--idle-timeout", 1) as server, server.endless("llama"):
        server.chat("qwen3")
        eventually(lambda: server.states()["qwen3"] == "unloaded")
        assert server.states()["llama"] == "loaded"


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_the_estimate_of_a_cache_is_what_it_takes(models, family):
    shape = cache_shape(checkpoints.FAMILIES[family])
    assert shape.token_bytes(4) == Rig(models / family).traits.token_bytes


def test_a_second_model_waits_for_the_first_to_give_back_its_prefix_cache(models):
    # A process's own share is 256 MiB. The second model leaves about 2 MiB for both caches.
    with Server("--models-dir", models, "--memory-limit", "515 MiB") as server:
        for letter in "abcdefgh":
            server.complete("llama", letter * 1000, max_tokens=1)
        first = server.worker("llama")
        assert first["prefix_cache_bytes"] > 3 * 2**20
        with ThreadPoolExecutor(1) as pool:
            os.kill(first["pid"], signal.SIGSTOP)
            try:
                reply = pool.submit(server.chat, "llama-4bit")
                eventually(lambda: server.states()["llama-4bit"] == "loading")
                assert not wait([reply], timeout=1).done
            finally:
                os.kill(first["pid"], signal.SIGCONT)
            assert reply.result().choices
        assert 0 < server.worker("llama")["prefix_cache_bytes"] < 3 * 2**20
