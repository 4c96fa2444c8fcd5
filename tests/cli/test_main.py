"""Whatever goes wrong, a command prints one line and exits non-zero."""

import signal
import socket
import subprocess
import sys

import pytest

from mlxserve.bench.process import free_port
from mlxserve.cli.parser import parse
from tests.support import checkpoints
from tests.support.hub import assert_fails
from tests.support.server import Server, mlxserve


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("srve", "COMMAND"),
        ("serve --prot 1", "--prot"),
        ("serve --port http", "--port: expected a whole number"),
        ("run -p Hi", "name a model with -m"),
        ("run -m llama", "give a prompt"),
        ("run -m lama -p Hi", "did you mean llama"),
        ("run -m ./absent -p Hi", "the folder ./absent does not exist"),
        ("run -m {models} -p Hi", "name one"),
        ("run -m {models}/llama/config.json -p Hi", "is a file"),
        ("run -m org/absent -p Hi", "cannot download org/absent: HF_HUB_OFFLINE is set"),
        ("run ./model.gguf Hi", "is GGUF"),
        ("run llama Hi -p Hello", "unrecognized arguments: Hi"),
        ("run -m llama -p Hi --temp 900", "--temp: Expected"),
        ("run -m llama -p Hi -n 0", "--max-tokens must be at least 1"),
        ("run -m llama -p Hello --context-length 8", "24 tokens > 7"),
        ("transcribe -m whisper a.wav --temperature 1.5", "--temperature: Expected `float` <= 1"),
        ("verify lama", "did you mean llama"),
        ("verify", "there are several: "),
        ("verify llama -m llama", "unrecognized arguments: llama"),
        ("transcribe llama a.wav", "llama is a chat model"),
        ("serve --pooling sum", "expected one of auto, mean, cls, max, last"),
        ("bench --streams 1,x", "--streams"),
    ],
)
def test_a_mistake_prints_its_cause(user, models, arguments, cause):
    words = [word.format(models=models) for word in arguments.split()]
    assert_fails(user(*words, MLXSERVE_MODELS_DIR=models), cause)


def test_with_no_arguments_it_leads_to_a_first_answer(user, models):
    empty = user(MLXSERVE_MEMORY_LIMIT="2GB")
    assert (empty.returncode, empty.stderr) == (0, "")
    assert "  mlxserve serve --open\n" in empty.stdout
    assert "  mlxserve run mlx-community/Qwen3-1.7B-4bit\n" in empty.stdout
    assert "  mlxserve run llama\n" in user(MLXSERVE_MODELS_DIR=models / "llama").stdout


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails(mlxserve("serve", "--port", port), f"port {port} is in use")


def test_a_benchmark_with_nobody_listening():
    assert_fails(mlxserve("bench", "--url", f"http://127.0.0.1:{free_port()}"), "no answer from")


@pytest.mark.parametrize("command", [["run", "-p", "Hi"], ["serve", "--port", 0], ["bench"]])
def test_a_broken_checkpoint(models, tmp_path, command):
    folder = checkpoints.copy(models / "llama", tmp_path / "broken")
    (folder / "model.safetensors").write_bytes(b"")
    result = mlxserve(*command, "-m", folder)
    welcome = ("Serving", "Open that address", "  curl", "Download a model")
    lines = [line for line in result.stderr.splitlines() if not line.startswith(welcome)]
    result.stderr = "\n".join(lines)
    assert_fails(result, "model.safetensors: is truncated")


def test_ctrl_c_ends_a_server(tmp_path):
    with Server("--models-dir", tmp_path) as server:
        server.http.get("/health")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 130
        assert server.log.splitlines()[2:] == ["mlxserve: interrupted"]


def test_help_imports_no_library():
    command = [sys.executable, "-X", "importtime", "-m", "mlxserve", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--models-dir" in result.stdout
    assert "argparse" in imported
    assert not imported & {"asyncio", "httpx", "mlx", "msgspec", "numpy", "rich", "uvicorn"}
    assert not imported & {"huggingface_hub", "prompt_toolkit", "shtab"}


def test_help_shows_only_what_matters_to_a_command_and_the_rest_still_works(capsys):
    with pytest.raises(SystemExit):
        parse(["transcribe", "--help"])
    shown = capsys.readouterr().out
    assert "--language" in shown and "--kv-bits" not in shown
    assert parse(["transcribe", "a.wav", "--kv-bits", "8"]).kv_bits == "8"
