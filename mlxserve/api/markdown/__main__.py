"""The rendering process: for each line of input, a JSON string, it writes that text's blocks."""

import signal
import sys

import msgspec

from mlxserve.api.markdown.tree import blocks

# Neither timer has a handler, so either ends the process, even inside a regular expression.
CPU_SECONDS = 10
IDLE_SECONDS = 600


def main() -> None:
    # If the front has gone, end without a traceback.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        signal.alarm(IDLE_SECONDS)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        text = msgspec.json.decode(line, type=str)
        try:
            reply = msgspec.json.encode({"blocks": blocks(text)})
        except RecursionError:
            reply = b""
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


main()
