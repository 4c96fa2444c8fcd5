"""What users stored with any release opens whole. tests/ui has what the web page stores."""

import json
import os
import plistlib
import random
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pexpect
import pytest

from mlxserve.settings.sources import load_config
from mlxserve.worker.jobs.distill.corpus import Corpus
from tests.support.hub import User
from tests.support.media import encoded, noise
from tests.support.reference import TOLERANCE
from tests.support.release import declared_by
from tests.support.server import COMMAND, HELLO, Server, environment, eventually, mlxserve

# Full attention, which is stored as spans, and a recurrent hybrid, which needs a snapshot too.
CACHED_MODELS = ["llama", "qwen3.5"]
LONG_MESSAGE = "".join(random.Random(0).choices("abcdefgh ", k=300))
# A stand-in that accepts every job, and reports it as running once it is installed.
LAUNCHCTL = """#!/bin/sh
case $1 in
  bootstrap) printf '{\\n\\tpid = 42\\n}' > "$HOME/loaded";;
  print) cat "$HOME/loaded";;
esac
"""
# The line editor turns bracketed paste on when it starts to read, and off when it has a line.
READING, READ = "\x1b[?2004h", "\x1b[?2004l"
UP_ARROW = "\x1b[A"


def test_a_settings_file_with_every_key(each_release, tmp_path):
    settings = declared_by(each_release)["settings"]
    per_model = {name: setting for name, setting in settings.items() if setting["per_model"]}
    for heading, keys in (("", settings), ('[models."org/name"]', per_model)):
        lines = [f"{name} = {json.dumps(setting['text'])}" for name, setting in keys.items()]
        (tmp_path / "config.toml").write_text("\n".join([heading, *lines]))
        loaded = load_config({"config": str(tmp_path / "config.toml")}, {}).settings(["org/name"])
        expected = {name: setting["value"] for name, setting in keys.items()}
        assert {name: getattr(loaded, name) for name in keys} == expected


def replies(models, cache, **variables):
    """Each model's reply to the long message, from a server that has only the disk cache."""

    def ask(model):
        messages = [{"role": "user", "content": LONG_MESSAGE}]
        options = {"max_tokens": 8, "temperature": 0, "logprobs": True, "ignore_eos": True}
        return server.chat(model, messages, **options)

    flags = "--models-dir", models, "--cache-dir", cache, "--disk-cache-size", "64MB"
    with Server(*flags, **variables) as server, ThreadPoolExecutor() as pool:
        answered = list(pool.map(ask, CACHED_MODELS))
        # A worker writes its latest snapshots when it stops.
        for model in CACHED_MODELS:
            server.http.post("/models/unload", json={"model": model}).raise_for_status()
    return answered


def test_the_disk_cache(each_release, models, tmp_path):
    old_replies = replies(models, tmp_path, PYTHONPATH=each_release)
    new_replies = replies(models, tmp_path)
    for old, new in zip(old_replies, new_replies, strict=True):
        assert old.usage.prompt_tokens_details.cached_tokens == 0
        assert new.usage.prompt_tokens_details.cached_tokens >= len(LONG_MESSAGE), new.model
        expected, tokens = (reply.choices[0].logprobs.content for reply in (old, new))
        assert [token.bytes for token in tokens] == [token.bytes for token in expected]
        logprobs = pytest.approx([token.logprob for token in expected], abs=TOLERANCE)
        assert [token.logprob for token in tokens] == logprobs


def chat_in_a_terminal(model, cache, lines, **variables):
    """Type these lines into `mlxserve run`, and leave."""
    words = ["run", str(model), "--cache-dir", str(cache), "--temp", "0", "-n", "4"]
    env = environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR=1, **variables)
    with pexpect.spawn(COMMAND, words, env=env, encoding="utf-8", timeout=120) as terminal:
        for line in lines:
            terminal.expect_exact(READING)
            terminal.expect_exact(">>>")
            terminal.send(f"{line}\r")
            terminal.expect_exact(READ)
        terminal.expect_exact(READING)
        terminal.sendeof()
        terminal.expect(pexpect.EOF)


def test_a_saved_terminal_chat_and_the_typed_history(each_release, models, tmp_path):
    old, new, picture = (tmp_path / name for name in ("old.json", "new.json", "a.png"))
    picture.write_bytes(encoded(noise(0)))
    lines = ["/system Be brief", f"/image {picture} What is this?", "Why, 日本?", f"/save {old}"]
    chat_in_a_terminal(models / "qwen3-vl", tmp_path, lines, PYTHONPATH=each_release)
    picture.unlink()
    # The history then ends in the question, /save and /load.
    lines = [f"/load {old}", UP_ARROW * 3, f"/save {new}"]
    chat_in_a_terminal(models / "qwen3-vl", tmp_path, lines)

    saved, continued = (json.loads(file.read_text())["messages"] for file in (old, new))
    assert [message["role"] for message in saved] == ["system", *["user", "assistant"] * 2]
    *loaded, question, answer = continued
    assert loaded == saved
    assert (question["content"], answer["role"]) == ("Why, 日本?", "assistant")


def test_the_launchd_job(each_release, models, tmp_path):
    (tmp_path / "launchctl").write_text(LAUNCHCTL)
    (tmp_path / "launchctl").chmod(0o755)
    (tmp_path / "config.toml").write_text('alias = ["claude-*=llama"]')
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    user = {"HOME": tmp_path, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    flags = ["--port", port, "--models-dir", models, "--api-key", "secret", "--no-speculation"]
    flags += ["--config", tmp_path / "config.toml"]
    installed = mlxserve("service", "install", *flags, **user, PYTHONPATH=each_release)
    assert installed.returncode == 0, installed.stderr

    old = json.loads(
        mlxserve("service", "status", "--json", **user, PYTHONPATH=each_release).stdout
    )
    new = json.loads(mlxserve("service", "status", "--json", **user).stdout)
    assert old["state"] == "running" and old.items() <= new.items()

    # As launchd would start it after the upgrade: with only the job's own variables.
    job, log = plistlib.loads(Path(old["plist"]).read_bytes()), Path(old["log"])
    env = job["EnvironmentVariables"] | {"HOME": str(tmp_path)}
    with (
        log.open("w") as output,
        subprocess.Popen(job["ProgramArguments"], env=env, stderr=output) as server,
        httpx.Client(base_url=old["url"], trust_env=False, timeout=120) as client,
    ):
        try:
            eventually(lambda: server.poll() is not None or old["url"] in log.read_text())
            assert client.get("/v1/models").status_code == 401
            model = client.get("/v1/models/claude-x", headers={"x-api-key": "secret"})
            assert model.json()["id"] == "llama"
        finally:
            server.terminate()


def test_an_unfinished_training_and_a_trained_head(release, models, tmp_path):
    old, new = User(tmp_path, PYTHONPATH=release), User(tmp_path)
    model = "-m", models / "llama", "--cache-dir", tmp_path / "cache"
    with old.starting("train-drafter", *model, "--time", "30s") as process:
        (shard, *_) = eventually(lambda: list(tmp_path.glob("cache/**/answers-*.safetensors")))
        saved_tokens = eventually(lambda: (count := Corpus(shard.parent).tokens) > 500 and count)
        process.send_signal(signal.SIGINT)
        process.communicate()
    unfinished = shutil.copytree(shard.parents[1], tmp_path / "unfinished")

    assert old("train-drafter", *model, "--time", "1s").returncode == 0
    resumed = new("train-drafter", *model, "--time", "1s", "--output", unfinished, "--json")
    assert "Resuming" in resumed.stderr
    assert json.loads(resumed.stdout)["tokens"] >= saved_tokens

    with Server(*model) as server:
        server.chat("any", max_tokens=20)
        (listed,) = server.models().values()
    assert listed["drafter"]["name"] == "trained head" and listed["worker"]["drafted_tokens"]


def test_a_batchs_results(release, models, tmp_path):
    def run(names, **variables):
        request = {"url": "/v1/chat/completions", "body": {"messages": HELLO, "max_tokens": 2}}
        lines = [json.dumps({"custom_id": name} | request) for name in names]
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        flags = "-m", models / "llama", "--no-server"
        said = mlxserve("batch", tmp_path / "a.jsonl", *flags, **variables).stderr
        return said, (tmp_path / "a.results.jsonl").read_text()

    _, old = run("ab", PYTHONPATH=release)
    said, new = run("abc")
    assert "3 succeeded (2 in an earlier run)" in said
    assert "2 earlier result(s) do not say which weights" in said
    assert new.startswith(old) and new.count("\n") == 3


def test_the_owners_token(release, tmp_path):
    with Server(HOME=tmp_path, HF_HOME=tmp_path, PYTHONPATH=release):
        token = mlxserve("open", "--token", HOME=tmp_path, PYTHONPATH=release).stdout.strip()
    with Server(HOME=tmp_path, HF_HOME=tmp_path) as server:
        assert server.http.get("/access", headers={"x-api-key": token}).json()["owner"]
