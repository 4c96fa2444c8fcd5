"""`ps` and `stop`."""

import pytest

from mlxserve.bench.process import free_port
from tests.support.hub import assert_fails
from tests.support.web import Site


def test_a_model_is_listed_until_it_is_stopped(user, server):
    at = ["--port", server.http.base_url.port]
    server.chat("llama")
    rows = [line.split() for line in user("ps", *at).stdout.splitlines()]
    (row,) = (row for row in rows if row[0] == "llama")
    assert (row[1], row[-3], row[-1]) == ("loaded", "in", "min")
    assert_fails(user("stop", "llama", "lamma", *at), "did you mean")
    assert server.states()["llama"] == "loaded"
    assert user("stop", "LLAMA", *at).stdout == "Unloaded llama\n"
    assert server.states()["llama"] == "unloaded"
    assert "llama" not in [model["id"] for model in user.json("ps", *at)]


@pytest.mark.parametrize(
    ("words", "cause"), [("ps", "start one with `mlxserve serve`"), ("stop", "--all")]
)
def test_no_server(user, words, cause):
    assert_fails(user(words, "--port", free_port()), cause)


def test_another_program_on_the_port(user):
    with Site({"/models": b"<html>"}) as site:
        assert_fails(user("ps", "--port", site.port), "is not mlxserve")
