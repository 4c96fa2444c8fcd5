"""Other machines and sites get their own caches. Forwarded headers play the other machines."""

import asyncio
import base64
import socket
import uuid

import httpx
import openai
import psutil
import pytest
from starlette.responses import PlainTextResponse

from mlxserve.api.server.access import AccessControl
from mlxserve.protocol.client import CLIENT, LOCAL
from mlxserve.protocol.parts import Clip, Picture, Source
from mlxserve.protocol.request import Request, TextPrompt
from mlxserve.settings.sources import Config
from tests.support.documents import pdf
from tests.support.fleet import Fleet
from tests.support.server import Server, eventually

ALICE, BOB = "192.0.2.7", "192.0.2.8"
SITE, OTHER_SITE = "https://a.example", "https://b.example"


def forwarded(*addresses):
    return {"x-forwarded-for": ", ".join(addresses)}


def client_of(peer="127.0.0.1", headers=(), **settings):
    """The client that access control makes of a request from this address."""

    async def app(scope, receive, send):
        await PlainTextResponse(CLIENT.get())(scope, receive, send)

    async def ask():
        given = {"cors_origin": ("*",), "allowed_host": ("*.example",)} | settings
        guarded = AccessControl(app, Config(given), refusal=None)
        transport = httpx.ASGITransport(guarded, client=(peer, 50000))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return (await http.get("/models", headers=headers)).text

    return asyncio.run(ask())


def test_programs_on_this_machine_are_one_client():
    interfaces = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    own = [entry.address for entry in interfaces if entry.family == socket.AF_INET]
    for peer in ("::1", "::ffff:127.0.0.1", *own):
        assert client_of(peer) == LOCAL
    for origin in ("http://localhost", "http://127.0.0.1:5173", "vscode-webview://a1"):
        assert client_of(headers={"origin": origin}) == LOCAL
    assert client_of(headers={"host": "host.docker.internal"}) == LOCAL
    assert client_of(headers=forwarded("::1")) == LOCAL


def test_a_machine_is_one_client_however_it_arrives():
    ways = [
        forwarded(ALICE),
        forwarded(f"{ALICE}:4711", "127.0.0.1"),
        {"x-real-ip": ALICE, "host": "proxy.example"},
        {"forwarded": f'proto=https;For="[::ffff:{ALICE}]:4711"'},
    ]
    assert {client_of(headers=headers) for headers in ways} == {client_of(ALICE)}


def test_no_header_makes_a_client_another():
    clients = [
        LOCAL,
        client_of(ALICE),
        client_of(BOB),
        client_of(BOB, forwarded(ALICE)),
        client_of(headers={"origin": SITE}),
        client_of(headers={"origin": OTHER_SITE}),
        client_of(headers={"origin": "null"}),
        client_of(ALICE, {"origin": SITE}),
        client_of(headers={"host": "proxy.example"}),
        client_of(headers={"forwarded": "for=_hidden"}),
    ]
    assert len(set(clients)) == len(clients)
    assert client_of(BOB, forwarded("127.0.0.1") | {"origin": "app://x"}) == client_of(BOB)
    # One proxy appends to what Bob wrote, and another passes it on beside its own header.
    for headers in (forwarded(ALICE, BOB), forwarded(ALICE) | {"x-real-ip": BOB}):
        assert client_of(headers=headers) not in (LOCAL, client_of(ALICE))


def test_clients_that_trust_one_another_can_share():
    assert client_of(ALICE, {"origin": SITE}, isolate_clients=False) == LOCAL


def test_another_clients_media_has_other_keys():
    frame = Picture("video", 1, 1, b"digest", low_detail=False)
    clip = Clip("video", [frame], [0.0], 1.0, native=False)
    request = Request(prompts=[TextPrompt("", media=[Source("video", "")])])
    local, alice, bob = (
        request.sent_by(client).with_media([[clip]]).media[0] for client in (LOCAL, "a", "b")
    )
    assert local == clip
    assert len({own.uuid for own in (local, alice, bob)}) == 3
    assert len({own.frames[0].uuid for own in (local, alice, bob)}) == 3


@pytest.fixture(scope="module")
def shared(models, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    flags = ["--cors-origin", "https://*.example", "--grpc-port", 0]
    flags += ["--cache-dir", cache, "--disk-cache-size", "64MB", "--response-store-size", "1MB"]
    with Server("-m", models / "llama", *flags) as server:
        server.cache = cache
        yield server


def secret(words=1):
    return " ".join(uuid.uuid4().hex for _ in range(words))


def cached_tokens(server, prompt, headers=None, **body):
    body |= {"prompt": prompt, "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body, headers=headers).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_prefix_hits_only_for_its_client_in_memory_and_on_disk(shared):
    prompt, before = secret(5), len(list(shared.cache.rglob("*.span")))
    senders = [{}, forwarded(ALICE), forwarded(BOB), {"origin": SITE}, {"origin": OTHER_SITE}]
    whole = [len(prompt) - 1] * len(senders)
    first = [cached_tokens(shared, prompt, headers) for headers in senders]
    assert first[1:] == [0] * 4
    assert [cached_tokens(shared, prompt, headers) for headers in senders] == whole
    assert cached_tokens(shared, prompt, forwarded(ALICE), cache_salt="mine") == 0
    assert cached_tokens(shared, prompt, forwarded(BOB), cache_salt="mine") == 0

    eventually(lambda: len(list(shared.cache.rglob("*.span"))) == before + len(senders) + 2)
    shared.http.post("/models/unload", json={"model": "llama"}).raise_for_status()
    assert cached_tokens(shared, prompt, forwarded("192.0.2.9")) == 0
    assert [cached_tokens(shared, prompt, headers) for headers in senders] == whole


def test_every_dialect_and_grpc_know_the_same_clients(shared):
    messages = [{"role": "user", "content": secret()}]
    chat = {"model": "llama", "messages": messages, "max_tokens": 1}
    shared.http.post("/v1/chat/completions", json=chat).raise_for_status()
    alice, bob = forwarded("192.0.2.21"), forwarded("192.0.2.22")
    reply = shared.anthropic.messages.create(**chat, extra_headers=alice)
    assert reply.usage.cache_read_input_tokens == 0
    for headers, hits in ((alice, True), (bob, False)):
        reply = shared.client.responses.create(
            model="llama", input=messages, max_output_tokens=1, extra_headers=headers
        )
        assert bool(reply.usage.input_tokens_details.cached_tokens) == hits

    prompt = f"!{secret()}"
    cached_tokens(shared, prompt, alice)
    with Fleet(shared) as fleet:
        replies = [
            fleet.generate("llama", prompt, metadata=tuple(headers.items()))
            for headers in ({}, bob, alice)
        ]
    assert [reply.usage.cached_prompt_tokens for reply in replies] == [0, 0, len(prompt) - 1]


def test_with_cache_prompt_false_nothing_is_written(shared):
    def files():
        shared.http.post("/models/unload", json={"model": "llama"}).raise_for_status()
        return set(shared.cache.rglob("*.span"))

    before = files()
    text = secret(5)
    messages = [{"role": "user", "content": text}]
    for path, body in {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_output_tokens": 1},
        "/completion": {"prompt": text, "n_predict": 1},
    }.items():
        body |= {"model": "llama", "cache_prompt": False}
        shared.http.post(path, json=body).raise_for_status()
    with Fleet(shared) as fleet:
        fleet.generate("llama", secret(5), kv={"bypass_prefix_cache": True})
    cached_tokens(shared, secret(5))
    assert len(files() - before) == 1


def responses_of(server, headers):
    return server.client.with_options(default_headers=headers).responses


def test_a_stored_response_is_only_its_clients(shared):
    alice = responses_of(shared, forwarded(ALICE))
    stored = alice.create(model="llama", input="My PIN is 1234", max_output_tokens=8)
    reference = [{"type": "item_reference", "id": stored.output[0].id}]
    for headers in ({}, forwarded(BOB), forwarded(ALICE) | {"origin": SITE}):
        other = responses_of(shared, headers)
        for call in (other.retrieve, other.input_items.list, other.delete):
            with pytest.raises(openai.NotFoundError, match="another machine or site"):
                call(stored.id)
        with pytest.raises(openai.NotFoundError):
            other.create(model="llama", input="Say it again", previous_response_id=stored.id)
        referring = other.create(model="llama", input=reference, max_output_tokens=1)
        assert "no longer stored" in other.input_items.list(referring.id).data[0].content[0].text
    assert alice.retrieve(stored.id) == stored


def attachment(text):
    """A message with a PDF of a fifth of the store's size."""
    content = base64.b64encode(pdf(text) + b" " * 150_000).decode()
    file = {"type": "input_file", "file_data": f"data:application/pdf;base64,{content}"}
    return {"role": "user", "content": [file]}


def test_a_conversation_stores_its_pdf_once(shared):
    alice = responses_of(shared, forwarded(ALICE))
    options = {"model": "llama", "max_output_tokens": 1}
    history = [attachment("A report")]
    first = latest = alice.create(input=history, **options)
    for _ in range(6):
        latest = alice.create(input="More", previous_response_id=latest.id, **options)
        history.append({"role": "user", "content": "More"})
        alice.create(input=history, **options)
    (item,) = alice.input_items.list(first.id).data
    alice.delete(first.id)
    assert alice.input_items.list(latest.id, order="asc").data[0] == item


def test_a_client_that_fills_the_store_loses_only_its_own(shared):
    alice, bob = responses_of(shared, forwarded(ALICE)), responses_of(shared, forwarded(BOB))
    options = {"model": "llama", "max_output_tokens": 1}
    kept = alice.create(input="Hello", **options)
    ids = [bob.create(input=[attachment(f"Page {n}")], **options).id for n in range(6)]
    with pytest.raises(openai.NotFoundError):
        bob.retrieve(ids[0])
    assert bob.retrieve(ids[-1]) and alice.retrieve(kept.id) == kept
