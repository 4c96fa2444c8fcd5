"""Structured output: replies obey their schema, regex, choice or grammar."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.server import HELLO, eventually


def record(**properties):
    """Return the schema of an object with exactly these properties."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def listing(item, most=3):
    return {"type": "array", "items": item, "minItems": 1, "maxItems": most}


WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": -9, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age=DIGIT),
    listing({"enum": ["red", "日本", 3, None]}),
    record(day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"})]},
    record(tags=listing(record(on={"type": "boolean"}))),
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    record(note={"type": ["string", "null"], "maxLength": 3}) | {"required": []},
]


def test_a_hundred_sampled_replies_in_a_mixed_batch(server):
    def ask(number):
        format = {"type": "json_schema", "json_schema": {"schema": SCHEMAS[number % 10]}}
        return server.chat("llama", response_format=format, seed=number, max_tokens=300).choices[0]

    def free(seed):
        return server.chat("llama", seed=seed, max_tokens=30).choices[0].message.content

    alone = [free(seed) for seed in range(10)]
    with ThreadPoolExecutor(16) as pool:
        pairs = [
            (pool.submit(ask, index), index % 10 == 0 and pool.submit(free, index // 10))
            for index in range(100)
        ]
    assert [other.result() for _, other in pairs if other] == alone
    choices = [(future.result(), SCHEMAS[index % 10]) for index, (future, _) in enumerate(pairs)]
    finished = [(choice, schema) for choice, schema in choices if choice.finish_reason == "stop"]
    assert len(finished) >= 90 and len({choice.message.content for choice, _ in finished}) > 60
    for choice, schema in finished:
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r" [ab]{3}/\d{9}\w"}, r" [ab]{3}/[0-9]{9}[0-9A-Za-z_]"),
        ({"structured_outputs": {"choice": ["🙂", 'say "no"']}}, '🙂|say "no"'),
        ({"grammar": 'root ::= "x" [0-3] "y"'}, "x[0-3]y"),
        ({"guided_grammar": 'start: "(" WORD ")"\nWORD: /[a-c]{2}/'}, r"\([a-c]{2}\)"),
        ({"json_schema": {"enum": [1, 2]}}, "1|2"),
    ],
)
def test_each_kind_in_chat_and_in_a_raw_completion(server, options, pattern):
    chat = server.chat("qwen3.5", n=2, max_tokens=30, ignore_eos=True, **options)
    raw = server.complete("qwen3.5", "a", max_tokens=30, **options)
    for text in (*(choice.message.content for choice in chat.choices), raw.choices[0].text):
        assert re.fullmatch(pattern, text)


def test_a_json_object_in_each_dialect(server):
    closing = {ord("}"): 50, ord('"'): 40}
    chat = server.chat(
        "llama", response_format={"type": "json_object"}, logit_bias=closing, max_tokens=50
    )
    assert json.loads(chat.choices[0].message.content) == {}
    format = {"type": "json_schema", "schema": SCHEMAS[2]}
    message = server.anthropic.messages.create(
        model="llama", messages=HELLO, max_tokens=200, output_config={"format": format}
    )
    response = server.client.responses.create(
        model="llama", input="Hello", text={"format": format | {"name": "day"}}
    )
    for text in (message.content[0].text, response.output_text):
        jsonschema.validate(json.loads(text), SCHEMAS[2])


LOOSE = record(tags=listing(DIGIT, 2) | {"uniqueItems": True})
NAMED = "`uniqueItems` at #/properties/tags"
FORMAT = {"type": "json_schema", "name": "tags", "schema": LOOSE}


def schema_bodies(strict):
    """A body with that schema, for each route that can be told whether it is strict."""
    format = FORMAT | {"strict": strict}
    chat = {"type": "json_schema", "json_schema": format}
    return {
        "/v1/chat/completions": {"messages": HELLO, "response_format": chat},
        "/v1/responses": {"input": "Hello", "text": {"format": format}},
        "/v1/messages": {"messages": HELLO, "output_config": {"format": format}},
    }


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *schema_bodies(strict=False).items(),
        ("/api/chat", {"messages": HELLO, "format": LOOSE, "stream": False}),
        ("/completion", {"prompt": "a", "json_schema": LOOSE}),
    ],
)
def test_a_keyword_that_is_not_enforced_is_named_in_the_reply_and_the_log(server, path, body):
    response = server.http.post(path, json=body | {"model": "llama"})
    (notice,) = response.json()["notices"]
    assert NAMED in notice["message"] and '\\"tags\\"' in response.text
    line = rf"{response.headers['x-request-id']} 200 .*{NAMED}"
    eventually(lambda: re.search(line, server.log))


@pytest.mark.parametrize(("path", "body"), schema_bodies(strict=True).items())
def test_a_strict_schema_is_refused_for_it(server, path, body):
    response = server.http.post(path, json=body | {"model": "llama"})
    assert response.status_code == 400 and NAMED in response.json()["error"]["message"]
