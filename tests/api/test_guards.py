"""Authentication, host and origin checks, request limits, the access log and metrics."""

import contextlib
import json
import re
import socket

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.server import HELLO, Server, eventually

KEY = "s3cret-key"
BEARER = {"authorization": f"Bearer {KEY}"}
LIMITS = {
    "max-requests": 3,
    "max-sockets": 1,
    "max-body-size": "20KB",
    "max-json-depth": 12,
    "max-messages": 3,
    "max-media-parts": 1,
    "max-choices": 8,
    "max-stop-strings": 2,
    "max-schema-size": "1KB",
    "client-timeout": 2,
}


@pytest.fixture(scope="module")
def guarded(models):
    """A server with an API key, extra allowed hosts and origins, and low limits."""
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags += ["--cors-origin", "chrome-extension://*", "--allowed-host", "*.tailnet.example"]
    with Server("-m", models / "llama", *flags, MLXSERVE_API_KEY=KEY) as server:
        server.http.headers.update(BEARER)
        server.client.api_key = KEY
        server.chat("any")
        yield server


def bare(server, method, path, **options):
    """Send a request without the fixture's key."""
    return httpx.request(method, server.url + path, trust_env=False, **options)


def handshake_status(server, **options):
    """Open a WebSocket, and return the status of its handshake."""
    try:
        with connect(server.url.replace("http", "ws") + "/v1/realtime", proxy=None, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code
    finally:
        eventually(lambda: metric(server, "sockets") <= 1)


def metric(server, name, **labels):
    """Return the sum of a metric's samples that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    named = [sample for sample in samples if sample.name == f"mlxserve_{name}"]
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def test_only_a_bare_health_check_needs_no_key(guarded):
    assert bare(guarded, "GET", "/health").json()["inference"] == "not tested"
    for path in ("/health?probe=1", "/models", "/metrics", "/props", "/nothing"):
        assert bare(guarded, "GET", path).status_code == 401
    for wrong in ({}, {"authorization": f"Bearer {KEY}x"}, {"authorization": b"Bearer \xff"}):
        assert bare(guarded, "POST", "/tokenize", headers=wrong).status_code == 401
    with pytest.raises(anthropic.AuthenticationError, match="--api-key"):
        guarded.anthropic.messages.count_tokens(model="any", messages=HELLO)
    keyed = guarded.anthropic.with_options(api_key=KEY)
    assert keyed.messages.count_tokens(model="any", messages=HELLO).input_tokens


def test_sockets_are_guarded_and_counted(guarded):
    assert handshake_status(guarded) == 401
    assert (
        handshake_status(guarded, additional_headers=BEARER, origin="https://evil.example") == 403
    )
    in_a_browser = ["realtime", f"openai-insecure-api-key.{KEY}"]
    url = guarded.url.replace("http", "ws") + "/v1/realtime"
    with connect(url, proxy=None, subprotocols=in_a_browser) as first:
        assert first.subprotocol == "realtime"
        assert handshake_status(guarded, additional_headers=BEARER) == 429


@pytest.mark.parametrize(
    ("host", "passes"),
    [
        *[(host, True) for host in ("localhost:1", "192.0.2.7", "[::1]:8080")],
        *[(host, True) for host in ("host.docker.internal", "mac.tailnet.example")],
        (socket.gethostname(), True),
        (socket.gethostname().partition(".")[0] + ".LOCAL.", True),
        ("other.local", False),
        *[(host, False) for host in ("evil.example", "localhost.evil.example", "[", "127.0.0.1.x")],
    ],
)
def test_dns_rebinding_is_refused(guarded, host, passes):
    response = guarded.http.get("/health", headers={"host": host})
    assert response.status_code == (200 if passes else 403)
    assert passes or "--allowed-host" in response.text


@pytest.mark.parametrize(
    ("origin", "passes"),
    [
        *[
            (origin, True)
            for origin in ("http://localhost:5173", "https://[::1]", "http://192.0.2.7")
        ],
        *[(origin, True) for origin in ("app://x", "tauri://localhost", "vscode-webview://a1")],
        ("chrome-extension://abc", True),
        *[(origin, False) for origin in ("https://evil.example", "null", "http://192.0.2.8")],
        *[(origin, False) for origin in ("http://localhost.evil.example", "http://printer.local")],
    ],
)
def test_a_foreign_page_is_refused_even_for_a_form(guarded, origin, passes):
    headers = {"origin": origin, "host": "192.0.2.7"}
    form = guarded.http.post("/v1/audio/transcriptions", headers=headers, files={"a": b""})
    assert form.status_code == (400 if passes else 403)
    assert passes or f"--cors-origin {origin}" in form.text
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    preflight = bare(guarded, "OPTIONS", "/v1/messages", headers=headers | asking)
    assert preflight.status_code == (204 if passes else 403)
    for response in (form, preflight):
        assert response.headers.get("access-control-allow-origin") == (origin if passes else None)


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


PICTURE = {"type": "image_url", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        ({"user": "a" * 30_000}, "max-body-size"),
        ({"chat_template_kwargs": nested(20)}, "max-json-depth"),
        ({"messages": HELLO * 4}, "max-messages"),
        ({"messages": [{"role": "user", "content": [PICTURE] * 2}]}, "max-media-parts"),
        ({"n": 2**30}, "max-choices"),
        ({"stop": list("abc")}, "max-stop-strings"),
        ({"guided_regex": "a" * 2000}, "max-schema-size"),
    ],
)
def test_each_limit_names_its_setting(guarded, body, flag):
    response = guarded.http.post("/v1/chat/completions", json={"messages": HELLO} | body)
    assert response.is_client_error and f"--{flag}" in response.json()["error"]["message"]


def test_a_body_of_unstated_length_or_endless_depth(guarded):
    assert guarded.http.post("/tokenize", content=iter([b" " * 9000] * 3)).status_code == 413
    assert "--max-json-depth" in guarded.http.post("/tokenize", content=b'{"a":' + b"[" * 9000).text


def test_a_full_queue_answers_429_and_can_still_be_monitored(guarded):
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(guarded.endless("any"))
        with pytest.raises(openai.RateLimitError, match="--max-requests") as caught:
            guarded.chat("any")
        assert caught.value.response.headers["retry-after"] == "1"
        assert metric(guarded, "sequences", state="running") == 3
        assert metric(guarded, "memory_bytes", model="llama", kind="sequences") > 0
    eventually(lambda: not metric(guarded, "requests_in_progress"))


@contextlib.contextmanager
def raw_connection(server, content):
    """Send text on a plain socket with a small receive buffer."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", server.http.base_url.port))
        connection.sendall(content.encode())
        yield connection


def post_text(body, length=None):
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\n"
    return f"{head}content-length: {length or len(body)}\r\n\r\n{body}"


def test_clients_that_stall_slow_nobody_and_are_dropped(guarded):
    endless = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 20, "n": 8}
    with (
        raw_connection(guarded, post_text(json.dumps(endless))),
        raw_connection(guarded, post_text("{", length=99)) as slow,
        raw_connection(guarded, "GET /hea") as silent,
    ):
        eventually(lambda: guarded.worker("llama")["running"])
        assert guarded.chat("any").choices
        assert b" 408 " in slow.recv(4096)
        assert silent.recv(1) == b""
        eventually(lambda: not guarded.worker("llama")["running"])
    assert metric(guarded, "leases") == 0
    with raw_connection(guarded, "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n") as reused:
        while b"probed" not in reused.recv(4096):
            pass
        reused.sendall(b"GET /hea")
        assert reused.recv(1) == b""


def test_a_silent_socket_and_a_client_that_stalls_after_a_refusal_are_dropped(guarded):
    upgrade = (
        f"GET /v1/realtime HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\n"
        "upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\n"
        f"sec-websocket-key: {'A' * 22}==\r\n\r\n"
    )
    eventually(lambda: not metric(guarded, "sockets"))
    with (
        raw_connection(guarded, upgrade) as silent,
        raw_connection(guarded, post_text("{", length=10**6)) as refused,
    ):
        assert b" 413 " in refused.recv(4096)
        refused.sendall(b" ")
        assert b"session.created" in silent.makefile("rb").read()
        assert b"HTTP" not in refused.makefile("rb").read()
    eventually(lambda: not metric(guarded, "sockets"))
    url = guarded.url.replace("http", "ws") + "/v1/realtime"
    with connect(url, proxy=None, additional_headers=BEARER, ping_interval=None) as quiet:
        assert "session.created" in quiet.recv()
        with pytest.raises(TimeoutError):
            quiet.recv(timeout=1.5 * LIMITS["client-timeout"])


def test_a_request_has_one_log_line_with_its_figures_but_no_secrets(guarded):
    before = metric(guarded, "completion_tokens_total"), metric(guarded, "cached_tokens_total")
    body = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True}
    for _ in range(2):
        name = guarded.http.post(f"/v1/completions?key={KEY}", json=body).headers["x-request-id"]
    line = eventually(lambda: re.search(f"{name}.*", guarded.log))[0]
    assert "200 POST /v1/completions, llama, 13 tokens in (12 cached in memory), 3 out" in line
    assert KEY not in guarded.log and "private" not in guarded.log
    after = metric(guarded, "completion_tokens_total"), metric(guarded, "cached_tokens_total")
    assert (after[0] - before[0], after[1] - before[1]) == (6, 12)
    assert metric(guarded, "requests_total", route="/v1/completions", status="200") >= 2
    assert metric(guarded, "time_to_first_token_seconds_count") >= 2


def test_a_probe_runs_the_model(server):
    for name in ("llama", "voxtral", "parakeet"):
        reply = server.http.get("/health", params={"probe": 1, "model": name}).json()
        assert (reply["inference"], reply["probed"]) == ("tested", [name])
        assert server.states()[name] == "loaded"


def test_a_page_cannot_have_a_model_loaded_through_a_picture(server):
    headers = {"sec-fetch-site": "cross-site"}
    assert server.http.get("/health?probe=1&model=llama", headers=headers).status_code == 403
