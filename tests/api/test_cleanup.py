"""However a request ends, the front frees its body at once, without the garbage collector.

The collector goes by counts of objects, so it may leave a few large ones for hours.
"""

import json
import os
import signal

import pytest

from tests.support.fleet import Fleet, refusal
from tests.support.media import asking, encoded, noise, picture
from tests.support.server import HELLO, Server, eventually
from tests.support.speech import chirps, connect, recording
from tests.support.web import Site

PADDING = "x" * 4_000_000
CHAT = "/v1/chat/completions"
# As the front's sitecustomize.py: it collects only on a signal, and writes what that freed.
COLLECT_ON_SIGNAL = """
import sys

if "serve" in sys.orig_argv:
    import gc, json, signal, tracemalloc
    from pathlib import Path

    def classes():
        return {type(value).__name__ for value in gc.get_objects()}

    def collect(*details):
        tracemalloc.start()
        names, size = classes(), tracemalloc.get_traced_memory()[0]
        gc.collect()
        size -= tracemalloc.get_traced_memory()[0]
        freed = {"bytes": size, "classes": list(names - classes())}
        Path(__file__).with_name("freed").write_text(json.dumps(freed))

    gc.disable()
    signal.signal(signal.SIGUSR1, collect)
"""


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(COLLECT_ON_SIGNAL)
    flags = "--models-dir", models, "--grpc-port", 0, "--allow-private-urls"
    with Server(*flags, PYTHONPATH=folder) as running:
        running.freed = folder / "freed"
        # Imports leave garbage of their own.
        running.chat("qwen3-vl", asking(picture(noise(0))))
        yield running


def garbage(server):
    """Collect the idle front's garbage. Return its bytes, and the classes found only in it."""
    idle = "mlxserve_requests_in_progress 0", "mlxserve_sockets 0"
    eventually(lambda: all(gauge in server.http.get("/metrics").text for gauge in idle))
    server.freed.write_text("")
    server.process.send_signal(signal.SIGUSR1)
    return json.loads(eventually(server.freed.read_text))


def status(server, **fields):
    body = {"model": "qwen3-vl", "messages": HELLO, "max_tokens": 1, "padding": PADDING} | fields
    return server.http.post(CHAT, json=body).status_code


def answered(server):
    assert status(server) == 200


def refused_when_parsed(server):
    assert status(server, temperature="hot") == 400


def refused_by_the_worker(server):
    assert status(server, guided_regex="(", stream=True) == 400


def refused_by_a_decoding_thread(server):
    assert status(server, messages=asking(picture(PADDING.encode()))) == 400


def refused_after_a_download(server):
    with Site({}) as site:
        assert status(server, messages=asking(picture(f"{site.url}/missing"))) == 400


def refused_as_an_upload(server):
    form = {"data": {"model": "voxtral"}, "files": {"file": PADDING.encode()}}
    assert server.http.post("/v1/audio/transcriptions", **form).status_code == 400


def answered_as_an_upload(server):
    sound = recording(chirps(0.4)) + bytes(len(PADDING))
    assert server.client.audio.transcriptions.create(model="voxtral", file=sound).text


def refused_over_grpc(server):
    with Fleet(server) as fleet:
        # Several, since the library may still refer to the latest calls.
        for _ in range(5):
            assert refusal(fleet.start, "missing", PADDING)[0] == "NOT_FOUND"


def left_during_a_download(server):
    with Site({"/slow": lambda handler: site.closing.wait()}) as site:
        messages = asking(picture(f"{site.url}/slow"))
        with server.leaving(CHAT, model="qwen3-vl", messages=messages, padding=PADDING):
            eventually(lambda: site.seen)
        eventually(lambda: f"499 POST {CHAT}" in server.log)


def cut_off_by_its_workers_death(server):
    body = {"model": "qwen3-vl", "stream": True, "ignore_eos": True, "logprobs": True}
    body["messages"] = asking(picture(encoded(noise(1)) + PADDING.encode()))
    with server.http.stream("POST", CHAT, json=body) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "logprob" in line)
        os.kill(server.worker("qwen3-vl")["pid"], signal.SIGKILL)
        assert any('"error"' in line for line in lines)


def refused_on_a_socket(server):
    with connect(server, "missing", rate=None) as socket:
        socket.append(PADDING.encode(), len(PADDING))
        assert socket.next()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    "request_that_is",
    [
        answered,
        refused_when_parsed,
        refused_by_the_worker,
        refused_by_a_decoding_thread,
        refused_after_a_download,
        refused_as_an_upload,
        answered_as_an_upload,
        refused_over_grpc,
        left_during_a_download,
        cut_off_by_its_workers_death,
        refused_on_a_socket,
    ],
)
def test_no_body_is_left_for_the_garbage_collector(server, request_that_is):
    garbage(server)
    request_that_is(server)
    assert garbage(server)["bytes"] < len(PADDING) / 2


def test_a_closed_socket_frees_its_voice_detector(server):
    """The detector's memory is not Python's, so its bytes are not counted."""
    garbage(server)
    with connect(server, "voxtral", intent="transcription") as socket:
        socket.append(bytes(3200))
        socket.finish()
    assert "SpeechScorer" not in garbage(server)["classes"]
