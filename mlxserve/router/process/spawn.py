"""Starts worker processes. It imports little, so that a command can start its first one at once."""

import contextlib
import socket
import subprocess
import sys

Spawned = tuple[subprocess.Popen[bytes], socket.socket]

_started_early: list[Spawned] = []


def start_early(log_level: str) -> None:
    """Start the next worker now, so that it does its imports while the front does its own."""
    _started_early.append(spawn(log_level))


def end_unused() -> None:
    """Kill a worker that was started early and never used."""
    while _started_early:
        _started_early.pop()[0].kill()


def spawn(log_level: str) -> Spawned:
    """Return a worker process and the front's end of its socket."""
    return _started_early.pop() if _started_early else start_process("", log_level)


def start_process(role: str, log_level: str) -> Spawned:
    """Start `mlxserve.worker`, as a worker or in another role, with a socket to it."""
    ours, theirs = socket.socketpair()
    address = f"{role}={theirs.fileno()}" if role else str(theirs.fileno())
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        process = subprocess.Popen(
            # -P keeps files in the current folder from shadowing modules.
            [sys.executable, "-P", "-m", "mlxserve.worker", address, log_level],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # Standard output belongs to the answer, and Ctrl-C to the front.
            stdout=sys.__stderr__,
            start_new_session=True,
        )
        on_failure.pop_all()
    return process, ours
