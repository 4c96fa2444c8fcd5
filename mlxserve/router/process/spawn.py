"""Starts worker processes. It imports little, so that a command can start its first one at once."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping

Spawned = tuple[subprocess.Popen[bytes], socket.socket]

_started_early: list[Spawned] = []


def start_early(log_level: str) -> None:
    """Start the next worker now, so that it does its imports while the front does its own."""
    _started_early.append(spawn(log_level))


def end_unused() -> None:
    """Kill a worker that was started early and never used."""
    while _started_early:
        _started_early.pop()[0].kill()


def spawn(log_level: str, environment: Mapping[str, str] = {}) -> Spawned:
    """Return a worker process and the front's end of its socket."""
    if _started_early and not environment:
        return _started_early.pop()
    end_unused()
    return start_process("", log_level, environment)


def start_process(role: str, log_level: str, environment: Mapping[str, str] = {}) -> Spawned:
    """Start `mlxserve.worker`, as a worker or in another role, with a socket to it.

    It gets these variables too, but for those that the owner has set.
    """
    ours, theirs = socket.socketpair()
    address = f"{role}={theirs.fileno()}" if role else str(theirs.fileno())
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        process = subprocess.Popen(
            # -P keeps files in the current folder from shadowing modules.
            [sys.executable, "-P", "-m", "mlxserve.worker", address, log_level],
            pass_fds=[theirs.fileno()],
            env={**environment, **os.environ},
            stdin=subprocess.DEVNULL,
            # Standard output belongs to the answer, and Ctrl-C to the front.
            stdout=sys.__stderr__,
            start_new_session=True,
        )
        on_failure.pop_all()
    return process, ours
