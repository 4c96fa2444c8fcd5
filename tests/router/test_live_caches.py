"""Running sequences against other models' weights and sequences, on a real server."""

import os
import signal

import openai
import pytest

from tests.engine.test_kv_memory import ALL_CACHE
from tests.support import checkpoints
from tests.support.server import HELLO, Server, eventually

# With both models loaded, about 33 MiB are left for caches. A token of `wide` takes 32 KB.
LIMIT = "548 MiB"
TOO_LONG_BESIDE_LLAMA = [{"role": "user", "content": "a" * 1200}]


@pytest.fixture(scope="module")
def two_models(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    checkpoints.copy(models / "llama", folder / "llama")
    checkpoints.save(folder / "wide", ALL_CACHE, checkpoints.random_weights(ALL_CACHE))
    flags = "--memory-limit", LIMIT, "--queue-timeout", 0.3, "--no-speculation"
    with Server("--models-dir", folder, *flags) as server:
        yield server


def load(server, model):
    eventually(lambda: server.http.post("/models/load", json={"model": model}).is_success)
    eventually(lambda: server.states()[model] == "loaded")


def wait_until_idle(server, model):
    eventually(lambda: not server.worker(model).get("running"))


def assert_refused(server, model, messages, cause):
    for stream in (False, True):
        with pytest.raises(openai.APIStatusError, match=f"{cause}.*--memory-limit") as raised:
            server.chat(model, messages, stream=stream)
        assert raised.value.status_code == 503


def test_a_load_waits_for_a_long_sequence_to_end_and_for_its_cache_to_be_freed(two_models):
    two_models.http.post("/models/unload", json={"model": "llama"})
    with two_models.endless("wide", TOO_LONG_BESIDE_LLAMA):
        assert_refused(two_models, "llama", HELLO, "no room to load llama.*held by wide")
        assert two_models.states()["llama"] == "unloaded"
    wait_until_idle(two_models, "wide")
    pid = two_models.worker("wide")["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert_refused(two_models, "llama", HELLO, "the caches of wide are not yet freed")
    finally:
        os.kill(pid, signal.SIGCONT)
    load(two_models, "llama")
    assert two_models.chat("llama").choices


def test_a_sequence_that_only_fits_alone_waits_for_the_other_model_to_leave(two_models):
    load(two_models, "wide")
    load(two_models, "llama")
    with two_models.endless("llama"):
        assert_refused(two_models, "wide", TOO_LONG_BESIDE_LLAMA, "to wide.*held by llama")
    wait_until_idle(two_models, "llama")
    assert two_models.chat("wide", TOO_LONG_BESIDE_LLAMA).choices
    assert two_models.states() == {"llama": "unloaded", "wide": "loaded"}
