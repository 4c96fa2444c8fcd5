"""Managing a running server: the owner's token, pulls, deletions and live settings."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import pytest

from tests.support.hub import MODEL, WEIGHTS, assert_fails, cached, changed, interrupted, write
from tests.support.owner import SETTINGS, owned_server
from tests.support.server import HELLO, Server, eventually

# Large enough that some of it is on disk when its transfer stalls halfway.
BIG = changed({"notes.txt": bytes(24 * 2**20)})


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("owner")
    shutil.copytree(models / "llama", home / "models" / "llama")
    with owned_server(home, "--models-dir", home / "models", "--max-batch", 4) as server:
        server.folder = home / "models"
        yield server


@pytest.fixture
def owner(site):
    with httpx.Client(
        base_url=site.url, headers=site.as_owner, timeout=120, trust_env=False
    ) as http:
        yield http


@pytest.fixture
def edit(site, owner):
    """A function that saves the file, and waits until the server has taken it or refused it."""
    saves = iter(range(1, 100))

    def save(text):
        # A change that is easy to see tells when the rest has been read.
        marker, logged = f"mark-{next(saves)}", len(site.log)
        site.settings.write_text(f'{SETTINGS}allowed_host = "{marker}"\n{text}')
        eventually(
            lambda: (
                site.http.get("/health", headers={"host": marker}).is_success
                or "not applied" in site.log[logged:]
            )
        )
        return site.log[logged:]

    yield save
    save("")


def pull_of(owner, name):
    return {pull["model"]: pull for pull in owner.get("/models/pulls").json()["data"]}.get(name, {})


def test_an_ordinary_client_changes_nothing(site):
    site.hub.repositories["org/wanted"] = MODEL
    for headers in {}, {"x-api-key": site.token[:-1]}:
        for path in "search", "preview", "pull", "pull/cancel", "delete", "settings":
            reply = site.http.post(f"/models/{path}", json={"model": "org/wanted"}, headers=headers)
            assert reply.status_code == 403
        for path in "/models/pulls", "/settings", "/models/settings?model=llama":
            assert site.http.get(path, headers=headers).status_code == 403
    with ollama.Client(site.url) as client:
        with pytest.raises(ollama.ResponseError, match="--allow-management"):
            client.pull("org/wanted")
        with pytest.raises(ollama.ResponseError, match="--allow-management"):
            client.delete("llama")
    assert "org/wanted" not in site.models()
    assert "llama" in site.models()


def test_the_token_is_private(site, owner):
    file = site.user.home / "mlxserve" / "owner-token"
    assert file.stat().st_mode & 0o777 == 0o600
    assert site.token not in site.log
    assert owner.get("/access").json()["owner"]
    file.chmod(0o644)
    assert not owner.get("/access").json()["owner"]
    file.chmod(0o600)


def test_open_hands_the_link_to_the_browser(site, tmp_path):
    browser, port = tmp_path / "browser", site.http.base_url.port
    browser.write_text(f'#!/bin/sh\nprintf %s "$1" > {tmp_path}/opened\n')
    browser.chmod(0o700)
    result = site.user("open", "--port", port, BROWSER=browser)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", f"Opened {site.url}\n")
    assert (tmp_path / "opened").read_text() == f"{site.url}/#owner={site.token}"
    other = site.hub.url.rpartition(":")[2]
    assert_fails(site.user("open", "--port", other, BROWSER=browser), "is not mlxserve")


def test_the_verdict_comes_before_the_weights(site, owner):
    site.hub.repositories["Org/Fine"] = MODEL
    site.hub.repositories["org/odd"] = changed({"config.json": b'{"model_type": "unheard_of"}'})
    site.hub.sent.clear()
    fine = owner.post("/models/preview", json={"model": " https://huggingface.co/org/fine "}).json()
    assert (fine["model"], fine["task"], fine["problem"]) == ("Org/Fine", "chat", None)
    assert fine["download_bytes"] == sum(map(len, MODEL.values()))
    assert fine["size_bytes"] == len(WEIGHTS)
    assert owner.post("/models/preview", json={"model": "org/odd"}).json()["problem"]["fatal"]
    owner.post("/models/pull", json={"model": "org/odd"})
    assert "unheard_of" in eventually(lambda: pull_of(owner, "org/odd")["error"])
    assert "model.safetensors" not in dict(site.hub.sent)
    assert not list(site.folder.glob("models--*"))
    for body in {"model": "../etc"}, {"model": "org/fine", "trust_remote_code": True}:
        assert owner.post("/models/pull", json=body).status_code == 400


def test_a_pull_is_cancelled_resumed_served_and_deleted(site, owner):
    site.hub.repositories["org/big"], body = BIG, {"model": "org/big"}
    site.hub.stalls["notes.txt"] = 12 * 2**20
    assert owner.post("/models/pull", json=body).status_code == 202
    eventually(lambda: pull_of(owner, "org/big")["received_bytes"] > 2**20)
    assert "being pulled" in owner.post("/models/delete", json=body).text
    owner.post("/models/pull/cancel", json=body).raise_for_status()
    assert pull_of(owner, "org/big")["state"] == "paused"
    assert "org/big" not in site.models()
    # A server that has forgotten it, as after a restart, finds it on the disk.
    owner.post("/models/pull/cancel", json=body)
    assert pull_of(owner, "org/big")["state"] == "paused"

    owner.post("/models/pull", json=body)
    eventually(lambda: pull_of(owner, "org/big")["state"] == "done")
    assert dict(site.hub.sent)["notes.txt"] > 0
    assert "org/big" in site.models()

    plan = owner.post("/models/delete", json=body | {"dry_run": True}).json()
    assert plan["folder"] == str(site.folder / "models--org--big")
    assert plan["size_bytes"] > len(BIG["notes.txt"])
    assert "org/big" in site.models()
    owner.post("/models/delete", json=body).raise_for_status()
    assert "org/big" not in site.models()
    assert not pull_of(owner, "org/big")


def test_deleting_follows_the_rules_of_rm(site, owner, tmp_path):
    elsewhere = write(tmp_path / "elsewhere")
    (site.folder / "linked").symlink_to(elsewhere)
    write(site.folder / "org" / "short")
    for name, status in (str(elsewhere), 400), ("short", 404), ("", 404):
        assert owner.post("/models/delete", json={"model": name}).status_code == status
    assert owner.post("/models/delete", json={"model": "linked"}).json()["only_link"]
    assert not (site.folder / "linked").is_symlink()
    assert (elsewhere / "config.json").exists()


def test_a_name_in_two_folders_deletes_the_one_that_was_meant_and_only_once(site, owner, edit):
    def delete(**body):
        return owner.post("/models/delete", json={"model": "org/twin"} | body)

    hub, flat = cached(site.folder, "org/twin").parents[1], write(site.folder / "org" / "twin")
    shown = delete(dry_run=True).json()["folder"]
    assert shown == str(hub)
    assert [delete(folder=shown).status_code for _ in range(2)] == [200, 404]
    assert flat.exists() and not hub.exists()

    interrupted(site.folder, "org/twin")
    assert "say which" in delete().text
    edit("allow_management = true")
    with ollama.Client(site.url) as client:
        client.delete("org/twin")
    assert hub.exists() and not flat.exists()
    assert delete().json()["unfinished"]
    assert not hub.exists()


def test_a_drafter_that_the_settings_name_is_not_deleted(site, owner, edit):
    write(site.folder / "helper")
    edit('[models.other]\ndraft_model = "helper"')
    refusal = owner.post("/models/delete", json={"model": "helper"}).json()["error"]["message"]
    assert "`draft_model` of other" in refusal

    # If another program deletes it, the other settings still apply and the server still starts.
    shutil.rmtree(site.folder / "helper")
    edit('models_max = 7\n[models.other]\ndraft_model = "helper"')
    assert site.http.get("/props").json()["max_instances"] == 7
    assert "runs without its drafter" in str(owner.get("/settings").json()["warnings"])
    with Server("--models-dir", site.folder, **site.user.variables) as restarted:
        eventually(lambda: "runs without its drafter" in restarted.log)


def test_a_deletion_that_times_out_leaves_the_model_as_it_was(site, owner, edit):
    edit("queue_timeout = 0.2")
    with site.endless("llama"):
        pid = site.worker("llama")["pid"]
        assert "was not deleted" in owner.post("/models/delete", json={"model": "llama"}).text
    site.chat("llama")
    assert site.worker("llama")["pid"] == pid


def test_a_request_that_comes_during_a_deletion_does_not_load_the_model_again(site, owner):
    shutil.copytree(site.folder / "llama", site.folder / "doomed")
    body = {"model": "doomed", "messages": HELLO, "max_tokens": 1}

    def is_waiting():
        return "waiting_for_room 1" in site.http.get("/metrics").text

    def ask_until_refused():
        while (reply := site.http.post("/v1/chat/completions", json=body)).is_success:
            pass
        return reply

    with ThreadPoolExecutor() as pool:
        with site.endless("doomed"):
            deletion = pool.submit(owner.post, "/models/delete", json={"model": "doomed"})
            refusal = pool.submit(ask_until_refused)
            eventually(is_waiting)
        assert deletion.result().is_success
        assert "doomed" not in site.models()
        assert refusal.result().status_code == 404
        assert str(site.folder) not in refusal.result().text


def test_ollamas_client_pulls_and_deletes(site, owner, edit):
    edit("allow_management = true")
    site.hub.repositories["org/front"] = BIG
    site.hub.stalls["notes.txt"] = 12 * 2**20
    with ollama.Client(site.url) as client:
        stream = client.pull("hf.co/org/front:latest", stream=True)
        part = next(progress for progress in stream if (progress.completed or 0) > 2**20)
        assert part.completed < len(BIG["notes.txt"]) < part.total
        stream.close()
        eventually(lambda: pull_of(owner, "org/front")["state"] == "paused")

        *_, last, end = client.pull("hf.co/org/front:latest", stream=True)
        assert (last.completed, last.digest, end.status) == (last.total, part.digest, "success")
        assert client.show("hf.co/org/front").details.family == "llama"
        del site.hub.repositories["org/front"]
        assert client.pull("org/front").status == client.pull("llama").status == "success"
        assert client.delete("org/front:latest").status == "success"
        with pytest.raises(ollama.ResponseError, match="no such model"):
            list(client.pull("org/front", stream=True))
        with pytest.raises(ollama.ResponseError) as refusal:
            client.delete("org/front")
        assert refusal.value.status_code == 404
    assert site.http.post("/models/settings", json={"settings": {}}).status_code == 403


def test_the_servers_settings_apply_live(site, owner, edit):
    log = edit("max_messages = 1\nport = 1\ngrpc_port = 1\nmax_batch = 2")
    body = {"model": "llama", "messages": HELLO * 2}
    assert "--max-messages" in owner.post("/v1/chat/completions", json=body).text
    assert "Restart the server to apply grpc_port\n" in log
    assert "overrides the edit of max_batch" in log
    assert owner.get("/settings").json()["needs_restart"] == ["grpc_port"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_mesages = 9", "did you mean `max_messages`"),
        ('[models.llama]\nchat_template = "absent.jinja"', "cannot be read"),
        ('[models.llama]\ndraft_model = "org/draft"', "mlxserve pull org/draft"),
    ],
)
def test_a_broken_edit_changes_nothing(site, owner, edit, text, cause):
    edit("models_max = 3")
    assert cause in edit(f"models_max = 5\n{text}")
    assert cause in owner.get("/settings").json()["error"]
    assert site.http.get("/props").json()["max_instances"] == 3


def test_no_route_sets_code_paths_the_key_or_the_address(site, owner):
    before = site.settings.read_text()
    paths = "chat_template", "adapter", "hostfile", "draft_model", "models_dir", "cache_dir"
    access = "api_key", "host", "port", "allow_management"
    for name in "trust_remote_code", "Trust-Remote-Code", *paths, *access:
        body = {"model": "llama", "settings": {"top_k": 1, name: "1"}}
        assert owner.post("/models/settings", json=body).status_code == 403
    assert site.settings.read_text() == before


def test_a_model_reloads_only_if_it_must_and_after_its_requests(site, owner, edit):
    def change(**settings):
        reply = owner.post("/models/settings", json={"model": "llama", "settings": settings})
        return {field["name"]: field["value"] for field in reply.json()["settings"]}

    asked = {"model": "llama", "ttl": 77, "max_batch": 4, "kv_bits": 4, "trust_remote_code": True}
    assert site.http.post("/models/load", json=asked).json()["ignored"] == list(asked)[-2:]
    worker = site.worker("llama")
    assert 0 < worker["expires_in"] <= 77

    edit('pooling = "cls"\n[models.llama]\ntemperature = 0  # greedy\nmax_tokens = 3\npin = true')
    replies = [site.chat("llama", max_tokens=None, seed=seed) for seed in (1, 2)]
    assert replies[0].choices == replies[1].choices
    assert replies[0].usage.completion_tokens == 3
    assert site.worker("llama")["pid"] == worker["pid"]
    assert site.worker("llama")["expires_in"] is None

    assert change(max_tokens=None)["max_tokens"] is None
    with ThreadPoolExecutor() as pool:
        with site.endless("llama") as stream:
            assert change(context_length="64")["context_length"] == "64"
            later = pool.submit(site.chat, "llama", max_tokens=None, ignore_eos=True)
            assert next(stream).choices[0].finish_reason is None
            assert site.worker("llama")["pid"] == worker["pid"]
        assert later.result().usage.total_tokens == 64
    assert site.settings.read_text().endswith("0  # greedy\npin = true\ncontext_length = 64\n")
    owner.post("/models/delete", json={"model": "llama"}).raise_for_status()
    assert "llama" not in site.models()


def test_a_search_and_an_ollama_name_download_nothing(site, owner, models):
    site.hub.publish("org/Gemma-3-4B-it-4bit", gigabytes=0.5)
    site.hub.repositories["org/gemma-3-4b-it-GGUF"] = {"q4.gguf": b""}
    site.hub.sent.clear()
    (found,) = owner.post("/models/search", json={"query": "gemma3"}).json()["data"]
    assert (found["task"], found["size_bytes"], found["fits"]) == ("chat", 2**29, True)
    for body in {"query": " "}, {"query": "x" * 999}, {"query": "x", "limit": 51}:
        assert owner.post("/models/search", json=body).status_code == 400
    with ollama.Client(site.url, headers=site.as_owner) as client:
        for name in "gemma3:4b-it-q4_K_M", "gemma3", "hf.co/org/gemma-3-4b-it-GGUF":
            with pytest.raises(ollama.ResponseError, match=found["id"]):
                client.pull(name)
            assert found["id"] in owner.post("/models/preview", json={"model": name}).text
    shutil.copytree(models / "llama", site.folder / "local")
    assert "already here" in owner.post("/models/pull", json={"model": "local:latest"}).text
    assert dict(site.hub.sent).keys() == {"config.json"}
