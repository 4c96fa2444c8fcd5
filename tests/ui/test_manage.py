"""Getting, configuring and deleting models from the page."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import families
from tests.support.hub import changed
from tests.support.owner import SETTINGS, files_of, owned_server
from tests.support.server import eventually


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
        server.http.headers.update(server.as_owner)
        yield server


def check(user, name):
    user.page.get_by_label("Its id or address").fill(name)
    user.button("Check").click()
    return user.page.locator("#verdict")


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
    user.excuse(400)
    dialog.get_by_label("Temperature").fill("0.25")
    user.button("Save").click()
    expect(dialog).to_have_count(0)
    assert site.settings.read_text().startswith(SETTINGS)
    body = {"model": "org/talker", "messages": [{"role": "user", "content": "?"}]}
    assert 'Say "hi"\n# twice' in site.http.post("/apply-template", json=body).json()["prompt"]

    site.settings.write_text("port = ")
    expect(page.locator("#file-problem")).to_contain_text("the old settings stand")
    site.settings.write_text(f"{SETTINGS}client_timeout = 9\n[models.talkr]\ntop_k = 1")
    expect(page.locator("#file-warnings")).to_contain_text("did you mean org/talker")
    expect(page.locator("#file-restart")).to_have_text(
        "Restart the server to apply client_timeout."
    )

    user.button("Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("#finder")).to_be_visible()
    eventually(lambda: not site.models())


def test_the_key_alone_manages_nothing_until_the_link_is_opened(visit, site):
    user = visit(knows_key=False)
    page = user.open("models")
    page.get_by_label("API key").fill("secret")
    user.button("Unlock").click()
    expect(page.locator("#locked")).to_contain_text("mlxserve open")
    expect(page.locator("#finder")).to_be_hidden()
    user.open(f"owner={site.token}")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#finder")).to_be_visible()
    user.button("Forget the key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.close()
    user.excuse(401)
