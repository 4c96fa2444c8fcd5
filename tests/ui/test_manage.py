"""Getting, configuring and deleting models from the page."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support import families
from tests.support.hub import cached, changed, interrupted
from tests.support.owner import SETTINGS, files_of, owned_server
from tests.support.processes import stopped
from tests.support.server import eventually
from tests.ui.driver import PHONE, reload

# A tiny model's prefill is over too soon to be seen.
STALL_IN_PREFILL = """() => {
    const prompt_progress = { total: 9000, processed: 2048 };
    const chunk = { choices: [], stage: "prefill", prompt_progress };
    const bytes = new TextEncoder().encode(`data: ${JSON.stringify(chunk)}\\n\\n`);
    const stream = new ReadableStream({ start: (controller) => controller.enqueue(bytes) });
    const real = fetch;
    window.fetch = async (path, options) =>
        path.endsWith("chat/completions") ? new Response(stream) : real(path, options);
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with a key and no models, beside a Hub that has one."""
    home = tmp_path_factory.mktemp("owner")
    families.build(home / "talker", "qwen3", "Welcome aboard")
    (home / "models").mkdir()
    with owned_server(home, "--models-dir", home / "models", "--api-key", "secret") as server:
        files = files_of(home / "talker") | {"notes.txt": bytes(24 * 2**20)}
        server.hub.repositories["org/talker"] = files
        server.hub.repositories["org/odd"] = changed({"config.json": b'{"model_type": "odd"}'})
        server.client.api_key = "secret"
        server.folder = home / "models"
        server.http.headers.update(server.as_owner)
        yield server


def check(user, name):
    user.page.get_by_label("Its id or address").fill(name)
    user.button("Check").click()
    return user.page.locator("#verdict")


def make_edit_and_delete_a_preset(user, site):
    page, name = user.page, "<b>poet</b>:v1"
    body = {"model": name, "messages": [{"role": "user", "content": "?"}]}
    dialog, row = page.get_by_role("dialog"), page.get_by_role("listitem", name=name)
    user.button("New preset").click()
    dialog.get_by_label("Name", exact=True).fill("org/talker")
    dialog.get_by_label("System prompt").fill("Rhyme.")
    user.button("Create").click()
    expect(dialog.get_by_role("alert")).to_contain_text("its name is taken")
    user.excuse(400)
    dialog.get_by_label("Name", exact=True).fill(name)
    user.button("Create").click()
    expect(row).to_contain_text("preset of org/talker")
    row.get_by_role("button", name="Edit the preset").click()
    expect(dialog.get_by_label("System prompt")).to_have_value("Rhyme.")
    dialog.get_by_label("System prompt").fill("Rhyme less.")
    user.button("Save").click()
    expect(dialog).to_have_count(0)
    assert "Rhyme less." in site.http.post("/apply-template", json=body).json()["prompt"]
    row.get_by_role("button", name="Edit the preset").click()
    dialog.get_by_label("Name", exact=True).fill("bard")
    user.button("Save").click()
    expect(row).to_have_count(0)
    assert list(site.models()) == ["org/talker", "bard"]

    with site.settings.open("a") as file:
        file.write('[presets."<i>lost"]\nmodel = "absent"\n')
    lost = page.get_by_role("listitem", name="<i>lost")
    expect(lost).to_contain_text("absent, is not among")
    for row in (page.get_by_role("listitem", name="bard"), lost):
        row.get_by_role("button", name="Delete").click()
        dialog.get_by_role("button", name="Delete").click()
        expect(row).to_have_count(0)
        expect(dialog).to_have_count(0)
    assert "presets" not in site.settings.read_text()


def test_a_newcomer_gets_a_model_an_answer_and_its_settings_and_deletes_it(visit, site):
    user, link = visit(knows_key=False), f"{site.url}/#owner={site.token}"
    user.page.goto(link)
    user.page.locator("#welcome").get_by_role("button", name="Get a model").click()
    assert site.token not in user.page.url + user.page.evaluate("JSON.stringify(localStorage)")
    expect(user.page.locator("#suggestions")).to_contain_text("SmolLM2")
    expect(check(user, "org/odd")).to_contain_text("It cannot run")
    expect(user.page.locator("#verdict button")).to_have_count(0)
    expect(check(user, "https://huggingface.co/org/talker")).to_contain_text("It fits")

    site.hub.stalls["notes.txt"] = 12 * 2**20
    user.page.get_by_role("button", name=re.compile(r"Download · 2\d MB")).click()
    expect(user.page.locator("#pulls")).to_contain_text(re.compile(r"1\d MB of 2\d MB"))
    first, user = user, user.another_tab(link)
    first.page.close()
    page = user.open("models")
    user.button("Cancel").click()
    user.button("Resume").click()
    page.locator("#pulls").get_by_role("button", name="Chat").click()
    expect(user.ask("Hello")).to_contain_text("Welcome aboard")
    assert dict(site.hub.sent)["notes.txt"] > 0, "it resumed in mid-file"

    user.open("models")
    user.button("Model settings").click()
    dialog = page.get_by_role("dialog", name="Settings of org/talker")
    dialog.get_by_label("System prompt").fill('Say "hi"\n# twice')
    dialog.get_by_label("Temperature").fill("warm")
    user.button("Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text("temperature")
    dialog.get_by_label("Temperature").fill("0.25")
    dialog.get_by_label("Context length").fill("99999999")
    user.button("Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Context length: org/talker takes at most")
    user.excuse(400)
    dialog.get_by_label("Context length").fill("")
    user.button("Save").click()
    expect(dialog).to_have_count(0)
    assert site.settings.read_text().startswith(SETTINGS)
    body = {"model": "org/talker", "messages": [{"role": "user", "content": "?"}]}
    assert 'Say "hi"\n# twice' in site.http.post("/apply-template", json=body).json()["prompt"]

    expect(page.locator("[name=temperature]")).to_have_attribute("placeholder", "0.25")

    make_edit_and_delete_a_preset(user, site)

    site.settings.write_text("port = ")
    expect(page.locator("#file-problem")).to_contain_text("the old settings stand")
    site.settings.write_text(f"{SETTINGS}client_timeout = 9\n[models.talkr]\ntop_k = 1")
    expect(page.locator("#file-warnings")).to_contain_text("did you mean org/talker")
    expect(page.locator("#file-restart")).to_have_text(
        "Restart the server to apply client_timeout."
    )

    with site.endless("org/talker"):
        pid = site.worker("org/talker")["pid"]
        expect(page.locator(".usage")).to_contain_text("1 running")
        user.button("Delete").press("Enter")
        with page.expect_request("**/models/delete"):
            page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("Waiting for its answers to end")
        user.button("Cancel").press("Enter")
        eventually(lambda: "499 POST /models/delete" in site.log)
    eventually(lambda: not site.worker("org/talker")["running"])
    assert site.worker("org/talker")["pid"] == pid

    user.button("Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("#finder")).to_be_visible()
    eventually(lambda: not site.models())


def test_the_key_alone_manages_nothing_until_the_link_is_opened(visit, site):
    user = visit(knows_key=False)
    page = user.open("chat")
    page.get_by_label("API key").fill("secret")
    user.button("Unlock").click()
    expect(page.locator("#welcome")).to_contain_text("mlxserve open")
    expect(page.locator("#welcome button")).to_have_count(0)
    user.open("models")
    expect(page.locator("#locked")).to_contain_text("mlxserve open")
    expect(page.locator("#finder")).to_be_hidden()
    user.open(f"owner={site.token}")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#finder")).to_be_visible()
    user.button("Forget the key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.close()
    user.excuse(401)


def test_a_typed_or_remembered_token_makes_only_its_tab_the_owner(visit, site):
    user = visit(knows_key=False)
    page = user.open("models")
    page.get_by_label("API key").fill(site.token)
    page.get_by_label("Remember it").check()
    user.button("Unlock").click()
    expect(page.locator("#finder")).to_be_visible()
    assert site.token not in page.evaluate("JSON.stringify(localStorage)")

    # As the last release left it.
    page.evaluate("token => localStorage['mlxserve.key'] = token", json.dumps(site.token))
    first = user.another_tab(page.url)
    reload(first.page)
    expect(first.page.locator("#finder")).to_be_visible()
    later = user.another_tab(page.url)
    expect(later.page.get_by_label("API key")).to_be_visible()
    later.page.close()
    user.excuse(401)


def test_discard_and_delete_take_only_what_they_show(visit, site):
    snapshot = cached(site.folder, "org/kept")
    repository = interrupted(site.folder, "org/kept", "v2")
    twin = shutil.copytree(snapshot, site.folder / "org" / "kept")
    user = visit(knows_key=False, **PHONE)
    page = user.open(f"owner={site.token}")
    page.get_by_role("link", name="Models").tap()
    user.double_tap(user.button("Discard"))
    dialog = page.get_by_role("dialog", name="Discard the download of org/kept@v2?")
    dialog.get_by_role("button", name="Discard").press("Enter")
    expect(page.locator("#pulls")).to_be_hidden()
    assert (snapshot / "model.safetensors").exists() and not list(repository.glob("blobs/2b*"))

    # Another program deletes the model that the dialog shows, and its twin takes its name.
    row = page.get_by_role("listitem", name="org/kept", exact=True)
    row.get_by_role("button", name="Delete").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(str(repository))
    shutil.rmtree(repository)
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("nothing was deleted")
    user.excuse(404)
    shutil.rmtree(twin)


def test_a_row_follows_a_repair_and_a_change_of_task(visit, site):
    folder = shutil.copytree(site.user.home / "talker", site.folder / "mended")
    (folder / "tokenizer.json").rename(folder / "aside")
    user = visit(knows_key=False)
    page = user.open(f"owner={site.token}")
    page.get_by_role("link", name="Models").click()
    user.button("Load").click()
    row = page.get_by_role("listitem", name="mended")
    expect(row.locator(".state")).to_have_text("Failed")
    user.excuse(500)
    (folder / "aside").rename(folder / "tokenizer.json")
    expect(row.locator(".state")).to_have_text("Not loaded")
    expect(row.get_by_role("alert")).to_be_hidden()

    site.http.post("/models/settings", json={"model": "mended", "settings": {"task": "embedding"}})
    expect(row.locator(".tag").first).to_have_text("embedding")
    expect(row.get_by_role("button", name="Chat")).to_have_count(0)
    shutil.rmtree(folder)


def test_a_search_lists_what_fits_and_pulls_it(visit, site):
    hostile = changed({"config.json": b'{"model_type": "<img src=x>"}'})
    site.hub.publish("org/Qwen3-8B-odd", 99, files=hostile)
    site.hub.publish("org/Qwen3-8B-bf16", 98, gigabytes=10**6)
    site.hub.publish("org/Qwen3-8B-4bit", 97)
    for number in range(9):
        site.hub.publish(f"org/Qwen3-{number + 10}B")
    user = visit(knows_key=False)
    user.page.goto(f"{site.url}/#owner={site.token}")
    page = user.open("models")
    page.evaluate("location.hash = 'models/get'")
    rows = page.get_by_role("list", name="Search results").get_by_role("listitem")
    page.get_by_label("Words to search").fill("qwen3")
    user.button("Search").click()
    expect(rows).to_have_count(10)
    expect(rows.nth(0)).to_contain_text("It cannot run: its model_type is '<img src=x>'")
    expect(rows.nth(0).locator("img, button")).to_have_count(0)
    expect(rows.nth(1)).to_contain_text("Download anyway")
    user.button("Show more").click()
    expect(rows).to_have_count(12)

    page.get_by_label("Words to search").fill("qwen3:8b")
    user.button("Search").click()
    expect(rows).to_have_count(2)
    expect(rows.first).to_contain_text("It fits")
    user.button("Download: org/Qwen3-8B-4bit").click()
    expect(page.locator("#pulls")).to_contain_text("Downloaded")
    site.http.post("/models/delete", json={"model": "org/Qwen3-8B-4bit"}).raise_for_status()


def test_the_owner_sees_a_chats_request_and_cancels_it(visit, site):
    folder = shutil.copytree(site.user.home / "talker", site.folder / "held")
    site.http.post("/models/load", json={"model": "held"}).raise_for_status()
    user = visit(knows_key=False)
    page = user.open(f"owner={site.token}")
    page.get_by_role("combobox", name="Model").select_option("held")
    with stopped(site.worker("held")["pid"]):
        answer = user.send("A secret")
        expect(answer).to_contain_text("Waiting for the model")
        page.get_by_role("link", name="Models").click()
        page.get_by_text("1 request in progress").click()
        row = page.get_by_role("list", name="Requests in progress").get_by_role("listitem")
        expect(row).to_contain_text(re.compile(r"held.*Waiting.*req_.*/v1/chat/completions"))
        expect(row).not_to_contain_text("secret")
        row.get_by_role("button", name="Cancel").click()
        expect(page.get_by_text("No requests in progress")).to_be_visible()
    page.get_by_role("link", name="Chat").click()
    expect(answer.get_by_role("alert")).to_contain_text("cancelled")
    user.excuse(499)

    page.evaluate(STALL_IN_PREFILL)
    expect(user.send("Again")).to_contain_text("Reading the prompt: 2,048 of 9,000 tokens")
    site.http.post("/models/unload", json={"model": "held"})
    shutil.rmtree(folder)
