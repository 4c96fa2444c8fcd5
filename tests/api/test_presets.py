"""Presets: in the settings file, through Ollama's client, on the owner's routes and in commands."""

import json
import tomllib

import httpx
import ollama
import pytest

from tests.support import families
from tests.support.owner import SETTINGS, owned_server
from tests.support.server import HELLO, Server

PIRATE = """
[presets."pirate:v1"]
model = "talker"
system_prompt = "Speak as a pirate would."
temperature = 0
thinking = false
stop = [" aboard"]
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("owner")
    families.build(home / "models" / "org" / "talker", "qwen3", "Welcome aboard, friend")
    with owned_server(home, "--models-dir", home / "models") as server:
        server.folder = home / "models"
        server.ollama = ollama.Client(server.url, headers=server.as_owner, trust_env=False)
        with server.ollama:
            yield server


@pytest.fixture
def site(running):
    assert apply(running, PIRATE)["error"] is None
    return running


def apply(server, text):
    server.settings.write_text(SETTINGS + text)
    return server.http.post("/settings/apply", json={}, headers=server.as_owner).json()


def saved(server):
    return tomllib.loads(server.settings.read_text()).get("presets", {})


def prompt(server, model, messages=HELLO, **options):
    body = {"model": model, "messages": messages} | options
    return server.http.post("/apply-template", json=body).json()["prompt"]


def answer(server, model, **options):
    return server.chat(model, **{"max_tokens": 30} | options).choices[0].message.content


def test_it_gives_defaults_and_a_requests_own_values_win(site):
    assert "pirate" in prompt(site, "PIRATE:v1")
    assert "pirate" not in prompt(site, "org/talker")
    assert "pirate" not in prompt(site, "pirate:v1", [{"role": "system", "content": "No"}, *HELLO])
    assert "</think>" in prompt(site, "pirate:v1")
    assert "</think>" not in prompt(site, "pirate:v1", enable_thinking=True)
    assert answer(site, "pirate:v1") == "Welcome"
    assert answer(site, "pirate:v1", stop=[","]) == "Welcome aboard"
    # With no name, the one model still answers.
    assert site.http.post("/apply-template", json={"messages": HELLO}).status_code == 200


def test_it_shares_its_models_worker_and_cache_and_every_dialect_lists_it(site):
    question = [{"role": "user", "content": "Which of us has the map?"}]
    system = {"role": "system", "content": "Speak as a pirate would."}
    site.chat("org/talker", [system, *question], enable_thinking=False)
    pid = site.worker("org/talker")["pid"]
    reply = site.chat("pirate:v1", question)
    assert reply.model == "pirate:v1"
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
    both = ["org/talker", "pirate:v1"]
    assert [model.id for model in site.client.models.list()] == both
    assert [model.id for model in site.anthropic.models.list()] == both
    for listing in (site.ollama.list(), site.ollama.ps()):
        assert [model.model for model in listing.models] == ["org/talker:latest", "pirate:v1"]
    apply(site, PIRATE.replace("a pirate", "a poet"))
    assert "poet" in prompt(site, "pirate:v1")
    assert site.worker("pirate:v1")["pid"] == pid


def test_a_preset_that_cannot_be_served_says_why_and_the_others_go_on(site):
    causes = {
        "lost": "absent, is not among those",
        "a": "b, is a preset",
        "b": "a, is a preset",
    }
    models = {"lost": "absent", "a": "b", "b": "a", "Org/Talker": "talker", "gpt-x": "talker"}
    sections = "".join(f'[presets."{name}"]\nmodel = "{to}"\n' for name, to in models.items())
    state = apply(site, f'alias = ["gpt-*=talker", "*=talker"]\n{PIRATE}{sections}')
    assert list(site.models()) == ["org/talker", "pirate:v1"]
    warnings = "\n".join(preset["cause"] for preset in state["unserved_presets"])
    assert "taken by the model org/talker" in warnings
    assert "taken by the alias gpt-*" in warnings
    for name, cause in causes.items():
        reply = site.http.post("/v1/chat/completions", json={"model": name, "messages": HELLO})
        assert reply.status_code == 404
        assert cause in reply.text
        assert cause in warnings
    site.ollama.delete("org/talker")
    assert "Org/Talker" not in saved(site)
    assert (site.folder / "org" / "talker" / "model.safetensors").exists()
    assert "belongs to the model's worker" in apply(site, f"{PIRATE}kv_bits = 4")["error"]
    assert "pirate" in prompt(site, "pirate:v1")


def test_ollamas_client_creates_copies_and_deletes_one(site):
    client, system = site.ollama, 'You are "Mario".\n[presets.x]\n\x1b\x7f 日本'
    parameters = {"temperature": 0, "num_predict": 30, "stop": [",", "\n"], "num_ctx": 4096}
    made = client.create("mario:latest", from_="talker", system=system, parameters=parameters)
    assert made.status == "success"
    expected = {"model": "org/talker", "system_prompt": system, "temperature": 0}
    expected |= {"max_tokens": 30, "stop": [",", "\n"]}
    assert saved(site)["mario"] == expected
    assert client.chat("mario:latest", HELLO, think=False).message.content == "Welcome aboard"
    shown = client.show("mario")
    assert shown.details.parent_model == "org/talker"
    assert shown.parameters.split()[-4:] == ["stop", '","', "stop", '"\\n"']

    assert client.copy("mario", "me/luigi:v2").status == "success"
    steps = client.create("peach", from_="mario", parameters={"top_k": 3}, stream=True)
    assert [step.status for step in steps] == ["success"]
    client.create("Mario", from_="org/talker", parameters={"top_p": 0.5})
    assert saved(site)["mario"] == {"model": "org/talker", "top_p": 0.5}
    assert (saved(site)["me/luigi:v2"], saved(site)["peach"]) == (expected, expected | {"top_k": 3})
    for name in ("mario:latest", "me/luigi:v2", "peach"):
        assert client.delete(name).status == "success"
    assert site.settings.read_text() == SETTINGS + PIRATE
    assert list(site.models()) == ["org/talker", "pirate:v1"]


def test_a_modelfiles_messages_and_parameters_are_kept(site):
    examples = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "Aye"}]
    parameters = {"seed": 42, "repeat_last_n": -1, "typical_p": 0.5}
    site.ollama.create(
        "yes",
        from_="talker",
        system="Be brief",
        messages=[{"role": "system", "content": "Be brief"}, *examples],
        parameters=parameters | {"mirostat": 0, "mirostat_tau": 5, "tfs_z": 1, "num_predict": -1},
    )
    expected = {"model": "org/talker", "system_prompt": "Be brief", "example_messages": examples}
    assert saved(site)["yes"] == expected | parameters
    assert site.http.post("/api/show", json={"model": "yes"}).json()["messages"] == examples
    for text, own in ("Be brief", []), ("Mine", [{"role": "system", "content": "Mine"}]):
        written_out = [{"role": "system", "content": text}, *examples, *HELLO]
        assert prompt(site, "yes", own + HELLO) == prompt(site, "org/talker", written_out)


def test_a_copy_keeps_a_path_relative_and_takes_no_model_from_another_preset(site):
    apply(site, f'{PIRATE}adapter = "adapters/sea"')
    # The short name by which the first preset means its model.
    site.ollama.copy("pirate:v1", "talker")
    assert saved(site)["talker"] == saved(site)["pirate:v1"]
    assert list(site.models()) == ["org/talker", "pirate:v1", "talker"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"from": None}, 400, "`from` is required"),
        ({"from": "absent"}, 404, "no model 'absent'"),
        ({"model": "org/talker:latest"}, 400, "taken by the model"),
        ({"model": "../up"}, 400, "cannot start with"),
        ({"model": "a\nb"}, 400, "control character"),
        ({"template": "{{ .System }}"}, 400, "`template` is not supported"),
        ({"messages": [{"role": "user", "images": ["AA=="]}]}, 400, "have only text"),
        ({"parameters": {"mirostat": 2}}, 400, "`parameters.mirostat` is not supported"),
        ({"parameters": {"adapter": "/"}}, 400, "`parameters.adapter` is not supported"),
        ({"parameters": {"top_p": 2}}, 400, "`parameters.top_p`: expected a number"),
        ({"parameters": {"stop": [1]}}, 400, "expected strings"),
        ({"system": "long " * 60_000}, 413, "at most"),
    ],
)
def test_a_bad_create_changes_nothing(site, body, status, words):
    body = {"model": "new", "from": "talker"} | body
    reply = site.http.post("/api/create", json=body, headers=site.as_owner)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text
    assert site.settings.read_text() == SETTINGS + PIRATE


def test_only_a_manager_makes_one_and_only_the_owner_has_the_pages_routes(site):
    requests = {
        "/api/create": {"model": "a", "from": "talker"},
        "/api/copy": {"source": "talker", "destination": "b"},
        "/models/presets": {"name": "c", "model": "talker"},
        "/models/presets/delete": {"name": "pirate:v1"},
    }

    def statuses():
        return [site.http.post(path, json=body).status_code for path, body in requests.items()]

    assert statuses() == [403] * 4
    assert site.http.request("DELETE", "/api/delete", json={"model": "pirate:v1"}).is_error
    apply(site, f"allow_management = true\n{PIRATE}")
    assert statuses() == [200, 200, 403, 403]
    assert list(saved(site)) == ["pirate:v1", "a", "b"]


def test_the_owners_routes_write_no_path_and_delete_no_weights(site):
    with httpx.Client(base_url=site.url, headers=site.as_owner, trust_env=False) as owner:
        for path, body, words in [
            ("presets", {"name": "Pirate:V1", "model": "talker"}, "taken by the preset"),
            ("presets", {"name": "gone", "edit": True}, "has no preset"),
            ("presets", {"name": "a", "model": "talker", "settings": {"adapter": "/"}}, "no route"),
            ("presets", {"name": "a", "model": "talker", "settings": {"pin": True}}, "worker"),
            ("presets", {"name": "pirate:v1", "edit": True, "new_name": "org/talker"}, "taken"),
            ("settings", {"model": "pirate:v1", "settings": {"top_k": 1}}, "is a preset"),
            ("delete", {"model": "pirate:v1"}, "is a preset"),
            ("presets/delete", {"name": "org/talker"}, "no preset"),
        ]:
            assert words in owner.post(f"/models/{path}", json=body).json()["error"]["message"]
        plan = owner.post("/models/delete", json={"model": "org/talker", "dry_run": True}).json()
    assert "pirate:v1" in plan["notes"][0]
    assert site.settings.read_text() == SETTINGS + PIRATE


def test_the_commands_take_it(site, tmp_path):
    def command(*words):
        variables = {"MLXSERVE_MODELS_DIR": site.folder, "MLXSERVE_PORT": site.http.base_url.port}
        result = site.user(*words, **variables)
        assert result.returncode == 0, result.stderr
        return result

    assert command("list", "-q").stdout.split() == ["org/talker", "pirate:v1"]
    assert "Speak as a pirate would." in command("show", "pirate:v1").stdout
    ran = command("run", "pirate:v1", "Hello")
    assert (ran.stdout.strip(), "Using the server" in ran.stderr) == ("Welcome", True)
    assert [model["id"] for model in json.loads(command("ps", "--json").stdout)] == ["org/talker"]
    body = {"model": "pirate:v1", "messages": HELLO}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    result = json.loads(command("batch", tmp_path / "in.jsonl", "-o", "-").stdout)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == "Welcome"
    assert "Removed the preset" in command("rm", "-y", "pirate:v1").stdout
    assert site.settings.read_text() == SETTINGS
    assert command("list", "-q").stdout.split() == ["org/talker"]


def test_as_the_one_model_it_answers_to_any_name_but_its_models(site):
    with Server("-m", "pirate:v1", "--models-dir", site.folder, **site.user.variables) as server:
        assert "pirate" in prompt(server, "anything")
        assert "pirate" not in prompt(server, "org/talker")
