"""Getting and deleting a model's published drafter, from the page and by its routes."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import drafters
from tests.support.owner import files_of, owned_server
from tests.support.server import eventually

MODEL, DRAFTER = "mlx-community/Qwen3-4B-4bit", "deepseek-ai/dspark_qwen3_4b_block7"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with no models, beside a Hub with a tiny pair under published names."""
    home = tmp_path_factory.mktemp("owner")
    target, drafter = drafters.build(home / "built", "dspark")
    (home / "models").mkdir()
    with owned_server(home, "--models-dir", home / "models") as server:
        server.hub.repositories[MODEL] = files_of(target)
        server.hub.repositories[DRAFTER] = files_of(drafter.folder) | {"big.txt": bytes(24 * 2**20)}
        server.http.headers.update(server.as_owner)
        yield server


def check(user):
    user.page.get_by_label("Its id or address").fill(MODEL)
    user.button("Check").click()
    return user.page.get_by_role("checkbox", name=DRAFTER)


def drafter_in_use(site):
    body = {"model": MODEL, "prompt": "Hello there", "max_tokens": 8}
    assert site.http.post("/v1/completions", json=body).status_code == 200
    return site.http.get(f"/v1/models/{MODEL}").json()["drafter"]


def pulls(site):
    return {pull["model"]: pull for pull in site.http.get("/models/pulls").json()["data"]}


def test_a_drafter_is_declined_fetched_later_used_and_deleted_with_its_model(visit, site):
    user = visit(knows_key=False)
    user.page.goto(f"{site.url}/#owner={site.token}")
    user.page.locator("#welcome").get_by_role("button", name="Get a model").click()
    page, download = user.page, user.page.locator("#verdict button")
    box = check(user)
    expect(download).to_have_text(re.compile(r"Download · 2\d MB"))
    box.uncheck()
    expect(download).not_to_have_text(re.compile(r"2\d MB"))
    download.click()
    expect(page.locator("#pulls")).to_contain_text("Downloaded")
    assert drafter_in_use(site) is None

    # A program that pulls its model at every start does not undo the choice.
    assert "success" in site.http.post("/api/pull", json={"model": MODEL}).text
    assert "big.txt" not in dict(site.hub.sent)

    site.hub.gated.add(DRAFTER)
    site.http.post("/models/pull", json={"model": MODEL, "drafter": True})
    expect(page.locator("#pulls")).to_contain_text("without the drafter that speeds it up")
    assert pulls(site)[MODEL]["state"] == "done"
    site.hub.gated.clear()

    site.hub.stalls["big.txt"] = 12 * 2**20
    if not page.locator("#finder").is_visible():
        user.button("Get a model").click()
    check(user)
    expect(page.locator("#verdict")).to_contain_text("It is already here")
    download.click()
    expect(page.locator("#pulls")).to_contain_text(re.compile(r"1\d MB of 2\d MB"))
    assert list(pulls(site)) == [MODEL]
    user.button("Cancel").click()
    user.button("Resume").click()
    eventually(lambda: pulls(site)[DRAFTER]["state"] == "done")

    # The model was in memory, and reloads for it.
    assert drafter_in_use(site)["name"] == "DSpark dspark_qwen3_4b_block7"
    assert [model["id"] for model in site.http.get("/v1/models").json()["data"]] == [MODEL]
    plan = site.http.post("/models/delete", json={"model": DRAFTER, "dry_run": True}).json()
    assert plan["notes"] == [f"{DRAFTER} is the drafter that speeds up {MODEL}"]

    row = page.get_by_role("listitem", name=MODEL, exact=True)
    expect(row).to_contain_text("drafter: DSpark")
    row.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"also deletes its drafter, {DRAFTER}")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    eventually(lambda: not list((site.user.home / "models").glob("models--*")))
