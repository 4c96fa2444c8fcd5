"""What careless clients do. Each asserts that it is answered, refused or dropped as is right."""

import asyncio
import contextlib
import json

from scripts.soak.clients import API_KEY, RefusedError, content_of

OPEN_FILES = 512
_HEADERS = f"host: localhost\r\nauthorization: Bearer {API_KEY}\r\n"
_UPGRADE = (
    f"GET /v1/realtime?model=voxtral HTTP/1.1\r\n{_HEADERS}upgrade: websocket\r\n"
    f"connection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: {'A' * 22}==\r\n\r\n"
)


async def abandon_long_prompts(http):
    body = json.dumps({"model": "llama", "prompt": "river " * 350_000})
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(20):
            await stack.enter_async_context(_connection(http, _post(len(body)) + body))
        await asyncio.sleep(0.2)


async def send_too_many_values(http):
    for path, start, item in (
        ("/v1/chat/completions", b'{"messages":[', b'{"role":"user","content":""},'),
        ("/v1/completions", b'{"prompt":[', b"1," * 20),
    ):
        reply = await http.post(path, content=start + item * 200_000)
        if "--max-json-values" not in reply.text:
            raise RefusedError(reply.json()["error"])


async def choose_among_many_labels(http):
    labels = [f"label {number * 7919}" for number in range(20_000)]
    body = {"model": "llama", "prompt": "Which?", "guided_choice": labels, "max_tokens": 99}
    reply = content_of(await http.post("/v1/completions", json=body))
    assert reply["choices"][0]["text"] in labels, reply


async def fall_silent(http):
    """On a WebSocket, and after a 413. Both reads end only if the server drops the connection."""
    async with _connection(http, _UPGRADE) as socket, _connection(http, _post(2**40)) as refused:
        with contextlib.suppress(ConnectionResetError):
            await socket.read()
        assert (await refused.read())[9:12] in (b"413", b"503")


async def use_up_the_files(http):
    async with contextlib.AsyncExitStack() as stack:
        readers = []
        for _ in range(OPEN_FILES):
            readers.append(await stack.enter_async_context(_connection(http, "")))
        # The last may have got a file that another client has just closed.
        for reader in reversed(readers):
            if b"run out of open files" in await reader.read():
                return
        raise AssertionError("no connection was refused")


ACTS = [
    abandon_long_prompts,
    send_too_many_values,
    choose_among_many_labels,
    fall_silent,
    use_up_the_files,
]


def _post(length):
    return f"POST /v1/completions HTTP/1.1\r\n{_HEADERS}content-length: {length}\r\n\r\n"


@contextlib.asynccontextmanager
async def _connection(http, text):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    try:
        writer.write(text.encode())
        yield reader
    finally:
        writer.transport.abort()
