"""`mlxserve run` with one prompt."""

import json
import signal
import subprocess

import psutil
from openai.types.chat import ChatCompletion

from tests.support.checkpoints import RECITAL
from tests.support.server import COMMAND, environment, mlxserve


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
