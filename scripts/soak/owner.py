"""What the owner does to a busy server. Each asserts that it has taken effect."""

import uuid

import tomlkit

from scripts.soak.clients import bearer, content_of


async def cancel_a_request(clients, owner):
    """The oldest, whose client gets an error and asks again."""
    requests = content_of(await clients.http.get("/requests", headers=owner))["data"]
    for request in requests[:1]:
        body = {"id": request["id"]}
        response = await clients.http.post("/requests/cancel", json=body, headers=owner)
        # It may have ended in the meantime.
        if response.status_code != 404:
            content_of(response)


async def make_and_delete_a_preset(clients, owner):
    name = f"preset-{uuid.uuid4().hex[:8]}"
    body = {"name": name, "model": "llama:first", "settings": {"temperature": 0.5}}
    content_of(await clients.http.post("/models/presets", json=body, headers=owner))
    assert name in await _model_names(clients)
    body = {"name": name}
    content_of(await clients.http.post("/models/presets/delete", json=body, headers=owner))
    assert name not in await _model_names(clients)


async def admit_and_revoke_a_guest(clients, owner):
    secret = uuid.uuid4().hex
    settings = tomlkit.parse(clients.settings_file.read_text())
    settings["keys"]["guest"] = secret
    await _apply(clients, owner, settings)
    content_of(await clients.http.get("/v1/models", headers=bearer(secret)))
    del settings["keys"]["guest"]
    await _apply(clients, owner, settings)
    response = await clients.http.get("/v1/models", headers=bearer(secret))
    assert response.status_code in (401, 503), response.text


ACTS = [cancel_a_request, make_and_delete_a_preset, admit_and_revoke_a_guest]


async def _model_names(clients):
    return [model["id"] for model in content_of(await clients.http.get("/v1/models"))["data"]]


async def _apply(clients, owner, settings):
    # As an editor saves it, so that the server never reads half of it.
    draft = clients.settings_file.with_suffix(".new")
    draft.write_text(tomlkit.dumps(settings))
    draft.replace(clients.settings_file)
    content_of(await clients.http.post("/settings/apply", json={}, headers=owner))
