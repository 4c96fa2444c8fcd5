"""Seeded mutations of valid requests. Any may be refused, but none may be the server's fault."""

import base64
import contextlib
import copy
import json
import os
import random

import pytest
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from tests.support.families import SCHEMA
from tests.support.media import asking, clip, encoded, noise, picture, video, with_sound
from tests.support.speech import chirps, recording

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "20"))
SEED = os.environ.get("FUZZ_SEED", "0")
HANG_SECONDS = 30
MOST_TOKENS = 4

# None of these is an address or a path, so no mutation has anything fetched or read.
NUMBERS = [0, 1, -1, 2, 0.5, -0.5, 1e-320, 1e39, 1e308, -1e308, 2**31 - 1, 2**31, 2**63, -(2**70)]
TEXTS = ["", " ", "\0", "\n\n", "\u202e\ufeff", "\U0010ffff", "日本🙂", "e" + "\u0301" * 50]
TEXTS += ["\ud83d", "{{ 1 }}", "{", "[1]", "null", "(", "-1", "<|im_end|>", "</think>", "x" * 300]
TEXTS += ["user", "assistant", "system", "tool", "text", "object", "array", "none", "required"]
OTHERS = [None, True, False, [], {}, [None], [[]], [{}], [""], {"": None}, {"type": "text"}]

ARGUMENTS = {"code": "1 + 1", "place": {"at": [1, 2.5]}}
FUNCTION = {"name": "run", "description": "Runs code", "parameters": SCHEMA, "strict": True}
FORMAT = {"name": "answer", "schema": SCHEMA, "strict": True}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2}
SAMPLING |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
SAMPLING |= {"logit_bias": {"65": 2}, "stop": ["STOP", "\n\n\n"], "cache_salt": "salt"}
SAMPLING |= {"stream": True, "stream_options": {"include_usage": True}}
CALL = {"name": "run", "arguments": json.dumps(ARGUMENTS)}

CHAT = SAMPLING | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Add."}]},
        {
            "role": "assistant",
            "content": "I will.",
            "reasoning_content": "Easy.",
            "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "2"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "run"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "chat_template_kwargs": {"enable_thinking": True},
    "logprobs": True,
    "top_logprobs": 2,
}
STRUCTURED = SAMPLING | {
    "messages": [{"role": "user", "content": "Add."}],
    "response_format": {"type": "json_schema", "json_schema": FORMAT},
    "chat_template_kwargs": {"enable_thinking": False},
}
COMPLETION = SAMPLING | {"prompt": ["One", "Two"], "logprobs": 2, "echo": False}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Add."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Easy.", "signature": "s"},
                {"type": "text", "text": "I will."},
                {"type": "tool_use", "id": "a", "name": "run", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "is_error": False,
                    "content": [{"type": "text", "text": "2"}],
                }
            ],
        },
    ],
    "tools": [{"name": "run", "description": "Runs code", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low"},
    "stop_sequences": ["STOP"],
    "temperature": 0.7,
    "top_k": 5,
    "stream": True,
}
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Easy."}],
        },
        {"type": "function_call", "call_id": "a"} | CALL,
        {"type": "function_call_output", "call_id": "a", "output": "2"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ],
    "tools": [
        {"type": "function"} | FUNCTION,
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"},
        },
    ],
    "tool_choice": "auto",
    "text": {"format": {"type": "json_schema"} | FORMAT},
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "b"},
    "store": True,
    "top_p": 0.9,
    "stream": True,
}
NAMESPACE = {
    "type": "namespace",
    "name": "notes",
    "description": "Notes",
    "tools": RESPONSE["tools"],
}
AGENT = {
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]},
        {"type": "compaction", "encrypted_content": "mlxserve:SGk="},
        {"role": "user", "content": [{"type": "input_file", "file_data": "SGk=", "filename": "a"}]},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "run"}},
        {"type": "tool_search_output", "call_id": "a", "tools": RESPONSE["tools"]},
        {
            "type": "configuration_update",
            "tools": {"remove": [NAMESPACE], "add": [{"definition": NAMESPACE}]},
        },
        {"type": "hologram", "content": [{"of": "a cat"}]},
    ],
    "tools": [{"type": "tool_search", "execution": "client"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NAMESPACE]},
    "truncation": "auto",
}
TOKENIZE = {"content": "Hi 日本", "add_special": True, "parse_special": True, "with_pieces": True}
OLLAMA = {"format": SCHEMA, "think": "low", "keep_alive": "1h5m", "logprobs": True, "stream": True}
OLLAMA["options"] = {"temperature": 0.7, "top_k": 5, "seed": 1, "stop": ["STOP"], "num_ctx": 64}
OLLAMA_CHAT = OLLAMA | {
    "messages": [
        {"role": "user", "content": "Add.", "images": []},
        {
            "role": "assistant",
            "thinking": "Easy.",
            "tool_calls": [{"function": {"name": "run", "arguments": ARGUMENTS}}],
        },
        {"role": "tool", "tool_name": "run", "content": "2"},
    ],
    "tools": CHAT["tools"],
}
CUTTING = {"truncate": True, "truncate_prompt_tokens": 8}
ENCODINGS = {
    "/v1/embeddings": CUTTING
    | {"input": ["a", "b c"], "dimensions": 4, "encoding_format": "float"},
    "/v1/embeddings?ids": {"input": [[1, 2], [3]], "encoding_format": "base64"},
    "/v1/rerank": CUTTING | {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/api/embed": {"input": ["a", "b"], "truncate": False, "dimensions": 4},
}
BODIES = {
    "ollama-chat": ("/api/chat", OLLAMA_CHAT),
    "ollama-generate": ("/api/generate", OLLAMA | {"prompt": "Add.", "system": "No", "raw": False}),
    "chat": ("/v1/chat/completions", CHAT),
    "structured": ("/v1/chat/completions", STRUCTURED),
    "chat-count": ("/v1/chat/completions/input_tokens", CHAT),
    "completion": ("/v1/completions", COMPLETION),
    "token-completion": ("/v1/completions", COMPLETION | {"prompt": [[1, 2], [3]]}),
    "message": ("/v1/messages", MESSAGE),
    "message-count": ("/v1/messages/count_tokens", MESSAGE),
    "response": ("/v1/responses", RESPONSE),
    "response-count": ("/v1/responses/input_tokens", RESPONSE),
    "agent": ("/v1/responses/input_tokens", AGENT),
    "tokenize": ("/tokenize", TOKENIZE),
}

DETECTION = {"type": "server_vad", "threshold": 0.5}
DETECTION |= {"prefix_padding_ms": 100, "silence_duration_ms": 200}
HEARING = {
    "format": {"type": "audio/pcm", "rate": 16000},
    "transcription": {"language": "en"},
    "turn_detection": DETECTION,
}
APPEND = {"type": "input_audio_buffer.append", "audio": base64.b64encode(chirps(0.1)).decode()}
EVENTS = [
    {"type": "session.update", "session": {"type": "transcription", "audio": {"input": HEARING}}},
    APPEND,
    {"type": "input_audio_buffer.commit", "event_id": "a", "final": False},
    {
        "type": "transcription_session.update",
        "session": {"input_audio_format": "g711_ulaw", "turn_detection": DETECTION},
    },
    APPEND,
    {"type": "input_audio_buffer.clear"},
]


def places(value):
    """Yield every container within a JSON value, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(original, rng):
    """Return a randomly changed copy of a body, and a description of each change."""
    body, changes = json.loads(json.dumps(original)), []
    for _ in range(rng.choice([1, 1, 2, 3])):
        container, key = rng.choice(list(places(body)))
        old, draw = container[key], rng.random()
        if draw < 0.2:
            del container[key]
            change = "was dropped"
        elif draw < 0.35 and isinstance(container, list):
            container.insert(rng.randrange(len(container)), copy.deepcopy(old))
            change = "was repeated"
        else:
            # One of the same type gets past validation, to the code behind it.
            alike = {str: TEXTS, int: NUMBERS, float: NUMBERS}.get(type(old), OTHERS)
            pool = alike if draw < 0.75 else rng.choice([TEXTS, NUMBERS, OTHERS])
            container[key] = copy.deepcopy(rng.choice(pool))
            change = f"became {container[key]!a:.60}"
        changes.append(f"{key!r}: {old!a:.60} {change}")
    return body, changes


def damaged(original, rng):
    """Return a file that is cut short or has bytes changed, and a description of that."""
    content, draw = bytearray(original), rng.random()
    if draw < 0.25:
        size = rng.randrange(len(content))
        return original[:size], f"cut to {size} bytes"
    changes = {}
    for _ in range(rng.choice([1, 2, 8])):
        # Sizes, rates and counts are mostly in the first bytes.
        at = rng.randrange(min(len(content), 64) if draw < 0.6 else len(content))
        content[at] = changes[at] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
    return bytes(content), f"bytes {changes}"


def check_error(error):
    assert isinstance(error["message"], str)
    assert error["message"]
    blame = {error.get("type"), error.get("code")}
    assert blame != {None}
    assert not blame & {"internal_error", "server_error", "api_error"}, error


def status_of(server, path, body):
    """Post a body, check that no error in the reply blames the server, and return the status."""
    response = server.http.post(path, content=json.dumps(body), timeout=HANG_SECONDS)
    assert response.status_code < 500, response.text
    if path.startswith("/api/"):
        errors = [json.loads(line).get("error") for line in response.content.splitlines()]
        assert any(errors) == (response.status_code != 200), errors
    elif response.status_code != 200:
        check_error(response.json()["error"])
    elif response.headers["content-type"].startswith("text/event-stream"):
        for line in response.text.split("\n"):
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if error := event.get("response", event).get("error"):
                    check_error(error)
    else:
        assert "error" not in response.json() or response.json()["error"] is None
    return response.status_code


def survives(server, model, attempt, original, mutate, seed, rounds=ROUNDS):
    """Try many mutations, report all their failures at once, and check that the worker lived.

    `attempt` returns whether its input was accepted.
    """
    assert attempt(original)
    pid, failures = server.worker(model)["pid"], []
    for number in range(rounds):
        changed, changes = mutate(original, random.Random(f"{SEED} {seed} {number}"))
        try:
            attempt(changed)
        except Exception as error:
            failures.append(f"round {number}, {changes}: {error!r:.400}")
    assert not failures, "\n".join(failures)
    assert server.worker(model)["pid"] == pid


@pytest.mark.parametrize("name", BODIES)
def test_mutated_bodies(talkers, name):
    path, original = BODIES[name]
    model = os.environ.get("FUZZ_TALKER", "qwen3")
    limit = "max_output_tokens" if "responses" in path else "max_tokens"

    def attempt(body):
        body = body | {"model": model, limit: MOST_TOKENS}
        if path.startswith("/api/"):
            options = body.get("options")
            body["options"] = {**options} if isinstance(options, dict) else {}
            body["options"]["num_predict"] = MOST_TOKENS
            # It may unload the model whose process is watched.
            if body.get("keep_alive") != original["keep_alive"]:
                body["model"] = "gpt-oss"
        return status_of(talkers, path, body) == 200

    survives(talkers, model, attempt, original, mutated, name)


@pytest.mark.parametrize("path", ENCODINGS)
def test_mutated_encodings(server, path):
    def attempt(body):
        return status_of(server, path, body | {"model": "bert"}) == 200

    survives(server, "bert", attempt, ENCODINGS[path], mutated, path)


def test_mutated_realtime_events(server):
    address = server.url.replace("http", "ws", 1) + "/v1/realtime?model=voxtral"

    def attempt(events):
        errors = []
        with connect(address, proxy=None) as socket:
            with contextlib.suppress(ConnectionClosedOK):
                for event in [*events, {"type": "input_audio_buffer.commit", "final": True}]:
                    socket.send(json.dumps(event))
            with contextlib.suppress(ConnectionClosedOK):
                while True:
                    errors.append(json.loads(socket.recv(HANG_SECONDS)).get("error"))
        for error in filter(None, errors):
            check_error(error)
        return not any(errors)

    survives(server, "voxtral", attempt, EVENTS, mutated, "realtime", ROUNDS // 4)


def audio_part(content):
    data = base64.b64encode(content).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def frames():
    return [noise(seed, 64, 48) for seed in range(4)]


MEDIA = {
    **{
        format: (picture, lambda format=format: encoded(noise(0), format))
        for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF")
    },
    "mp4": (video, lambda: clip(frames(), codec="libx264", setup=with_sound(2))),
    "webm": (video, lambda: clip(frames(), codec="libvpx-vp9", format="webm")),
    "animation": (video, lambda: clip(frames(), codec="gif", format="gif")),
    "wav": (audio_part, lambda: recording(chirps(0.3))),
    "flac": (audio_part, lambda: recording(chirps(0.3), "flac", "flac")),
    "mp3": (audio_part, lambda: recording(chirps(0.3), "mp3", "libmp3lame")),
    "m4a": (audio_part, lambda: recording(chirps(0.3), "mp4", "aac")),
}


@pytest.mark.parametrize("name", MEDIA)
def test_damaged_media(server, name):
    carrier, make = MEDIA[name]
    model = "gemma4-vl"

    def attempt(content):
        body = {"model": model, "messages": asking(carrier(content)), "max_tokens": 1}
        return status_of(server, "/v1/chat/completions", body) == 200

    survives(server, model, attempt, make(), damaged, name, ROUNDS // 4)
