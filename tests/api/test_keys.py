"""A key for each person: what it admits, what it keeps apart, and how it is revoked."""

import contextlib
import json
import os
import random
import re
import signal
import uuid
from array import array
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from mlxserve.api.server.client import identify_person
from tests.support.fleet import Fleet, refusal
from tests.support.server import HELLO, Server, eventually, mlxserve

API_KEY = "the-key-of-the-whole-server"
SECRETS = {"alice": "a-secret-of-alices", "bob": "a-secret-of-bobs-own"}
SETTINGS = (
    f'api_key = "{API_KEY}"\n[keys]\nalice = "{SECRETS["alice"]}"\nbob = "{SECRETS["bob"]}"\n'
)


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


ALICE, BOB, UNNAMED = bearer(SECRETS["alice"]), bearer(SECRETS["bob"]), bearer(API_KEY)


@pytest.fixture(scope="module")
def keyed(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("keyed")
    settings = home / "config.toml"
    settings.write_text(SETTINGS)
    variables = {"MLXSERVE_CONFIG": settings, "XDG_STATE_HOME": home}
    flags = ["--models-dir", models, "--grpc-port", 0, "--allow-management", "--log-level", "debug"]
    flags += ["--cache-dir", home / "cache", "--disk-cache-size", "64MB"]
    # At the debug level, which must show no secret either, a refusal has its traceback logged.
    with Server(*flags, logs_faults=True, **variables) as server:
        port = server.http.base_url.port
        server.settings, server.cache = settings, home / "cache"
        server.command = lambda *words: mlxserve(*words, MLXSERVE_PORT=port, **variables)
        server.owner = bearer(server.command("open", "--token").stdout.strip())
        yield server
        for secret in (API_KEY, *SECRETS.values(), "mlxserve-key-", "mlxserve-owner-"):
            assert secret not in server.log


def status(server, headers):
    return server.http.get("/v1/models", headers=headers).status_code


def save(server, text):
    """Edit the settings by hand, and have them applied."""
    server.settings.write_text(text)
    return server.http.post("/settings/apply", headers=server.owner, json={}).json()


def cached(server, headers, prompt, **options):
    body = {"model": "llama", "prompt": prompt, "max_tokens": 1, **options}
    usage = server.http.post("/v1/completions", headers=headers, json=body).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def in_progress(server):
    """Whether a request holds a model."""
    return metric(server, "leases") > 0


@contextlib.contextmanager
def paused(server):
    """Stop the model's idle worker, so that a request to it stays in progress."""
    eventually(lambda: not in_progress(server))
    pid = server.http.get("/v1/models/llama", headers=UNNAMED).json()["worker"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def is_on_disk(server, tokens):
    run = array("q", tokens).tobytes()
    return any(run in file.read_bytes() for file in server.cache.rglob("*.span"))


def test_each_key_is_admitted_and_nothing_else(keyed):
    for headers in (ALICE, {"x-api-key": SECRETS["bob"]}, UNNAMED, keyed.owner):
        assert status(keyed, headers) == 200
    for headers in ({}, bearer("alice"), bearer(SECRETS["alice"][:-1])):
        assert status(keyed, headers) == 401


def test_a_person_has_their_own_prefixes_in_memory_and_on_disk(keyed):
    prompt = list(range(10, 210))
    assert cached(keyed, ALICE, prompt) == 0
    assert cached(keyed, ALICE | {"x-forwarded-for": "192.0.2.7"}, prompt) == 199
    eventually(lambda: is_on_disk(keyed, prompt[1:]))
    keyed.http.post("/models/unload", headers=UNNAMED, json={"model": "llama"}).raise_for_status()
    assert cached(keyed, BOB, prompt) == 0
    assert cached(keyed, ALICE, prompt) == 199
    assert cached(keyed, UNNAMED, prompt) == 0
    assert cached(keyed, UNNAMED, prompt, cache_salt=f"{identify_person('alice')}/") == 0


def test_a_person_has_their_own_stored_responses(keyed):
    body = {"model": "llama", "input": "Hello", "max_output_tokens": 1}
    name = keyed.http.post("/v1/responses", headers=ALICE, json=body).json()["id"]
    for other in (BOB, UNNAMED):
        assert keyed.http.get(f"/v1/responses/{name}", headers=other).status_code == 404
        assert keyed.http.delete(f"/v1/responses/{name}", headers=other).status_code == 404
    assert keyed.http.get(f"/v1/responses/{name}", headers=ALICE).status_code == 200


def test_a_person_has_their_own_metrics(keyed):
    def tokens(headers):
        text = keyed.http.get("/metrics", headers=headers).text
        found = re.findall(r'mlxserve_key_prompt_tokens_total\{key="(\w+)"\} (\S+)', text)
        return {name: float(count) for name, count in found}

    for headers in (ALICE, BOB):
        cached(keyed, headers, [5, 6, 7])
    before = tokens(UNNAMED)
    cached(keyed, BOB, [5, 6, 7])
    assert tokens(keyed.owner) == before | {"bob": before["bob"] + 3}
    own = keyed.http.get("/metrics", headers=ALICE).text
    assert all('key="alice"' in line for line in own.splitlines() if not line.startswith("#"))
    assert tokens(ALICE) == {"alice": before["alice"]}
    eventually(lambda: "POST /v1/completions, key bob, " in keyed.log)


def test_a_person_does_not_manage(keyed):
    model = {"model": "llama"}
    for path, body in [
        ("/models/delete", model),
        ("/models/pull", model),
        ("/models/unload", model),
        ("/api/generate", model | {"keep_alive": 0}),
        ("/models/settings", model | {"settings": {"pin": True}}),
        ("/settings/apply", {}),
    ]:
        assert keyed.http.post(path, headers=ALICE, json=body).status_code == 403, path
    loaded = keyed.http.post("/models/load", headers=ALICE, json=model | {"ttl": 1})
    assert loaded.json()["ignored"] == ["ttl"]
    body = model | {"messages": HELLO, "stream": False, "options": {"num_predict": 1}}
    reply = keyed.http.post("/api/chat", headers=ALICE, json=body | {"keep_alive": 0}).json()
    assert [notice["param"] for notice in reply["notices"]] == ["keep_alive"]
    assert keyed.http.get("/v1/models/llama", headers=ALICE).json()["status"]["value"] == "loaded"


def test_revoking_a_key_ends_its_streams_sockets_and_calls_and_no_others(keyed):
    secret = keyed.command("keys", "add", "carol").stdout.strip()
    assert secret not in keyed.settings.read_text()
    listed = json.loads(keyed.command("keys", "list", "--json").stdout)
    assert listed[-1] == {"name": "carol", "stored_as": "hash"}
    address = keyed.url.replace("http", "ws") + "/v1/realtime"
    protocols = ["realtime", f"openai-insecure-api-key.{secret}"]
    carol, bob = list(bearer(secret).items()), list(BOB.items())
    with (
        keyed.http.stream("GET", "/models/sse", headers=bearer(secret)) as stream,
        connect(address, subprotocols=protocols, proxy=None) as socket,
        connect(address, additional_headers=BOB, proxy=None) as others,
        Fleet(keyed) as fleet,
    ):
        socket.recv(), others.recv()
        fleet.generate("llama", metadata=carol)
        with paused(keyed):
            name = uuid.uuid4().hex
            call = fleet.start("llama", metadata=carol, request_id=name)
            eventually(lambda: in_progress(keyed))
            assert refusal(fleet.call, "Abort", bob, request_id=name)[0] == "NOT_FOUND"
            assert keyed.command("keys", "revoke", "Carol").returncode == 0
            assert status(keyed, bearer(secret)) == 401
            assert call.code() is grpc.StatusCode.UNAUTHENTICATED
        assert "revoked" in stream.read().decode()
        assert "revoked" in json.loads(socket.recv())["error"]["message"]
        with pytest.raises(ConnectionClosedError, match="1008"):
            socket.recv()
        others.send('{"type": "input_audio_buffer.clear"}')
        assert json.loads(others.recv())["type"] == "input_audio_buffer.cleared"
        assert refusal(fleet.start, "llama", metadata=carol)[0] == "UNAUTHENTICATED"
        assert fleet.generate("llama", metadata=bob).tokens
    with pytest.raises(InvalidStatus, match="401"):
        connect(address, subprotocols=protocols, proxy=None)


def test_a_new_secret_keeps_the_cache_and_ends_the_old_ones_request(keyed):
    prompt = list(range(50, 90))
    cached(keyed, ALICE, prompt)
    client = keyed.client.with_options(api_key=SECRETS["alice"])
    with ThreadPoolExecutor() as pool, paused(keyed):
        reply = pool.submit(client.chat.completions.create, model="llama", messages=HELLO)
        eventually(lambda: in_progress(keyed))
        secret = keyed.command("keys", "rotate", "alice").stdout.strip()
        with pytest.raises(openai.AuthenticationError, match="revoked"):
            reply.result()
    assert cached(keyed, bearer(secret), prompt) == 39
    save(keyed, SETTINGS)


def test_a_broken_edit_still_revokes(keyed):
    broken = "max_batch = 0\n" + SETTINGS.replace("alice =", "# alice =") + 'eve = "short"\n'
    assert save(keyed, broken)["error"]
    assert (status(keyed, ALICE), status(keyed, BOB)) == (401, 200)
    assert not save(keyed, SETTINGS)["error"]
    assert status(keyed, ALICE) == 200


def test_without_its_last_key_a_server_is_still_locked(tmp_path):
    settings = tmp_path / "config.toml"
    settings.write_text("# No keys yet\n")
    variables = {"MLXSERVE_CONFIG": settings, "XDG_STATE_HOME": tmp_path}
    with Server("--models-dir", tmp_path, **variables) as server:
        variables["MLXSERVE_PORT"] = server.http.base_url.port
        assert status(server, {}) == 200
        key = bearer(mlxserve("keys", "add", "alice", **variables).stdout.strip())
        assert (status(server, {}), status(server, key)) == (401, 200)
        # The owner's commands need no key of their own.
        assert mlxserve("ps", **variables).returncode == 0
        settings.write_text("# The table is gone\n")
        eventually(lambda: status(server, key) == 401)
        assert status(server, {}) == 401
        eventually(lambda: "The file has lost [keys]" in server.log)


def story(seed, day=1):
    """A chat of some 400 tokens, whose second message has a date."""
    words = random.Random(seed).randbytes(150).hex()
    return [
        {"role": "system", "content": f"{seed}: be brief"},
        {"role": "user", "content": f"It is day {day}. {words}"},
        {"role": "assistant", "content": "So it is."},
        {"role": "user", "content": "Go on"},
    ]


def metric(server, name):
    text = server.http.get("/metrics", headers=UNNAMED).text
    return float(re.search(rf"^mlxserve_{re.escape(name)} (.+)", text, re.MULTILINE)[1])


def timings(server, headers, messages):
    body = {"model": "llama", "messages": messages, "max_tokens": 1}
    return server.http.post("/v1/chat/completions", headers=headers, json=body).json()["timings"]


def test_a_near_miss_is_told_only_to_whoever_has_the_cached_prompt(keyed):
    assert "near_miss" not in timings(keyed, ALICE, story("a"))
    assert "near_miss" not in timings(keyed, BOB, story("a", day=2))
    missed = timings(keyed, ALICE, story("a", day=3))
    token = missed["cache_n"]
    assert missed["near_miss"] == {"token": token, "message": 1, "role": "user"}
    assert (missed["cache_memory_n"], missed["cache_disk_n"]) == (token, 0)
    line = f"({token} cached in memory), parts from a cached prompt at token {token} in message 1"
    eventually(lambda: line in keyed.log)
    assert "It is day" not in keyed.log
    assert metric(keyed, 'near_misses_total{model="llama"}') >= 1
    # Neither a next turn nor another chat with the same start is a near miss.
    assert "near_miss" not in timings(keyed, ALICE, story("a") + story("b")[2:] + story("b")[1:2])
    assert "near_miss" not in timings(keyed, ALICE, story("a")[:1] + story("c")[1:])


def test_a_hit_and_a_near_miss_on_disk(keyed):
    timings(keyed, ALICE, story("hit"))
    timings(keyed, ALICE, story("miss"))
    # Prompts are written in order.
    body = {"model": "llama", "content": story("miss")[1]["content"][-40:]}
    last = keyed.http.post("/tokenize", headers=ALICE, json=body).json()["tokens"]
    eventually(lambda: is_on_disk(keyed, last))
    keyed.http.post("/models/unload", headers=UNNAMED, json={"model": "llama"}).raise_for_status()
    before = metric(keyed, 'disk_cached_tokens_total{model="llama"}')
    hit = timings(keyed, ALICE, story("hit"))
    assert (hit["prompt_n"], hit["cache_memory_n"], hit["cache_disk_n"]) == (1, 0, hit["cache_n"])
    assert metric(keyed, 'disk_cached_tokens_total{model="llama"}') == before + hit["cache_n"]
    eventually(lambda: f"({hit['cache_n']} cached on disk)" in keyed.log)
    again = timings(keyed, ALICE, story("hit"))
    assert (again["cache_memory_n"], again["cache_disk_n"]) == (hit["cache_n"], 0)
    missed = timings(keyed, ALICE, story("miss", day=2))
    assert missed["near_miss"] == {"token": missed["cache_n"], "message": 1, "role": "user"}


def test_each_of_several_completions_has_its_own_count_from_the_disk(keyed):
    def complete(prompt):
        body = {"model": "llama", "prompt": prompt, "n_predict": 1}
        return keyed.http.post("/completion", headers=ALICE, json=body).json()

    stored = [*range(40, 120)] * 3
    complete(stored)
    eventually(lambda: is_on_disk(keyed, stored[-40:]))
    keyed.http.post("/models/unload", headers=UNNAMED, json={"model": "llama"}).raise_for_status()
    replies = complete([stored, [33, 34, 35]])
    counts = [(one["timings"]["cache_memory_n"], one["timings"]["cache_disk_n"]) for one in replies]
    assert counts == [(0, len(stored) - 1), (0, 0)]
