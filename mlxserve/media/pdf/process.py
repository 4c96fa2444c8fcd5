"""The front's end of the PDF reader: starts it, holds it to its memory, and ends it."""

import contextlib
import functools
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import BinaryIO, TypeVar

import msgspec
import psutil

from mlxserve.media.job import MediaJob
from mlxserve.media.pdf.messages import Order, Refusal, Reply
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.protocol.errors import ServeError, describe_exit
from mlxserve.settings.units import format_size

T = TypeVar("T")

# Python, PDFium and an ordinary page. The pool's threads bound how many readers take this.
_BASE_BYTES = 80 * 2**20
_FIRST_STEP_BYTES = 256 * 2**20
_POLL_SECONDS = 0.01
# A page that takes longer would keep other requests' PDFs waiting.
_PAGE_SECONDS = 120


class OutgrewMemory(Exception):
    """The reader took more memory than was reserved for it, and was ended."""


class PdfReader:
    """A running reader, which is watched for as long as its replies are awaited."""

    def __init__(
        self, process: psutil.Popen, link: Connection, allowance: int, token: CancelToken
    ) -> None:
        self._process, self._link, self._token = process, link, token
        self._max_bytes = _BASE_BYTES + allowance

    def receive(self, expected: type[T]) -> T:
        deadline = time.monotonic() + _PAGE_SECONDS
        while True:
            self._token.check()
            with contextlib.suppress(psutil.Error):
                if self._process.memory_info().rss > self._max_bytes:
                    raise OutgrewMemory
            if self._link.poll(_POLL_SECONDS):
                break
            if time.monotonic() > deadline:
                raise ServeError(f"it has a page that takes over {_PAGE_SECONDS} s to read")
        reply = msgspec.msgpack.decode(self._link.recv_bytes(), type=Reply)
        if isinstance(reply, Refusal):
            raise ServeError(reply.message)
        assert isinstance(reply, expected)
        return reply


@contextlib.contextmanager
def read_pdf(
    file: BinaryIO, order: Order, allowance: int, token: CancelToken
) -> Iterator[PdfReader]:
    """Start a reader on an order, with `allowance` bytes reserved for it. Call it on a pool."""
    ours, theirs = socket.socketpair()
    with Connection(ours.detach()) as link:
        with theirs:
            process = psutil.Popen(
                # -P keeps files in the current folder from shadowing modules.
                [sys.executable, "-P", "-m", "mlxserve.media.pdf", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            _send_file(link, file)
            link.send_bytes(msgspec.msgpack.encode(order))
            yield PdfReader(process, link, allowance, token)
        except (EOFError, ConnectionError):
            ending = describe_exit(process.wait() or 0)
            raise ServeError(f"it may be damaged: the PDF reader {ending}") from None
        finally:
            with contextlib.suppress(psutil.Error):
                process.kill()
            process.wait()


async def within_budget(
    job: MediaJob, pool: MediaPool, work: Callable[[int], T], reserved: int = 0
) -> T:
    """Run `work` with an allowance for its reader, and again with more whenever that is too little.

    No header tells what a PDF takes. The wait for memory holds neither a thread nor a process.
    """
    held, extra = job.held, 0
    try:
        while True:
            with contextlib.suppress(OutgrewMemory):
                return await pool.run(job.token, functools.partial(work, reserved + extra))
            step = min(max(3 * extra, _FIRST_STEP_BYTES), job.budget.limit - job.held)
            if step <= 0:
                limit = format_size(job.budget.limit)
                raise ServeError(f"reading it takes more than --media-memory, which is {limit}")
            await job.reserve(step)
            extra += step
    finally:
        job.shrink_to(held)


def _send_file(link: Connection, file: BinaryIO) -> None:
    """Send a file in pieces, and then an empty one, so that the front never copies all of it."""
    file.seek(0)
    while piece := file.read(2**20):
        link.send_bytes(piece)
    link.send_bytes(b"")
