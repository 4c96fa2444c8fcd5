"""`mlxserve run` with one prompt."""

import asyncio
import json
import select
import signal
import socket
import subprocess

import psutil
import pytest
from openai.types.chat import ChatCompletion

from mlxserve.cli.commands.run.files import mentioned
from mlxserve.cli.local_server import own_router, private_server
from mlxserve.cli.running_server import find_served
from mlxserve.hub.catalog.entry import Entry
from mlxserve.settings.sources import Config
from tests.support.checkpoints import RECITAL
from tests.support.documents import pdf
from tests.support.hub import write
from tests.support.media import asking, clip, encoded, noise, part
from tests.support.server import COMMAND, environment, mlxserve
from tests.support.speech import chirps, recording


def test_the_answer_goes_to_stdout_and_the_counts_to_stderr(models):
    result = mlxserve("run", "-m", models / "reciter", "--raw", stdin="x")
    assert (result.returncode, result.stdout) == (0, RECITAL + "\n")
    assert result.stderr.startswith("1 prompt tokens in")
    assert result.stderr.count("\n") == 1


def test_json_is_what_the_server_answers_and_piped_text_joins_the_prompt(models, server):
    flags = ["--system", "Be brief", "-p", "Hello", "-n", 12, "--temp", 0.7, "--seed", 5, "--json"]
    result = mlxserve("run", "--models-dir", models, "-m", "Llama", *flags, stdin="A file\n")
    printed = ChatCompletion.model_validate(json.loads(result.stdout))
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "A file\n\nHello"},
    ]
    served = server.chat("llama", messages, max_tokens=12, temperature=0.7, seed=5)
    assert printed.choices == served.choices
    assert (printed.model, printed.usage.total_tokens) == ("llama", served.usage.total_tokens)


def test_ctrl_c_prints_one_line_and_leaves_no_worker(models):
    command = [COMMAND, "run", "-m", models / "llama", "-p", "Hello", "--temp", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        process.stdout.read(1)
        (worker,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, b"mlxserve: interrupted\n")
    assert not worker.is_running()


def test_a_closed_pipe_ends_it_quietly(models):
    command = [COMMAND, "run", "-m", models / "llama", "-p", "Hello", "--temp", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def on(server):
    return "--port", server.http.base_url.port


def test_a_server_with_the_same_model_and_settings_answers(talkers):
    result = mlxserve("run", talkers.folder / "qwen3", "Hello", "--temp", 0, *on(talkers))
    assert result.stdout == "It is 4. STOP here\n"
    assert result.stderr.startswith(f"Using the server at {talkers.url}\nLet me see.")


def test_a_schema_and_an_attachment_reach_the_server(models, server, tmp_path):
    schema = {"properties": {"a": {"const": "\u2028"}}, "required": ["a"], "type": "object"}
    saved = {"name": "reply", "schema": schema | {"additionalProperties": False}}
    (tmp_path / "schema").write_text(json.dumps(saved), encoding="utf-8-sig")
    (tmp_path / "notes").write_text("Notes")
    flags = "--format", tmp_path / "schema", "--file", tmp_path / "notes", "--temp", 0, "--json"
    result = mlxserve("run", models / "llama", "Hello", *flags, *on(server))
    assert "own copy" not in result.stderr
    assert json.loads(json.loads(result.stdout)["choices"][0]["message"]["content"]) == {
        "a": "\u2028"
    }


def test_a_keyword_that_is_not_enforced_is_named_unless_the_file_is_strict(models, server):
    def run(**wrapper):
        saved = json.dumps(wrapper | {"schema": {"enum": [[1, 2]], "contains": {"const": 1}}})
        return mlxserve("run", models / "llama", "Hello", "--format", saved, *on(server))

    loose, strict = run(), run(strict=True)
    assert json.loads(loose.stdout) == [1, 2]
    assert "Warning: --format: did not enforce `contains` at #" in loose.stderr
    assert strict.returncode and "--format cannot be enforced in full: `contains`" in strict.stderr


def test_a_file_that_is_named_or_piped_is_attached(models, server, tmp_path):
    (tmp_path / "red.png").write_bytes(picture := encoded(noise(0)))
    question = f"What colour is {tmp_path / 'red.png'}?"
    command = [COMMAND, "run", models / "qwen3-vl", "-n", "1", "--json", *map(str, on(server))]
    expected = server.chat("qwen3-vl", asking(part("image", picture), question)).usage.prompt_tokens

    named = subprocess.run([*command, question], input=b"", capture_output=True, env=environment())
    assert f"Attached {tmp_path / 'red.png'}\n".encode() in named.stderr
    assert json.loads(named.stdout)["usage"]["prompt_tokens"] == expected

    (tmp_path / "red.png").unlink()
    piped = subprocess.run(
        [*command, question], input=picture, capture_output=True, env=environment()
    )
    assert b"Attached standard input" in piped.stderr and b"no such file" in piped.stderr
    assert json.loads(piped.stdout)["usage"]["prompt_tokens"] == expected

    refused = subprocess.run(command, input=b"caf\xe9", capture_output=True, env=environment())
    assert refused.returncode == 1 and b"standard input is not text in UTF-8" in refused.stderr


def test_which_files_a_sentence_names(tmp_path, monkeypatch, capsys):
    files = {
        "a b.png": encoded(noise(0)),
        "blob": clip([noise(0)]),
        "c.pdf": pdf("One"),
        "d.wav": recording(chirps(1)),
        "e.ts": b"let a = 1",
    }
    monkeypatch.chdir(write(tmp_path, files))
    text = r"It's 'a b.png', ./a\ b.png (./blob), `c.pdf` or d.wav? See ./e.ts and /v1/models."
    found = [("image", "a b.png"), ("video", "./blob"), ("document", "c.pdf"), ("audio", "d.wav")]
    assert mentioned(text, {}, []) == found
    assert capsys.readouterr().err.startswith("Warning: ./e.ts is not attached")
    assert mentioned(text, {"image": "no tower"}, ["./d.wav"]) == [("document", "c.pdf")]
    assert capsys.readouterr().err.count("this model takes no pictures") == 2


def test_its_own_copy_reads_what_the_server_may_not_and_cut_json_is_an_error(models, server):
    flags = "--file", "/dev/stdin", "--format", "json", "-n", 1
    result = mlxserve("run", models / "llama", "Hello", *flags, *on(server), stdin="Notes")
    assert (result.returncode, result.stdout) == (1, "{\n")
    assert "uses its own copy" in result.stderr
    assert "the token limit cut the answer off" in result.stderr


@pytest.mark.parametrize(
    ("given", "remark"),
    [
        ({"max_batch": 32, "idle_timeout": 5}, "Using"),
        ({"kv_bits": 8, "max_batch": 2}, "differs in --kv-bits, --max-batch"),
        ({"system_prompt": "Be brief"}, "differs in --system-prompt"),
    ],
)
def test_which_settings_must_agree(models, server, capsys, given, remark):
    config = Config(given | {"port": server.http.base_url.port, "dtype": "float32"})
    served = asyncio.run(find_served(config, Entry.at("any name", models / "llama")))
    assert remark in capsys.readouterr().err
    assert bool(served) == (remark == "Using")


def test_nothing_is_sent_to_another_program_on_the_port(models):
    with socket.create_server(("127.0.0.1", 0)) as other:
        config = Config({"port": other.getsockname()[1]})
        assert asyncio.run(find_served(config, Entry.at("llama", models / "llama"))) is None
        assert select.select([other], [], [], 0)[0] == []


def test_the_only_model_that_fits_need_not_be_named(models):
    result = mlxserve("run", "Say a word", "-n", 1, "--models-dir", models / "llama")
    assert result.returncode == 0
    assert result.stderr.startswith("Using llama, the only chat model here\n")


@pytest.mark.parametrize("flag", ["--temp", "--temperature"])
def test_a_temperature_is_the_requests_own_under_either_spelling(models, server, flag):
    result = mlxserve("run", models / "llama", flag, 3, "Hello", "-n", 1, *on(server))
    assert result.returncode == 0
    assert result.stderr.startswith("Using the server")


def test_only_the_command_can_use_its_own_server(models):
    """That server reads any file that the user can."""

    async def statuses():
        router, _ = own_router(Config({"model": str(models / "llama")}), "chat")
        async with private_server(router) as served, served.connect() as client:
            with_key = await client.http.get("/v1/models")
            without = await client.http.get("/v1/models", headers={"authorization": ""})
        return [with_key.status_code, without.status_code]

    assert asyncio.run(statuses()) == [200, 401]
