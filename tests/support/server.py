"""Runs the installed command as a user does, once or as a server."""

import atexit
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import httpx
import openai

COMMAND = str(Path(sys.executable).with_name("mlxserve"))
HELLO = [{"role": "user", "content": "Hello"}]
# The commands' home folder, where they keep the owner's token and converted models.
HOME = Path(tempfile.mkdtemp(prefix="mlxserve-home-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)


def environment(**changes):
    """The command's variables, which lead to no file of whoever runs the tests.

    That includes the Hugging Face cache, or a video's sound would go to whichever speech model
    another test has downloaded.
    """
    kept = {key: value for key, value in os.environ.items() if not key.startswith("MLXSERVE_")}
    for name in ("XDG_STATE_HOME", "HF_HUB_CACHE"):
        kept.pop(name, None)
    return (
        kept
        | {
            "HOME": str(HOME),
            "HF_HOME": str(HOME / "huggingface"),
            # An unknown name is looked up on the Hub, which only a stand-in may be.
            "HF_HUB_OFFLINE": str(int("HF_ENDPOINT" not in changes)),
            "MLXSERVE_CONFIG": str(Path(__file__).with_name("settings.toml")),
            "MLXSERVE_DISK_CACHE_SIZE": "0",
            "MLXSERVE_DRAIN_TIMEOUT": "0",
            "MLXSERVE_CACHE_DIR": os.devnull,
        }
        | {name: str(value) for name, value in changes.items()}
    )


def mlxserve(*arguments, stdin="", **variables):
    """Run the command to its end, with these extra environment variables."""
    command = [COMMAND, *map(str, arguments)]
    env = environment(**variables)
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=env)


def eventually(condition, seconds=60):
    """Poll the condition, and return its first true value. The limit only ends a failed test."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        # Frequent polls of a server would take the core that it needs.
        time.sleep(min(0.02 + waited / 20, 0.1))
    return value


class Server:
    """`mlxserve serve` on a free port, with its clients. A logged traceback fails the test."""

    def __init__(self, *arguments, open_files=None, logs_faults=False, **variables):
        """`open_files` is a hard limit on them. With `logs_faults`, tracebacks are expected."""
        limited = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh"] if open_files else []
        self._command = [*limited, COMMAND, "serve", "--port", "0", *map(str, arguments)]
        self._logs_faults = logs_faults
        self._env = environment(**variables)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
            with self._log.open("w") as log:
                self.process = subprocess.Popen(self._command, stderr=log, env=self._env)
            stack.enter_context(self.process)
            stack.callback(self.process.terminate)
            self.url = eventually(self._address)
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
            self.client = openai.OpenAI(
                base_url=f"{self.url}/v1",
                api_key="unused",
                max_retries=0,
                timeout=120,
                _strict_response_validation=True,
            )
            self.anthropic = anthropic.Anthropic(
                base_url=self.url,
                api_key="unused",
                max_retries=0,
                timeout=120,
                _strict_response_validation=True,
            )
            stack.enter_context(self.anthropic)
            stack.enter_context(self.http)
            stack.enter_context(self.client)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *details):
        log = self.log
        self._stack.close()
        assert self._logs_faults or "Traceback" not in log, log

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r" at (http://\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text()

    def chat(self, model, messages=HELLO, **options):
        """Request a chat completion. Options go into the body unchecked by the client."""
        stream = options.pop("stream", False)
        body = {"max_tokens": 4} | options
        return self.client.chat.completions.create(
            model=model, messages=messages, stream=stream, extra_body=body
        )

    def complete(self, model, prompt, **options):
        return self.client.completions.create(model=model, prompt=prompt, extra_body=options)

    def endless(self, model, messages=HELLO):
        """Start a stream that is decoding, and keeps its model busy until it is closed."""
        options = {"max_tokens": None, "ignore_eos": True, "logprobs": True}
        stream = self.chat(model, messages, stream=True, **options)
        next(chunk for chunk in stream if chunk.choices[0].logprobs)
        return stream

    @contextlib.contextmanager
    def leaving(self, path, **body):
        """Send a request, and disconnect when the block ends."""
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.http.base_url.port)) as connection:
            connection.sendall((head + content).encode())
            yield

    def events(self, path, **body):
        """The data lines of a streamed reply, decoded from JSON."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def models(self):
        return {model["id"]: model for model in self.http.get("/models").json()["data"]}

    def states(self):
        return {name: model["status"]["value"] for name, model in self.models().items()}

    def worker(self, model):
        return self.models()[model].get("worker", {})
