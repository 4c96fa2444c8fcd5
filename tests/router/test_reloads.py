"""What answers is what is on disk: files that change under a model, before or after it loads."""

import concurrent.futures
import shutil

import mlx.core as mx
import openai
import psutil
import pytest

from tests.support import checkpoints
from tests.support.hub import cached
from tests.support.server import Server, eventually

PROMPT = "A prompt that is long enough to be written to the disk cache. " * 4
RELOAD = "will reload once its requests end: its files have changed"


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """A server with room for one model and a disk cache, and two sets of weights to give it."""
    home = tmp_path_factory.mktemp("reloads")
    folder = home / "models"
    checkpoints.copy(models / "llama", folder / "old")
    weights = mx.load(str(models / "llama" / "model.safetensors"))
    other = {name: w[::-1] if "proj" in name else w for name, w in weights.items()}
    new = checkpoints.copy(models / "llama", folder / "new")
    mx.save_safetensors(str(new / "model.safetensors"), other)
    flags = "--models-dir", folder, "--models-max", 1, "--cache-dir", home / "cache"
    with Server(*flags, "--disk-cache-size", "100MB", "--trust-remote-code") as server:
        server.folder = folder
        server.old, server.new = answer(server, "old"), answer(server, "new")
        assert server.old != server.new
        yield server


def ask(server, name):
    return server.complete(name, PROMPT, max_tokens=4, temperature=0, logprobs=0)


def answer(server, name):
    return pytest.approx(ask(server, name).choices[0].logprobs.token_logprobs, abs=1e-3)


def answers(server, name, expected):
    return ask(server, name).choices[0].logprobs.token_logprobs == expected


def copy_of_old(server, name):
    return checkpoints.copy(server.folder / "old", server.folder / name)


def rename_new_weights_into(server, folder):
    shutil.copyfile(server.folder / "new" / "model.safetensors", folder / ".weights")
    (folder / ".weights").replace(folder / "model.safetensors")


def publish(server, source, revision):
    """Write a revision into a Hub cache, and point `main` at it, as a pull does."""
    files = {file.name: file.read_bytes() for file in (server.folder / source).iterdir()}
    repository = cached(server.folder, "org/pulled", files, revision).parents[1]
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(revision)
    return repository


def test_replaced_files_reload_a_model_when_its_requests_end(served):
    folder = copy_of_old(served, "replaced")
    with served.endless("replaced") as running:
        pid = served.worker("replaced")["pid"]
        for name in (".DS_Store", "README.md", "log.txt"):
            (folder / name).write_text("of no account")
        whole = (folder / "model.safetensors").read_bytes()
        assert answers(served, "replaced", served.old) and RELOAD not in served.log

        (folder / "model.safetensors").write_bytes(whole[:-9])
        assert answers(served, "replaced", served.old)
        assert "replaced keeps its old weights" in served.log

        rename_new_weights_into(served, folder)
        eventually(lambda: f"replaced {RELOAD}" in served.log)
        assert next(running).choices and psutil.pid_exists(pid)
    eventually(lambda: served.worker("replaced").get("pid") not in (None, pid))
    assert answers(served, "replaced", served.new)


def test_the_next_request_after_a_pull_gets_the_new_revision(served):
    publish(served, "old", "one")
    assert answers(served, "org/pulled", served.old)
    publish(served, "new", "two")
    assert answers(served, "org/pulled", served.new)
    assert list(served.states().values()).count("loaded") == 1


def test_the_model_of_m_follows_its_files_too(served):
    link = served.folder.parent / "current"
    link.symlink_to(served.folder / "old")
    with Server("-m", link) as only:
        assert answers(only, "any", served.old)
        link.unlink()
        link.symlink_to(served.folder / "new")
        assert answers(only, "any", served.new)
        assert only.worker("old")["expires_in"] is None
        assert only.http.get("/health").status_code == 200


def test_weights_that_arrive_during_a_load_never_get_the_old_ones_cache(served):
    folder = copy_of_old(served, "raced")
    shutil.copyfile(served.folder / "new" / "model.safetensors", folder / ".weights")
    # The loader runs this once it has opened the weights, and before the disk cache is named.
    (folder / "own.py").write_text(
        "import contextlib, os\n"
        "from mlx_lm.models.llama import Model, ModelArgs\n"
        "with contextlib.suppress(FileNotFoundError):\n"
        f"    os.replace('{folder}/.weights', '{folder}/model.safetensors')\n"
    )
    checkpoints.write_json(folder / "config.json", model_file="own.py")
    assert answers(served, "raced", served.new)
    assert served.http.post("/models/unload", json={"model": "raced"}).status_code == 200
    reply = ask(served, "raced")
    assert reply.usage.prompt_tokens_details.cached_tokens > 128
    assert reply.choices[0].logprobs.token_logprobs == served.new


def test_a_model_that_is_deleted_while_requests_wait_for_it_is_not_found(served):
    folder = copy_of_old(served, "deleted")
    with concurrent.futures.ThreadPoolExecutor() as pool, served.endless("raced") as running:
        waiting = [pool.submit(ask, served, "deleted") for _ in range(2)]
        eventually(lambda: "waiting_for_room 2" in served.http.get("/metrics").text)
        shutil.rmtree(folder)
        for request in waiting:
            with pytest.raises(openai.NotFoundError, match="deleted was deleted") as raised:
                request.result()
            assert str(served.folder) not in raised.value.message
        assert next(running).choices
