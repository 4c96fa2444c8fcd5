"""/openapi.json: it is valid, it has every route, and it takes the bodies that the server takes."""

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from mlxserve.api.app import ROUTES
from tests.api.test_fuzz import BODIES, ENCODINGS
from tests.support.media import asking, encoded, noise, picture
from tests.support.server import Server

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
RIGHT = [
    *BODIES.values(),
    *((path.partition("?")[0], body) for path, body in ENCODINGS.items()),
    ("/v1/chat/completions", {"messages": asking(picture(encoded(noise(0))))}),
    ("/v1/chat/completions", {"messages": asking({"type": "hologram", "text": 3})}),
    ("/v1/chat/completions", HELLO | {"mirostat": 0, "a_hint": True}),
]
WRONG = [
    ("/v1/chat/completions", {}),
    ("/v1/chat/completions", HELLO | {"temperature": -1}),
    ("/v1/chat/completions", HELLO | {"mirostat": 2}),
    ("/v1/chat/completions", {"messages": asking({"type": "text", "text": 3})}),
    ("/v1/completions", {"prompt": {"text": "Hi"}}),
    ("/v1/messages", HELLO | {"tool_choice": {"type": "some"}}),
    ("/v1/responses", {"input": [{"type": "message", "content": 3}]}),
    ("/api/chat", HELLO | {"options": {"top_p": 2}}),
    ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}),
    ("/tokenize", {"content": None}),
    ("/models/load", {"model": 3}),
]


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def errors_in(document, path, body):
    content = document["paths"][path]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    return list(Draft202012Validator(schema).iter_errors(body))


def test_it_is_valid_and_describes_every_route(document):
    OpenAPIV31SpecValidator(document).validate()
    for method, path, _ in ROUTES:
        operation = document["paths"][path.replace(":path}", "}")][method.lower()]
        assert operation["summary"], path
        takes_a_body = method == "POST" and path not in ("/models/tune/cancel", "/settings/apply")
        assert ("requestBody" in operation) or not takes_a_body, path
    parameters = document["paths"]["/v1/responses/{id}/input_items"]["get"]["parameters"]
    assert [parameter["name"] for parameter in parameters] == ["id", "after", "limit", "order"]


def test_real_bodies_match_their_schemas(document):
    for path, body in RIGHT:
        assert errors_in(document, path, body) == [], path


def test_the_schema_and_the_server_both_refuse_a_wrong_body(server, document):
    for path, body in WRONG:
        assert errors_in(document, path, body), body
        assert server.http.post(path, json={"model": "llama"} | body).status_code == 400, body


def test_it_needs_the_key(tmp_path):
    with Server("--models-dir", tmp_path, "--api-key", "secret") as server:

        def status(key):
            headers = {"authorization": f"Bearer {key}"}
            return server.http.get("/openapi.json", headers=headers).status_code

        assert (status("wrong"), status("secret")) == (401, 200)
