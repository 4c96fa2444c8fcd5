"""A real server that is short of files, and a model whose code has a bug."""

import contextlib
import re
import socket

import httpx
import openai
import psutil
import pytest

from tests.support import checkpoints
from tests.support.server import Server, eventually

OPEN_FILES = 128
BUGGY = """
from mlx_lm.models.llama import Model as Llama, ModelArgs

class Model(Llama):
    def __call__(self, inputs, *args, **kwargs):
        if inputs.shape[1] > 8 and ord("!") in inputs.tolist()[0]:
            raise KeyError(bytes(inputs.tolist()[0]))
        return super().__call__(inputs, *args, **kwargs)
"""


@pytest.fixture(scope="module")
def limited(models, tmp_path_factory):
    """A server with a hard limit on open files that is far below what mlx-lm asks for."""
    folder = tmp_path_factory.mktemp("limited") / "buggy"
    checkpoints.copy(models / "llama", folder, model_file="own.py", max_position_embeddings=40_000)
    (folder / "own.py").write_text(BUGGY)
    flags = "-m", folder, "--trust-remote-code"
    with Server(*flags, open_files=OPEN_FILES, logs_faults=True) as server:
        server.chat("any")
        yield server


def test_a_fault_is_logged_once_without_its_prompt_and_costs_no_cached_prefix(limited):
    limited.complete("any", "a" * 100, max_tokens=1)
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match="KeyError"):
            limited.complete("any", "a" * 50 + "my own private words!.", max_tokens=1)
    assert limited.complete("any", "a" * 100, max_tokens=1).timings["cache_n"] == 99
    assert limited.log.count("Traceback") == 1
    assert "own.py" in limited.log and "private" not in limited.log


def test_a_prompt_that_cannot_fit_is_refused_by_its_first_slices(limited):
    # The end has three tokens to a character, which only tokenizing it all would find.
    with pytest.raises(openai.BadRequestError, match="too long: 1000000 tokens > 39999"):
        limited.complete("any", "a" * 900_000 + "語" * 100_000)


def test_connections_past_the_limit_get_a_503_and_one_line_in_the_log(limited):
    address = "127.0.0.1", limited.http.base_url.port
    with contextlib.ExitStack() as flood:
        for _ in range(OPEN_FILES):
            last = flood.enter_context(socket.create_connection(address))
        refusal = last.makefile("rb").read().decode()
        # On a closed socket this would fail, and many clients then never read the answer.
        last.sendall(b"a" * 10**7)
        assert re.match(r"(?s)HTTP/1.1 503.*retry-after: 1.*run out of open files", refusal)
        assert limited.chat("any").choices, "a connection that was open still works"
    eventually(lambda: httpx.get(f"{limited.url}/health", trust_env=False).is_success)
    assert limited.log.count("run out of open files") == 1


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_worker_that_cannot_be_started_is_a_503_until_it_can(limited):
    front, pid = psutil.Process(limited.process.pid), limited.worker("buggy")["pid"]
    limited.chat("any")
    before = limited.log
    front.rlimit(psutil.RLIMIT_NOFILE, (3, OPEN_FILES))
    try:
        psutil.Process(pid).kill()
        eventually(lambda: "was ended by signal" in limited.log)
        with pytest.raises(openai.InternalServerError, match="run out of open files") as refusal:
            limited.chat("any")
        assert refusal.value.status_code == 503
    finally:
        front.rlimit(psutil.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    eventually(lambda: limited.http.get("/health").is_success)
    assert limited.chat("any").choices
    assert "Traceback" not in limited.log.removeprefix(before)
