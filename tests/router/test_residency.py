"""Loading, evicting and unloading, on a real server."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support import checkpoints
from tests.support.server import Server, eventually


def loaded(server):
    return {name for name, state in server.states().items() if state != "unloaded"}


@contextlib.contextmanager
def watching(server):
    """Yield a function that reads the next changes from /models/sse."""
    with server.http.stream("GET", "/models/sse") as response:
        events = (json.loads(line[5:]) for line in response.iter_lines() if line[:5] == "data:")
        changes = ((event["model"], event["data"]["status"]) for event in events)
        yield lambda count: [next(changes) for _ in range(count)]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    for name in "abc":
        checkpoints.copy(models / "llama", folder / name)
    (folder / "alias").symlink_to(folder / "a")
    return folder


@pytest.fixture(scope="module")
def _two_slot_server(folder):
    with Server("--models-dir", folder, "--models-max", 2) as server:
        yield server


@pytest.fixture
def two_slots(_two_slot_server):
    """A server with --models-max 2, and nothing loaded."""
    for name in loaded(_two_slot_server):
        _two_slot_server.http.post("/models/unload", json={"model": name}).raise_for_status()
    return _two_slot_server


def test_requests_under_any_name_share_one_load_whatever_rescans_meanwhile(two_slots):
    with watching(two_slots) as changes, ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(two_slots.chat, name) for name in ("a", "A", "alias") * 2]
        eventually(lambda: two_slots.models() and all(reply.done() for reply in replies))
        assert {reply.result().model for reply in replies} == {"a"}
        two_slots.http.post("/models/unload", json={"model": "ALIAS"})
        assert changes(3) == [("a", "loading"), ("a", "loaded"), ("a", "unloaded")]


def test_load_and_unload_start_and_end_a_process(two_slots):
    assert two_slots.http.post("/models/load", json={"model": "b"}).json() == {"success": True}
    assert two_slots.states() == {"a": "unloaded", "b": "loaded", "c": "unloaded"}
    pid = two_slots.worker("b")["pid"]
    assert psutil.Process(pid).ppid() == two_slots.process.pid
    assert two_slots.http.post("/models/unload", json={"model": "b"}).json() == {"success": True}
    assert not psutil.pid_exists(pid)
    assert loaded(two_slots) == set()


def test_the_least_recently_used_idle_model_makes_way(two_slots):
    for name in "abac":
        two_slots.chat(name)
    assert loaded(two_slots) == {"a", "c"}
    with two_slots.endless("a"):
        two_slots.chat("c")
        two_slots.chat("b")
        assert loaded(two_slots) == {"a", "b"}


def test_a_bad_request_or_the_tokenizer_loads_and_evicts_nothing(two_slots, folder):
    two_slots.chat("a")
    two_slots.chat("b")
    checkpoints.copy(folder / "a", folder / "odd", model_type="resnet")
    with pytest.raises(openai.BadRequestError, match="'resnet', which is no chat model"):
        two_slots.chat("odd")
    shutil.rmtree(folder / "odd")
    with pytest.raises(openai.BadRequestError):
        two_slots.complete("c", [9999], stream=True)
    assert two_slots.http.post("/tokenize", json={"model": "c", "content": "A"}).json()[
        "tokens"
    ] == [65]
    assert loaded(two_slots) == {"a", "b"}


def test_a_request_waits_for_a_busy_model_to_finish(two_slots):
    with two_slots.endless("a"), two_slots.endless("b") as busy, ThreadPoolExecutor() as pool:
        waiting = pool.submit(two_slots.chat, "c")
        two_slots.http.post("/tokenize", json={"model": "c", "content": ""})
        for _ in range(50):
            next(busy)
        assert not waiting.done()
        assert loaded(two_slots) == {"a", "b"}
        busy.close()
        assert waiting.result().model == "c"
        assert loaded(two_slots) == {"a", "c"}


def test_a_request_during_an_unload_never_makes_a_second_copy(two_slots):
    with (
        two_slots.endless("a") as busy,
        watching(two_slots) as changes,
        ThreadPoolExecutor() as pool,
    ):
        first = two_slots.worker("a")["pid"]
        unloading = pool.submit(two_slots.http.post, "/models/unload", json={"model": "a"})
        for _ in range(200):
            next(busy)
        asking = pool.submit(two_slots.chat, "a")
        two_slots.http.post("/tokenize", json={"model": "a", "content": ""})
        assert not unloading.done()
        assert not asking.done()
        assert two_slots.worker("a")["pid"] == first
        assert two_slots.chat("b").choices, "another model does not queue behind that request"
        busy.close()
        assert unloading.result().status_code == 200
        assert asking.result().model == "a"
        assert changes(5)[2:] == [("a", "unloaded"), ("a", "loading"), ("a", "loaded")]
        assert not psutil.pid_exists(first)


def test_a_checkpoint_that_changes_before_it_loads_is_read_afresh(two_slots, folder):
    template = folder / "c" / "chat_template.jinja"
    template.write_text("{% if")
    with pytest.raises(
        openai.InternalServerError, match=r"chat_template\.jinja: .*not valid Jinja"
    ):
        two_slots.chat("c")
    template.write_text(checkpoints.TEMPLATE)
    assert two_slots.chat("c").choices


def test_models_come_and_go_without_a_restart(two_slots, folder):
    checkpoints.copy(folder / "a", folder / "org" / "new")
    assert (
        two_slots.chat("org/new").model
        == two_slots.client.models.retrieve("org/new").id
        == "org/new"
    )
    shutil.rmtree(folder / "org")
    assert two_slots.chat("org/new").choices
    two_slots.http.post("/models/unload", json={"model": "org/new"})
    assert [model.id for model in two_slots.client.models.list()] == ["a", "b", "c"]


@pytest.mark.parametrize(("flag", "value"), [("--models-max", 1), ("--memory-limit", "300MB")])
def test_after_the_queue_timeout_a_503_names_the_holder_and_the_setting(folder, flag, value):
    with Server("--models-dir", folder, flag, value, "--queue-timeout", 0.2) as server:
        with server.endless("a"):
            for stream in (False, True):
                with pytest.raises(openai.APIStatusError, match=f"held by a.*{flag}") as raised:
                    server.chat("b", stream=stream)
                assert raised.value.status_code == 503
        eventually(lambda: not server.worker("a")["running"])
        server.chat("b")
        assert loaded(server) == {"b"}


def test_an_absent_folder_is_a_message_and_may_appear_later(models, tmp_path):
    with Server("--models-dir", tmp_path / "usb") as server:
        assert "usb does not exist" in server.log
        assert "usb does not exist" in server.http.get("/models").json()["warnings"][0]
        with pytest.raises(openai.NotFoundError, match="a models folder is missing"):
            server.chat("a")
        checkpoints.copy(models / "llama", tmp_path / "usb" / "a")
        assert server.states() == {"a": "unloaded"}
