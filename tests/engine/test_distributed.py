"""Real ranks on loopback, on MLX's ring. `ssh` is a stand-in that runs its command here."""

import contextlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from mlx.utils import tree_flatten

from mlxserve.engine.distributed.hosts import read_hosts
from mlxserve.protocol.errors import ServeError
from tests.support import checkpoints
from tests.support.server import Server, eventually

LOOPBACK = {"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}
FAR = LOOPBACK | {"ssh": "far"}
SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
if [ "$1" = gone ]; then echo "ssh: connect to host gone: No route to host" >&2; exit 255; fi
printf 'A login script says hello'
exec sh -c "$2"
"""
# Each rank's model, its hosts after the first, and any further setting.
GROUPS = {
    "tensor": ("llama-4bit", [FAR], 'prefix_cache_size = "120KB"\ndtype = "checkpoint"'),
    "windows": ("gpt-oss", [LOOPBACK], "kv_bits = 8"),
    "recurrent": (None, [LOOPBACK], ""),
    "pipeline": ("qwen3.5", [LOOPBACK], 'sharding = "pipeline"'),
    "thirds": ("llama", [LOOPBACK] * 2, ""),
    "family": ("gemma3", [LOOPBACK], ""),
    "gone": ("llama", [LOOPBACK | {"ssh": "gone"}], ""),
    "no-python": ("llama", [FAR | {"python": "~/no such/python"}], ""),
    "no-model": ("llama", [FAR | {"model": "/no/such/model"}], ""),
    "other-model": ("llama", [FAR | {"model": "{folder}/family"}], ""),
}
# This family splits its output head too, which our usual, odd vocabulary would forbid.
EVEN = {
    "model_type": "qwen3_5",
    "text_config": checkpoints.COMMON | checkpoints.RECURRENT | {"vocab_size": 264},
}


@contextlib.contextmanager
def server_that_loses_ranks(*arguments, **variables):
    """A server whose only tracebacks are from passes that fail before a broken group is stopped."""
    with Server(*arguments, logs_faults=True, **variables) as server:
        yield server
        log = server.log
    lost_ranks = log.count("RuntimeError: [ring] connection to a peer was lost")
    assert log.count("Traceback") <= lost_ranks, log


@pytest.fixture(scope="module")
def groups(models, tmp_path_factory):
    folder, sections = tmp_path_factory.mktemp("groups"), []
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)
    for name, (model, others, more) in GROUPS.items():
        for copy in (name, f"{name}-alone"):
            if model:
                checkpoints.copy(models / model, folder / copy)
            else:
                checkpoints.save(folder / copy, EVEN, checkpoints.random_weights(EVEN))
        hosts = json.dumps([LOOPBACK, *others]).replace("{folder}", str(folder))
        (folder / f"{name}.json").write_text(hosts)
        sections += [f'[models.{name}]\nhostfile = "{name}.json"', more]
        sections += [f"[models.{name}-alone]", more]
    (folder / "config.toml").write_text("\n".join(["models_dir = '.'", *sections]))
    flags = "--config", folder / "config.toml", "--models-max", 2, "--stall-timeout", 6
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    with server_that_loses_ranks(*flags, PATH=path) as server:
        yield server


def complete(server, model, prompt, **options):
    usual = {"max_tokens": 24, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    reply = server.complete(model, prompt, **usual | options)
    return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens


def ranks(server, model):
    return [psutil.Process(rank["pid"]) for rank in server.worker(model)["ranks"]]


def ended(processes):
    def is_over(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_over, processes))


@pytest.mark.parametrize("model", ["windows", "recurrent", "pipeline", "tensor"])
def test_a_group_answers_as_one_process_does(groups, model):
    start = "A start that they all share, and that is longer than a window. "
    asked = [
        (start + "abc" * count, {"max_tokens": 10 + 5 * count} | more)
        for count in range(3)
        for more in ({}, {"temperature": 1, "seed": count, "repetition_penalty": 1.2})
    ]
    # This one is in a group of its own, and its buffers change hands.
    asked.insert(0, (start * 20, {"max_tokens": 40}))
    asked.append((start * 21, {"max_tokens": 4}))
    # These overfill the smallest prefix cache.
    asked += [(f"{number} {start * 2}", {"max_tokens": 2}) for number in range(4)]
    with ThreadPoolExecutor(8) as pool:
        alone, sharded = (
            list(pool.map(lambda one, n=name: complete(groups, n, one[0], **one[1])[0], asked))
            for name in (f"{model}-alone", model)
        )
    for got, expected in zip(sharded, alone, strict=True):
        assert got.tokens == expected.tokens
        assert got.token_logprobs == pytest.approx(expected.token_logprobs, abs=0.02)
    copying = {"guided_regex": "(abcd){4}z(abcd){2}", "max_tokens": 25, "logprobs": 0}
    got, expected = (
        groups.complete(m, "abcd" * 9, **copying, seed=0) for m in (model, f"{model}-alone")
    )
    scores = (reply.choices[0].logprobs.token_logprobs for reply in (got, expected))
    assert next(scores) == pytest.approx(next(scores), abs=0.02)
    assert bool(got.timings["draft_n"]) == (model != "pipeline")
    complete(groups, model, start, max_tokens=1)
    again, cached = complete(groups, model, start, max_tokens=10)
    assert again.tokens == alone[1].tokens and cached == len(start) - 1
    assert groups.worker(model)["sharding"] == ("pipeline" if model == "pipeline" else "tensor")


@pytest.mark.parametrize(
    ("harm", "words"), [(signal.SIGKILL, "was ended by signal 9"), (signal.SIGSTOP, "was silent")]
)
def test_a_lost_rank_ends_the_group_and_the_next_request_starts_it(groups, harm, words):
    expected = complete(groups, "tensor", "Hello")[0].tokens
    with groups.endless("tensor") as stream:
        group = ranks(groups, "tensor")
        group[1].send_signal(harm)
        with pytest.raises(openai.APIError, match=f"lost rank 1 on far, which {words}"):
            list(stream)
    eventually(lambda: ended(group))
    assert complete(groups, "tensor", "Hello")[0].tokens == expected


def test_unloading_ends_every_rank(groups):
    complete(groups, "tensor", "Hello")
    group = ranks(groups, "tensor")
    groups.http.post("/models/unload", json={"model": "tensor"}).raise_for_status()
    eventually(lambda: ended(group))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("thirds", "cannot be split 3 ways: .*`num_attention_heads` of 4 is no multiple of 3"),
        ("family", "cannot be split 2 ways: .*none for gemma3_text"),
        ("gone", "rank 1 on gone, which cannot be reached .*No route to host"),
        ("no-python", "rank 1 on far, which could not start .*no such/python"),
        ("no-model", "rank 1 on far, .*/no/such/model does not exist"),
        ("other-model", "rank 1 on far has other weights"),
    ],
)
def test_what_keeps_a_group_from_starting_is_named(groups, model, words):
    response = groups.http.post("/models/load", json={"model": model})
    assert re.search(words, response.json()["error"]["message"])


def test_jaccl_gets_the_environment_that_mlx_launch_gives_it(tmp_path):
    listed = [LOOPBACK | {"rdma": [None, "en2"]}, {"ssh": "far", "rdma": ["en3", None]}]
    content = {"backend": "jaccl-ring", "envs": ["A=b=c"], "hosts": listed}
    (file := tmp_path / "hosts.json").write_text(json.dumps(content))
    hosts = read_hosts(str(file))
    assert [hosts.listening(0), hosts.listening(1), hosts.variables] == [
        ["127.0.0.1"],
        [],
        {"A": "b=c"},
    ]
    assert hosts.environment([["127.0.0.1:5"], []]) == (
        {"MLX_JACCL_COORDINATOR": "127.0.0.1:5", "MLX_JACCL_RING": "1"},
        {"MLX_IBV_DEVICES": '[[null, "en2"], ["en3", null]]'},
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "JSONDecodeError"),
        (json.dumps([LOOPBACK]), "two hosts or more"),
        (json.dumps([LOOPBACK, {"ssh": "far"}]), "far has no `ips`"),
        (json.dumps([LOOPBACK, FAR | {"ssh": "-oProxyCommand=x"}]), "ssh"),
        (json.dumps({"backend": "jaccl", "hosts": [LOOPBACK, FAR]}), "`rdma`"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, content, words):
    (file := tmp_path / "hosts.json").write_text(content)
    with pytest.raises(ServeError, match=f"hosts.json.*{words}"):
        read_hosts(str(file))


def test_smollm_over_three_ranks(smollm, tmp_path):
    (hostfile := tmp_path / "hosts.json").write_text(json.dumps([LOOPBACK] * 3))
    prompts = ["The capital of France is", "def add(a, b):", "One, two, three,"]

    def texts(server):
        with ThreadPoolExecutor(3) as pool:
            replies = pool.map(
                lambda p: server.complete("", p, max_tokens=5, temperature=0), prompts
            )
            return [reply.choices[0].text for reply in replies]

    with Server("-m", smollm) as alone:
        expected = texts(alone)
    assert "Paris" in expected[0]
    with server_that_loses_ranks("-m", smollm, "--hostfile", hostfile) as server:
        with server.chat("", stream=True, max_tokens=None, ignore_eos=True) as stream:
            (name,) = server.models()
            # A slow load opens the stream with a heartbeat.
            eventually(lambda: server.worker(name).get("generated_tokens"))
            model, group = server.models()[name], ranks(server, name)
            group[2].kill()
            with pytest.raises(openai.APIError, match=r"lost rank 2 on 127\.0\.0\.1"):
                list(stream)
        eventually(lambda: ended(group))
        with ThreadPoolExecutor(1) as beside:
            leaving = beside.submit(lambda: server.endless("").close())
            assert texts(server) == expected
            leaving.result()
        eventually(lambda: server.worker(name)["running"] == 0)

    config = json.loads((smollm / "config.json").read_text())
    sizes = {k: v.nbytes for k, v in tree_flatten(checkpoints.architecture(config).parameters())}
    layers = sum(size for key, size in sizes.items() if ".layers." in key)
    for rank in model["worker"]["ranks"]:
        own = rank["weight_bytes"] - (sum(sizes.values()) - layers)
        assert own == pytest.approx(layers / 3, rel=0.01)
