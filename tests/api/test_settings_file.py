"""A running server's settings file: the names of its sections, and edits that lose the key."""

import json
import shutil

import pytest

from tests.support.owner import owned_server
from tests.support.server import HELLO, Server, eventually

KEY = 'api_key = "s3cret"\n'


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("owner")
    for name in ("org/Llama", "org/twin", "fork/twin"):
        shutil.copytree(models / "llama", home / "models" / name)
    with owned_server(home, MLXSERVE_MODELS_DIR=home / "models") as server:
        server.folder = home / "models"
        yield server


def state(site):
    return site.http.get("/settings", headers=site.as_owner).json()


def system_prompt(site, model, headers):
    body = {"model": model, "messages": HELLO}
    return site.http.post("/apply-template", json=body, headers=headers).json()["prompt"]


def values(site, model):
    reply = site.http.get("/models/settings", params={"model": model}, headers=site.as_owner)
    return {field["name"]: field["value"] for field in reply.json()["settings"] if field["value"]}


def test_a_section_is_resolved_as_a_request_is_or_reported(site):
    site.settings.write_text(
        f"""{KEY}alias = ["fast=org/Llama", "*=org/twin"]
        [models."org/llama"]
        top_k = 1
        [models.Llama]
        top_k = 2
        system_prompt = "By its short name"
        trust_remote_code = true
        [models.fast]
        max_tokens = 3
        [models."org/Lama"]
        top_p = 0.5
        [models.twin]
        min_p = 0.5
        """
    )
    warnings = eventually(lambda: state(site)["warnings"])
    misspelt, ambiguous, untrusted = warnings
    assert '[models."org/lama"]' in misspelt and "did you mean org/Llama" in misspelt
    assert "could be fork/twin or org/twin" in ambiguous
    assert 'write [models."org/llama"]' in untrusted
    eventually(lambda: untrusted in site.log)
    assert all(site.log.count(warning) == 1 for warning in warnings)
    assert "max_tokens of fast" in site.log and "top_p of" not in site.log
    findings = json.loads(site.user("doctor", "--json").stdout)
    assert [one["detail"] for one in findings if one["check"] == "settings"] == warnings

    expected = {"top_k": "1", "max_tokens": "3", "system_prompt": "By its short name"}
    assert (values(site, "org/Llama"), values(site, "org/twin")) == (expected, {})
    assert "By its short name" in system_prompt(site, "org/Llama", site.as_owner)
    body = {"model": "org/Llama", "settings": {"max_tokens": None}}
    site.http.post("/models/settings", json=body, headers=site.as_owner).raise_for_status()
    assert "max_tokens" not in site.settings.read_text()


def test_with_one_model_a_section_may_still_mean_another(site, tmp_path):
    (tmp_path / "config.toml").write_text(
        '[models.llama]\nsystem_prompt = "Mine"\n[models."org/twin"]\nsystem_prompt = "Theirs"'
    )
    flags = "--models-dir", site.folder, "--config", tmp_path / "config.toml"
    with Server("-m", "org/Llama", *flags) as server:
        assert "Mine" in system_prompt(server, "any", {})
        assert "applies to no model" not in server.log


def test_no_edit_removes_the_key(site):
    def status(key):
        return site.http.get("/models", headers={"x-api-key": key}).status_code

    site.settings.write_text(KEY)
    eventually(lambda: status("") == 401 and not state(site)["warnings"])
    site.settings.write_text("")
    assert "is empty" in eventually(lambda: state(site)["error"])
    assert status("") == 401
    site.settings.write_text("models_max = 2")
    (warning,) = eventually(lambda: state(site)["warnings"])
    assert "would loosen `api_key`" in warning and eventually(lambda: warning in site.log)
    assert (status(""), status("s3cret")) == (401, 200)
    assert site.http.get("/props", headers=site.as_owner).json()["max_instances"] == 2

    site.settings.write_text('api_key = "another"')
    eventually(lambda: status("another") == 200)
    assert status("s3cret") == 401 and not state(site)["warnings"]
    assert "s3cret" not in site.log and "another" not in site.log.replace("another model", "")
