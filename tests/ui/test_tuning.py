"""Tuning a model from the page."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.owner import owned_server


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("owner")
    shutil.copytree(models / "llama", home / "models" / "small")
    flags = "--models-dir", home / "models", "--cache-dir", home / "cache", "--context-length", 256
    with owned_server(home, *flags) as server:
        server.store = home / "cache" / "tunings"
        yield server


def begin(user):
    user.button("Tune for this machine").click()
    user.page.get_by_role("dialog", name="Tune small?").get_by_role("button", name="Tune").click()
    expect(user.page.get_by_role("progressbar", name="Tuning of small")).to_be_visible()


def test_only_the_owner_may_tune(visit, site):
    user = visit(knows_key=False)
    user.open("models")
    expect(user.button("Load")).to_be_visible()
    expect(user.button("Tune for this machine")).to_be_hidden()
    assert site.http.post("/models/tune", json={"model": "small"}).status_code == 403
    assert site.http.post("/models/tune/cancel").status_code == 403
    assert site.http.get("/models/tuning").status_code == 403


def test_the_owner_tunes_a_model_and_a_button_or_a_request_stops_that(visit, site):
    user = visit(knows_key=False)
    user.page.goto(f"{site.url}/#owner={site.token}")
    panel = user.open("models").locator(".tuning")
    begin(user)
    again = site.http.post("/models/tune", json={"model": "small"}, headers=site.as_owner)
    assert "being tuned already" in again.text
    user.button("Stop tuning").click()
    expect(panel).to_be_hidden()

    begin(user)
    site.chat("small")
    expect(panel).to_contain_text("stopped, since a request needed small")
    assert not list(site.store.iterdir())

    briefly = {"model": "small", "seconds": 0.1}
    user.page.route("**/models/tune", lambda route: route.continue_(post_data=briefly))
    begin(user)
    expect(user.page.locator(".model .state")).to_have_text("Not loaded")
    expect(panel.get_by_role("row")).to_have_count(5)
    expect(panel).to_contain_text("decoding")
    assert len(list(site.store.iterdir())) == 1
    user.button("Dismiss").click()
    expect(panel).to_be_hidden()
