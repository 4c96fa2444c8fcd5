"""Where a request's time goes, its progress, its id, and listing and cancelling it.

A request is held in a stage by a stopped worker, or by a site that keeps back a picture. A time is
only ever compared with another that encloses it.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import numpy as np
import openai
import psutil
import pytest
from websockets.exceptions import ConnectionClosedError

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from tests.support.fleet import Fleet
from tests.support.hub import User, assert_fails
from tests.support.media import asking, clip, encoded, noise, picture, video, with_sound
from tests.support.processes import stopped
from tests.support.server import HELLO, Server, eventually
from tests.support.speech import chirps, connect, recording
from tests.support.talk import converse
from tests.support.web import Site
from tests.ui.driver import babble

FIELDS = {
    "waiting": "queue_ms",
    "loading": "load_ms",
    "media": "media_ms",
    "prefill": "prompt_ms",
    "decoding": "predicted_ms",
}
VISION, SPEECH = "gemma4-vl", "parakeet"
ALICE, BOB = {"x-forwarded-for": "192.0.2.7"}, {"x-forwarded-for": "192.0.2.8"}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    """A server with its owner. No test leaves a request on it."""
    home = tmp_path_factory.mktemp("stages")
    for name in (VISION, SPEECH):
        shutil.copytree(models / name, home / "models" / name)
    user = User(home)
    flags = "--models-dir", home / "models", "--allow-private-urls", "--grpc-port", 0
    with Server(*flags, **user.variables) as running:
        running.user, running.at = user, ("--port", running.http.base_url.port)
        running.as_owner = {"x-api-key": user("open", "--token").stdout.strip()}
        yield running


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as executor:
        yield executor


def listed(server, headers=None):
    return server.http.get("/requests", headers=headers or server.as_owner).json()["data"]


def held_in(server, stage):
    """Wait until the only request is in this stage, and return it."""
    (request,) = eventually(lambda: [one for one in listed(server) if one["stage"] == stage])
    return request


def cancel(server, name, headers=None):
    return server.http.post(
        "/requests/cancel", json={"id": name}, headers=headers or server.as_owner
    )


def assert_released(server):
    def is_idle():
        text = server.http.get("/metrics").text
        names = "leases|requests_in_progress|media_reserved_bytes|sequences{.*}"
        return set(re.findall(rf"^mlxserve_(?:{names}) (\S+)", text, re.MULTILINE)) == {"0.0"}

    eventually(is_idle)
    assert listed(server) == []


def loaded_pid(server, model=VISION):
    server.http.post("/models/load", json={"model": model}).raise_for_status()
    return server.worker(model)["pid"]


@contextlib.contextmanager
def slow_picture():
    """Yield messages with a picture, whose download goes on until the block ends."""
    release = threading.Event()

    def serve(handler):
        release.wait()
        handler.reply(200, encoded(noise(3)))

    with Site({"/a.png": serve}) as web:
        try:
            yield asking(picture(f"{web.url}/a.png"), "What is it?"), release
        finally:
            release.set()


def timed_chat(server, messages=HELLO):
    """A reply's timings, which must fit in the time that the client waited."""
    began = time.perf_counter()
    timings = server.chat(VISION, messages).model_extra["timings"]
    assert sum(timings[name] for name in FIELDS.values()) <= 1000 * (time.perf_counter() - began)
    return timings


def assert_covers(timings, seen):
    """The reply accounts for all the time that the request had spent when it was listed."""
    assert seen["stage"] in seen["stage_seconds"]
    for stage, seconds in seen["stage_seconds"].items():
        assert timings[FIELDS[stage]] >= 1000 * seconds - 1


def test_a_workers_start_is_loading(site, pool):
    site.http.post("/models/unload", json={"model": VISION})
    with stopped(*(child.pid for child in eventually(psutil.Process(site.process.pid).children))):
        reply = pool.submit(timed_chat, site)
        seen = held_in(site, "loading")
    assert (seen["model"], seen["route"], seen["client"]) == (VISION, CHAT, "127.0.0.1")
    assert_covers(reply.result(), seen)
    assert reply.result()["media_ms"] == 0
    stages = ", ".join(rf"{stage} [\d.]+" for stage in FIELDS if stage != "media")
    eventually(lambda: re.search(rf"{seen['id']} 200 POST .* s \({stages}\)", site.log))
    assert (
        f'stage_seconds_count{{model="{VISION}",stage="loading"}}' in site.http.get("/metrics").text
    )


def test_a_busy_worker_is_waiting(site, pool):
    with stopped(loaded_pid(site)):
        reply = pool.submit(timed_chat, site)
        seen = held_in(site, "waiting")
    assert_covers(reply.result(), seen)
    assert (reply.result()["load_ms"], reply.result()["media_ms"]) == (0, 0)


def test_a_download_is_media(site, pool):
    loaded_pid(site)
    with slow_picture() as (messages, release):
        reply = pool.submit(timed_chat, site, messages)
        seen = held_in(site, "media")
        release.set()
        assert_covers(reply.result(), seen)
    assert reply.result()["load_ms"] == 0


def test_a_stream_has_heartbeats_and_later_notices_while_a_clip_is_transcribed(site):
    """The transcript is held until the stream has sent something, and then its worker is lost."""
    loaded_pid(site)
    speech_pid = loaded_pid(site, SPEECH)
    talk = video(clip([noise(1), noise(2)], setup=with_sound(2)))
    body = {"model": VISION, "messages": asking(talk, "Hm?"), "max_tokens": 1}
    with (
        stopped(speech_pid),
        site.http.stream("POST", CHAT, json=body | {"stream": True}) as response,
    ):
        assert response.status_code == 200, response.read()
        lines = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        assert json.loads(next(lines))["choices"][0]["delta"]["content"] == ""
        seen = held_in(site, "media")
        # Killed before the sound has reached it, the worker would just be replaced.
        eventually(lambda: "\nmlxserve_leases 1.0" in site.http.get("/metrics").text)
        os.kill(speech_pid, signal.SIGKILL)
        chunks = list(map(json.loads, lines))
    notices = [notice["message"] for chunk in chunks for notice in chunk.get("notices", [])]
    assert len([notice for notice in notices if "left out the sound" in notice]) == 1
    assert_covers(chunks[-1]["timings"], seen)
    assert chunks[-1]["timings"]["load_ms"] == 0


def test_every_dialect_has_the_timings(server):
    def post(path, **body):
        return server.http.post(path, json={"model": "llama"} | body).json()

    ollama = post("/api/chat", messages=HELLO, stream=False, options={"num_predict": 2})
    total_ms = sum(ollama["timings"][name] for name in FIELDS.values())
    assert ollama["total_duration"] / 1e6 == pytest.approx(total_ms, abs=0.01)
    assert ollama["load_duration"] / 1e6 == pytest.approx(ollama["timings"]["load_ms"], abs=0.01)
    message = {"model": "llama", "messages": HELLO, "max_tokens": 2}
    replies = [
        post("/completion", prompt="Hi", n_predict=2),
        post("/v1/completions", prompt=["Hi", "Hello there"], n=2, max_tokens=2),
        post("/v1/messages", **message),
        server.events("/v1/messages", **message)[-2],
        post("/v1/responses", input="Hi", max_output_tokens=2),
        server.events("/v1/responses", model="llama", input="Hi", max_output_tokens=2)[-1][
            "response"
        ],
    ]
    for reply in replies:
        assert set(FIELDS.values()) <= set(reply["timings"])
        assert reply["timings"]["queue_ms"] > 0 < reply["timings"]["predicted_ms"]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/completion", "prompt"),
        ("/v1/completions", "prompt"),
        (CHAT, None),
        ("/v1/responses", "input"),
    ],
)
def test_return_progress(server, path, field):
    text = f"Progress through {path}. " * 12
    body = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    body |= {"model": "llama", "max_tokens": 2, "max_output_tokens": 2}

    def progress(**options):
        chunks = [chunk for chunk in server.events(path, **body, **options) if chunk != "[DONE]"]
        reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
        return reports, chunks[-1].get("response", chunks[-1])["timings"]

    reports, timings = progress(return_progress=True)
    cached, total = timings["cache_n"], timings["cache_n"] + timings["prompt_n"]
    assert {(report["total"], report["cache"]) for report in reports} == {(total, cached)}
    processed, times = ([report[name] for report in reports] for name in ("processed", "time_ms"))
    assert (processed[0], processed[-1]) == (cached, total)
    assert processed == sorted(set(processed)) and times == sorted(times)
    hits, _ = progress(return_progress=True)
    counts = [(hit["cache"], hit["processed"]) for hit in hits]
    assert counts == [(total - 1, total - 1), (total - 1, total)]
    assert progress()[0] == []


def test_each_prompt_has_its_own_progress(server):
    prompts = ["The first of two", "And a longer second one"]
    body = {"model": "llama", "prompt": prompts, "n_predict": 1, "return_progress": True}
    chunks = server.events("/completion", **body)
    last = {
        chunk["index"]: chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk
    }
    totals = {chunk["index"]: chunk["tokens_evaluated"] for chunk in chunks if chunk["stop"]}
    assert {index: report["processed"] for index, report in last.items()} == totals


def test_a_clients_own_id_is_kept_unless_it_could_forge_a_log_line(server):
    def post(name):
        body = {"model": "llama", "prompt": "Hi", "max_tokens": 1}
        headers = server.http.post(
            "/v1/completions", json=body, headers={"x-request-id": name}
        ).headers
        return headers["x-request-id"], headers["request-id"]

    given, own = post("trace-7f3a:1")
    assert given == "trace-7f3a:1"
    eventually(lambda: f"{own} id=trace-7f3a:1 200 POST /v1/completions" in server.log)
    for name in ("forged 200 POST /", "forged,", "forged\t", "forged" * 22, "forgéd".encode()):
        given, own = post(name + "x" if name == "forged\t" else name)
        assert given == own
    eventually(lambda: f"{own} 200 POST /v1/completions" in server.log)
    assert "forged" not in server.log


def test_only_the_owner_sees_all_and_a_cancel_hits_only_what_it_names(site, pool):
    def post(client):
        body = {"model": VISION, "messages": asking("A secret"), "max_tokens": 1}
        return site.http.post(CHAT, json=body, headers=client | {"x-request-id": "same"})

    with stopped(loaded_pid(site)):
        replies = [pool.submit(post, client) for client in (ALICE, BOB)]
        eventually(lambda: len(listed(site)) == 2)
        (alices,), (bobs,) = listed(site, ALICE), listed(site, BOB)
        assert alices["id"] != bobs["id"] and alices["client"] != bobs["client"]
        assert site.http.get("/requests").json() == {"data": [], "may_cancel": False}
        assert cancel(site, alices["id"], ALICE).status_code == 403

        (model,) = (model for model in site.user.json("ps", *site.at) if model["requests"])
        assert {request["id"] for request in model["requests"]} == {alices["id"], bobs["id"]}
        assert "secret" not in json.dumps(model)
        row = rf"{bobs['id']} +{VISION} +{CHAT} +127.0.0.1 #\w+ \(same\) +[\d:]+ +waiting"
        assert re.search(row, site.user("ps", *site.at).stdout)
        result = site.user("cancel", "same", alices["id"], *site.at)
        assert result.stdout == f"Cancelled {alices['id']}\n"
        assert result.returncode == 1 and "give the server's" in result.stderr
        assert replies[0].result().json()["error"]["code"] == "cancelled"
    assert replies[1].result().status_code == 200
    assert_fails(site.user("cancel", bobs["id"], *site.at), "no request")
    assert_released(site)


def test_the_official_clients_do_not_retry_a_cancelled_request(site, pool):
    client, claude = (each.with_options(max_retries=2) for each in (site.client, site.anthropic))
    sound = ("a.wav", recording(chirps(1)))
    calls = [
        lambda: client.chat.completions.create(model=VISION, messages=HELLO),
        lambda: client.chat.completions.create(model=VISION, messages=HELLO, stream=True),
        lambda: client.responses.create(model=VISION, input="Hi"),
        lambda: claude.messages.create(model=VISION, messages=HELLO, max_tokens=4),
        lambda: client.audio.transcriptions.create(model=SPEECH, file=sound),
    ]
    with stopped(loaded_pid(site), loaded_pid(site, SPEECH)):
        for call in calls:
            reply = pool.submit(call)
            (request,) = eventually(lambda: listed(site))
            assert cancel(site, request["id"]).status_code == 200
            error = reply.exception()
            assert isinstance(error, openai.APIStatusError | anthropic.APIStatusError)
            assert (error.status_code, error.response.headers["request-id"]) == (499, request["id"])
    assert_released(site)


def test_a_cancel_ends_a_download(site, pool):
    with slow_picture() as (messages, _):
        reply = pool.submit(site.chat, VISION, messages)
        cancel(site, held_in(site, "media")["id"])
        assert reply.exception().code == "cancelled"
        assert_released(site)


def test_a_cancel_ends_a_stream_that_is_decoding(site):
    """The worker is stopped once it has decoded a little, so that the answer cannot end first."""
    pid = loaded_pid(site)
    with site.endless(VISION) as stream, stopped(pid):
        seen = held_in(site, "decoding")
        assert seen["completion_tokens"] > 0 < seen["tokens_per_second"]
        assert seen["processed_tokens"] == seen["prompt_tokens"]
        cancel(site, seen["id"])
        with pytest.raises(openai.APIError, match="cancelled"):
            list(stream)
    assert_released(site)


def test_a_cancel_over_grpc_is_an_abort(site):
    pid = loaded_pid(site)
    with Fleet(site) as fleet:
        with stopped(pid):
            waiting = fleet.start(VISION, metadata=[("x-request-id", "from-the-fleet")])
            seen = held_in(site, "waiting")
            assert seen["client_request_id"] == "from-the-fleet"
            cancel(site, seen["id"])
            assert waiting.code() is grpc.StatusCode.CANCELLED
            assert ("x-request-id", "from-the-fleet") in waiting.trailing_metadata()
        decoding = fleet.endless(VISION)
        with stopped(pid):
            cancel(site, listed(site)[0]["id"])
            assert list(decoding)[-1].finished.reason == pb.FINISH_REASON_CANCELLED
    assert_released(site)


def test_run_says_what_it_waits_for_and_erases_that(site):
    model = site.user.home / "models" / VISION
    pid = loaded_pid(site)
    with contextlib.ExitStack() as stack:
        with stopped(pid):
            words = "run", model, "Hi", "-n", 1, *site.at
            terminal = stack.enter_context(site.user.terminal(*words))
            terminal.expect(r"\r\x1b\[KWaiting for the model, \d+ s")
        terminal.expect("1 generated")
    *_, after_erasing = terminal.before.split("\r\x1b[K")
    assert "\x1b[K" in terminal.before and not re.search(r", \d+ s", after_erasing)


def test_a_transcription_is_listed_with_its_seconds_of_sound(site):
    """So much sound outlasts the few steps that the worker takes before it is stopped."""
    pid = loaded_pid(site, SPEECH)
    form = {"data": {"model": SPEECH, "stream": "true"}}
    form["files"] = {"file": ("a.wav", recording(np.tile(babble(4), 600)))}
    with site.http.stream("POST", "/v1/audio/transcriptions", **form) as response, stopped(pid):
        seen = held_in(site, "decoding")
        assert seen["progress"]["done"] < seen["progress"]["total"] >= 2400
        assert seen["progress"]["unit"] == "seconds" and seen["stage_seconds"]["media"] > 0
        cancel(site, seen["id"])
        *_, last = filter(None, response.iter_lines())
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "cancelled"
    assert_released(site)


def test_a_reply_with_no_timings_has_them_in_a_header(site):
    site.http.post("/models/unload", json={"model": SPEECH})
    form = {"data": {"model": SPEECH, "response_format": "srt"}}
    form["files"] = {"file": ("a.wav", recording(chirps(1)))}
    began = time.perf_counter()
    header = site.http.post("/v1/audio/transcriptions", **form).headers["server-timing"]
    times = dict(entry.split(";dur=") for entry in header.split(", "))
    assert list(times) == ["waiting", "loading", "media", "decoding"]
    assert sum(map(float, times.values())) <= 1000 * (time.perf_counter() - began)


def assert_socket_is_cancelled(site, socket, name):
    assert site.user("cancel", name, *site.at).stdout == f"Cancelled {name}\n"
    assert socket.until("error")["error"]["code"] == "cancelled"
    with pytest.raises(ConnectionClosedError, match="1008"):
        socket.next()
    assert_released(site)


def test_live_transcription_is_listed_and_can_be_cancelled(site):
    with connect(site, SPEECH) as socket:
        socket.append(chirps(2))
        socket.commit()
        socket.until("conversation.item.done")
        seen = held_in(site, "live")
        assert (seen["model"], seen["route"]) == (SPEECH, "/v1/realtime")
        assert seen["progress"]["total"] == pytest.approx(len(chirps(2)) / 16000, abs=0.1)
        assert listed(site, ALICE) == []
        assert_socket_is_cancelled(site, socket, seen["id"])
    eventually(lambda: re.search(rf"{seen['id']} 101 SOCKET .*cancelled.*live", site.log))


def test_a_conversation_is_listed_with_all_of_its_models(site):
    with converse(site, VISION, output_modalities=["text"], max_output_tokens=1) as talker:
        talker.append(np.zeros(1600, "<i2"))
        talker.write("Hi")
        talker.respond()
        seen = held_in(site, "live")
        assert (seen["model"], seen["other_models"]) == (VISION, [SPEECH])
        table = site.user("ps", *site.at).stdout
        assert re.search(rf"{VISION}, {SPEECH} +/v1/realtime", table)
        assert re.search(rf"^{SPEECH} +loaded .* [1-9] +-$", table, re.MULTILINE)
        assert_socket_is_cancelled(site, talker, seen["id"])


def test_a_near_miss_in_a_picture_or_in_the_tools_beside_one(site):
    def near_miss(first=1, second=2, version=1):
        story = "The rest of it stays as it was. " * 12
        messages = [
            *asking(picture(encoded(noise(first))), "hi"),
            {"role": "assistant", "content": "Hello"},
            *asking(picture(encoded(noise(second))), story),
        ]
        tools = [{"type": "function", "function": {"name": "look", "description": f"v{version}"}}]
        reply = site.chat(VISION, messages, tools=tools, max_tokens=1, cache_salt="pictures")
        missed = reply.model_extra["timings"].get("near_miss", {})
        return missed.get("in_tools") or missed.get("message")

    assert near_miss() is None
    assert near_miss(second=3) == 2
    assert near_miss(first=4) == 0
    assert near_miss(version=2) is True


def test_a_server_from_before_an_upgrade_is_said_to_be_one(release, tmp_path):
    user = User(tmp_path, MLXSERVE_CONFIG=tmp_path / "config.toml")
    (tmp_path / "config.toml").touch()
    with Server("--models-dir", tmp_path, PYTHONPATH=release, **user.variables) as old:
        at = "--port", old.http.base_url.port
        assert_fails(user("ps", *at), "runs an older mlxserve", "service restart")
        # It knows no named keys, so it would go on asking for none.
        assert "runs an older mlxserve" in user("keys", "add", "alice", *at).stderr
