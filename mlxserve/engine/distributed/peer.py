"""Rank 0's connection to one follower: a process, on this machine or through ssh."""

import contextlib
import os
import queue
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import IO

from mlxserve.engine.distributed import messages
from mlxserve.engine.distributed.hosts import Host, python_on
from mlxserve.protocol.errors import Fault, ServeError, describe_exit
from mlxserve.protocol.link import frames

# A server has no terminal at which to type a password.
_SSH = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=15"]
_SSH_FAILED = 255


class Peer:
    """A follower's process. `on_end` is called from another thread, with what became of it."""

    def __init__(
        self, rank: int, host: Host, variables: dict[str, str], on_end: Callable[[str], None]
    ) -> None:
        self.host = host
        self.name = f"rank {rank} on {host.ssh}"
        self.replies: queue.SimpleQueue[messages.Reply] = queue.SimpleQueue()
        # How many of rank 0's ticks it has been silent for, once it has spoken.
        self.silence: int | None = None
        self.memory = 0
        self._on_end = on_end
        self._last_errors: deque[str] = deque(maxlen=2)
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                _command(rank, host, variables), stdin=pipe, stdout=pipe, stderr=pipe
            )
        except OSError as error:
            message = f"{self.name} cannot be started: {error.filename}: {error.strerror}"
            raise ServeError(message, Fault.INTERNAL) from None
        assert self._process.stdin
        self._stdin = self._process.stdin
        self._stderr_reader = threading.Thread(
            target=self._read_stderr, args=[self._process.stderr], daemon=True
        )
        self._stderr_reader.start()
        threading.Thread(
            target=self._read_replies, args=[self._process.stdout], daemon=True
        ).start()

    def send(self, data: bytearray) -> None:
        # If it has gone, the reading thread finds out why.
        with contextlib.suppress(OSError):
            self._stdin.write(data)
            self._stdin.flush()

    def _read_replies(self, stream: IO[bytes]) -> None:
        cause = None
        if any(line == messages.GREETING for line in stream):
            for reply in map(messages.decode_reply, frames(stream)):
                self.silence = 0
                if isinstance(reply, messages.RankHeartbeat):
                    self.memory = reply.memory
                elif isinstance(reply, messages.RankFailed):
                    cause = f"failed: {reply.cause}"
                else:
                    self.replies.put(reply)
        self._on_end(f"{self.name}, which {cause or self._describe_exit()}")

    def _describe_exit(self) -> str:
        code = self._process.wait()
        self._stderr_reader.join(1)
        errors = f" ({' '.join(self._last_errors)})" if self._last_errors else ""
        has_started = self.silence is not None
        if has_started and code == _SSH_FAILED:
            return f"was cut off{errors}"
        if has_started:
            return describe_exit(code) + errors
        if code == _SSH_FAILED:
            return f"cannot be reached{errors}: `ssh {self.host.ssh}` must work with no password"
        return f"could not start{errors}: install mlxserve there, or set the host's `python`"

    def _read_stderr(self, stream: IO[bytes]) -> None:
        for line in stream:
            text = line.decode(errors="replace").strip()
            if text:
                self._last_errors.append(text[:300])


def _command(rank: int, host: Host, variables: dict[str, str]) -> list[str]:
    environment = ["env", *(f"{name}={value}" for name, value in variables.items())]
    arguments = ["-P", "-m", "mlxserve.worker", f"rank={rank}", "error"]
    if host.is_local:
        return [*environment, os.path.expanduser(host.python or sys.executable), *arguments]  # noqa: PTH111
    path = python_on(host)
    python = shlex.quote(path)
    if path.startswith("~/"):
        # The other side's shell expands the tilde only if it is not quoted.
        python = "~/" + shlex.quote(path.removeprefix("~/"))
    line = f"exec {shlex.join(environment)} {python} {shlex.join(arguments)}"
    return [*_SSH, host.ssh, line]
