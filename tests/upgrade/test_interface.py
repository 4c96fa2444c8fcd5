"""What the last release offered keeps working. Today's code may add to it, but not take away."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import MessageToDict
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.api.dialects.openengine.openengine_pb2 import DESCRIPTOR
from mlxserve.cli.parser import build_parser, parse
from mlxserve.settings.sources import load_config
from tests.support import checkpoints, declarations, families, tts
from tests.support.dialects import RUN
from tests.support.fleet import Fleet
from tests.support.hub import MODEL
from tests.support.owner import owned_server
from tests.support.release import declared_by
from tests.support.server import HELLO, eventually
from tests.support.speech import chirps, connect, recording

# Each has its upgrade step in CHANGELOG.md. Unless these are set, a clip's frames go by its scenes.
NEW_DEFAULTS = {"fps": None, "video_max_frames": None}
# Clients branch on these fields, so their values must stay. Of the others, only the type must.
STABLE = r"type|object|role|code|param|status|value|event|model|name|done|\w*reason"
STABLE += r"|(prompt|completion|total|input|output)_tokens"
# Timing decides where a stream's text is split, so only a whole reply's is compared.
STABLE_IN_WHOLE_REPLIES = f"{STABLE}|content|text|thinking|reasoning_content|response|prompt"
CHAT = {"model": "chat", "messages": HELLO, "temperature": 0}
OPENAI = CHAT | {"tools": [{"type": "function", "function": RUN}]}
ANTHROPIC = CHAT | {
    "tools": [{"name": "run", "input_schema": RUN["parameters"]}],
    "thinking": {"type": "adaptive"},
}
RESPONSES = {"model": "chat", "input": "Hello", "tools": [{"type": "function"} | RUN]}
RERANK = {"model": "bert", "query": "a", "documents": ["b", "c"], "return_documents": True}
GREEDY = {"options": {"temperature": 0}, "think": True}
USAGE = {"stream_options": {"include_usage": True}}
COMPLETION = {"model": "llama", "prompt": "a", "n_predict": 4, "temperature": 0, "n_probs": 1}
EMBED = {"model": "bert", "input": ["a"]}
SEGMENTS = {"segments": [{"start": 0, "end": 1.5, "text": "Hello"}]}
# Each is sent twice: for a whole reply, and for a stream.
GENERATIONS = {
    "/v1/chat/completions": OPENAI | {"logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"model": "chat", "prompt": "a", "logprobs": 0, "temperature": 0},
    "/v1/responses": RESPONSES | {"temperature": 0},
    "/v1/messages": ANTHROPIC | {"max_tokens": 200},
    "/api/chat": {"model": "chat", "messages": HELLO, "tools": OPENAI["tools"]} | GREEDY,
    "/api/generate": {"model": "chat", "prompt": "a"} | GREEDY,
    "/completion": COMPLETION,
}
POSTS = {
    "/v1/chat/completions/input_tokens": OPENAI,
    "/v1/responses/input_tokens": RESPONSES,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/v1/responses/compact": {"model": "chat", "input": "Hello"},
    "/chat/completions": OPENAI,
    "/responses": GENERATIONS["/v1/responses"],
    "/completions": COMPLETION,
    "/infill": COMPLETION | {"input_prefix": "b", "input_suffix": "c"},
    **dict.fromkeys(("/v1/embeddings", "/embeddings", "/embedding"), EMBED),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/v1/reranking", "/rerank", "/reranking"), RERANK),
    "/v1/audio/speech": {"model": "voice", "input": "Hi.", "stream_format": "sse"},
    "/ui/markdown": {"text": "A *b*"},
    "/api/embed": {"model": "bert", "input": "a"},
    "/api/embeddings": {"model": "bert", "prompt": "a"},
    "/api/show": {"model": "chat"},
    "/api/pull": {"model": "chat"},
    "/models/load": {"model": "chat"},
    "/tokenize": {"model": "chat", "content": "Hi", "with_pieces": True},
    "/detokenize": {"model": "chat", "tokens": [72]},
    "/apply-template": OPENAI,
}
GETS = ["/v1/models", "/v1/models/chat", "/models", "/props?model=chat", "/health"]
GETS += ["/health?probe=1&model=chat", "/api/tags", "/api/ps", "/api/version"]
GETS += ["/v1/audio/voices?model=voice", "/access"]


def facts(value, path, stable):
    """Each field of a JSON value with its type, or its value if its name matches `stable`."""
    if isinstance(value, dict):
        # Events and content blocks of different types have different fields.
        path += f"<{value['type']}>" if isinstance(value.get("type"), str) else ""
        return {f"{path}: object"}.union(
            *(facts(value[key], f"{path}.{key}", stable) for key in value)
        )
    if isinstance(value, list):
        return {f"{path}: array"}.union(*(facts(item, f"{path}[]", stable) for item in value))
    if re.fullmatch(stable, path.rpartition(".")[2]):
        return {f"{path} = {value!r}"}
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def documents(response):
    """The JSON in a response: its whole body, or each event or line of a stream."""
    if response.headers["content-type"].startswith("application/json"):
        return [response.json()]
    return list(map(json.loads, re.findall(r"^(?:data: )?(\{.*)$", response.text, re.MULTILINE)))


class Recorder:
    """Calls a server in every way that it offers, and keeps the facts of each reply."""

    def __init__(self, server):
        self.server = server
        self.facts, self.routes = set(), set()

    def keep(self, source, replies):
        assert replies, source
        self.facts |= facts(
            replies, source, STABLE if len(replies) > 1 else STABLE_IN_WHOLE_REPLIES
        )

    def send(self, method, path, expected=200, **request):
        response = self.server.http.request(method, path, **request)
        assert response.status_code == expected, (path, response.text)
        self.routes.add((method, path.partition("?")[0]))
        return response

    def call(self, method, path, expected=200, label=None, **request):
        response = self.send(method, path, expected, **request)
        source = f"{method} {label or path} {expected} {response.headers['content-type']}"
        self.keep(source, documents(response))
        self.facts |= {f"{source} header {name}" for name in response.headers}
        return response

    def generation(self):
        for path, body in GENERATIONS.items():
            self.call("POST", path, json=body | {"stream": False})
            usage = USAGE if path.endswith("completions") else {}
            self.call("POST", path, json=body | usage | {"stream": True})
            self.call("POST", path, 404, json=body | {"model": "absent"})
            self.call("POST", path, 400, content="{")
        stored = self.call("POST", "/v1/responses", json=GENERATIONS["/v1/responses"]).json()
        self.call("GET", f"/v1/responses/{stored['id']}/input_items", label="input_items")
        for method in ("GET", "DELETE"):
            self.call(method, f"/v1/responses/{stored['id']}", label="/v1/responses/ID")

    def speech(self):
        upload = {"files": {"file": recording(chirps(1))}}
        for form in ({}, {"response_format": "verbose_json"}, {"stream": "true"}):
            self.call("POST", "/v1/audio/transcriptions", data=form, **upload)
        self.call("POST", "/audio/transcriptions", **upload)
        self.call("POST", "/v1/audio/translations", 400, **upload)
        subtitles = self.send("POST", "/v1/audio/subtitles", json=SEGMENTS).text
        self.facts.add(f"subtitles {subtitles}")
        with connect(self.server, "voxtral") as socket:
            socket.append(chirps(1))
            socket.finish()
        self.keep("realtime", socket.events)

    def other_routes(self):
        for path, body in POSTS.items():
            self.call("POST", path, json=body)
        for path in GETS:
            self.call("GET", path)
        self.call("DELETE", "/api/delete", 400, json={"model": "chat"})

    def management(self, folder):
        def as_owner(method, path, expected=200, **body):
            owner = self.server.as_owner
            return self.call(method, path, expected, headers=owner, json=body or None)

        self.call("POST", "/models/match", json={"path": str(folder / "chat")})
        as_owner("POST", "/models/settings", model="llama", settings={"top_k": 5})
        for path in ("/settings", "/models/settings?model=llama", "/models/suggestions"):
            as_owner("GET", path)
        self.server.hub.repositories["org/new"] = MODEL
        as_owner("POST", "/models/preview", model="org/new")
        self.server.hub.stalls["model.safetensors"] = 1
        as_owner("POST", "/models/pull", 202, model="org/new")
        eventually(lambda: ("model.safetensors", 0) in self.server.hub.sent)
        as_owner("POST", "/models/pull/cancel", model="org/new")
        as_owner("GET", "/models/pulls")
        as_owner("POST", "/models/delete", model="llama", dry_run=True)

    def grpc(self):
        with Fleet(self.server) as client:
            stream = client.start("chat", response={"return_output_logprobs": True})
            self.keep("Generate", list(map(MessageToDict, stream)))
            self.keep("GetModelInfo", [MessageToDict(client.call("GetModelInfo", model="chat"))])
            for method in ("GetServerInfo", "GetLoad", "Health"):
                self.keep(method, [MessageToDict(client.call(method))])

    def commands(self, folder):
        for words in (
            ["list", "--models-dir", folder],
            ["show", "chat", "--models-dir", folder],
            ["ps", "--port", self.server.http.base_url.port],
        ):
            self.keep(words[0], [self.server.user.json(*words)])

    def metrics(self):
        self.routes.add(("GET", "/metrics"))
        for family in text_string_to_metric_families(self.server.http.get("/metrics").text):
            self.facts.add(f"metric {family.name}: {family.type}")
            for sample in family.samples:
                # A route's label shows only which requests were made.
                labels = sample.labels | ({"route": "any"} if "route" in sample.labels else {})
                self.facts.add(f"metric {sample.name} {sorted(labels.items())}")

    def unload(self):
        self.routes.add(("GET", "/models/sse"))
        with self.server.http.stream("GET", "/models/sse") as stream:
            lines = stream.iter_lines()
            next(lines)
            self.call("POST", "/models/unload", json={"model": "chat"})
            event = next(line for line in lines if line.startswith("data: "))
        self.keep("/models/sse", [json.loads(event.removeprefix("data: "))])


@pytest.fixture(scope="module")
def declared(release):
    return declared_by(release)


@pytest.fixture(scope="module")
def recordings(release, models, tmp_path_factory):
    """The same calls, to the release's server and to today's."""
    folder = tmp_path_factory.mktemp("served")
    families.build(folder / "chat", "qwen3.5", families.SCRIPTS["qwen3.5"])
    tts.build_pocket(folder / "voice")
    for name in ("bert", "llama", "voxtral"):
        checkpoints.copy(models / name, folder / name)

    def record(home, variables):
        # Whether any tokens are drafted depends on timing.
        flags = "--models-dir", folder, "--grpc-port", 0, "--no-speculation"
        with owned_server(home, *flags, **variables) as server:
            recorder = Recorder(server)
            recorder.generation()
            recorder.speech()
            recorder.other_routes()
            recorder.grpc()
            recorder.commands(folder)
            recorder.metrics()
            recorder.unload()
            recorder.management(folder)
        return recorder

    with ThreadPoolExecutor() as pool:
        homes = [tmp_path_factory.mktemp(name) for name in ("old", "new")]
        return list(pool.map(record, homes, [{"PYTHONPATH": release}, {}]))


def test_commands_and_flags(declared):
    assert ("service", "logs", "exists") in declared["command_line"]
    assert declared["command_line"] - declarations.command_line(build_parser()) == set()


def test_settings_keep_their_defaults_flags_and_variables(declared):
    def settings(*flags, **variables):
        variables |= {"MLXSERVE_CONFIG": os.devnull}
        return load_config(vars(parse(["serve", *flags])), variables).settings()

    assert len(declared["settings"]) > 60
    for name, setting in declared["settings"].items():
        from_variable = settings(**{setting["variable"]: setting["text"]})
        assert getattr(settings(), name) == NEW_DEFAULTS.get(name, setting["default"]), name
        assert getattr(settings(*setting["flags"]), name) == setting["value"], name
        assert getattr(from_variable, name) == setting["value"], name


def test_the_grpc_contract(declared):
    assert declared["grpc"] - declarations.grpc_contract(DESCRIPTOR) == set()


def test_every_route_of_the_release_is_compared(declared, recordings):
    called = [" ".join(route) for route in recordings[0].routes]
    for route in declared["routes"]:
        pattern = re.sub(r"\{.*\}", r"\\w+", " ".join(route))
        assert any(re.fullmatch(pattern, call) for call in called), route


def test_response_fields_events_and_metrics(recordings):
    old, new = recordings
    assert sorted(old.facts - new.facts) == []
