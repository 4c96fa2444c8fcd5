"""Starts worker processes. It imports little, so that a command can start its first one at once."""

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
    if _started_early:
        return _started_early.pop()
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            # -P keeps files in the current folder from shadowing modules.
            [sys.executable, "-P", "-m", "mlxserve.worker", str(theirs.fileno()), log_level],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # Standard output belongs to the answer, and Ctrl-C to the front.
            stdout=sys.__stderr__,
            start_new_session=True,
        )
    return process, ours
