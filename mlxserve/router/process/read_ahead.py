"""Reads a model's weights into the page cache while its worker imports and loads its tokenizer."""

import contextlib
import threading
from pathlib import Path

from mlxserve.hub.checkpoint.weights import find_weights

_BLOCK_BYTES = 2**22
# The loader copies the weights out of the page cache, and so needs as much memory again.
_AVAILABLE_SHARE = 1 / 2


class ReadAhead:
    """A thread that reads the weight files once, and throws the bytes away.

    Plain reads work on Linux and macOS alike, and unlike advice to the kernel they can be stopped.
    It takes only memory that is available, since no room has been made for the model yet.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._read, name="read-ahead", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """End after the block that is being read, without waiting for it."""
        self._stopped.set()

    def _read(self) -> None:
        import psutil

        budget = int(psutil.virtual_memory().available * _AVAILABLE_SHARE)
        block = memoryview(bytearray(_BLOCK_BYTES))
        # The worker reports a file that cannot be read.
        with contextlib.suppress(OSError):
            for file in find_weights(self._folder):
                with file.open("rb", buffering=0) as stream:
                    while not self._stopped.is_set():
                        count = stream.readinto(block[:budget])
                        if not count:
                            break
                        budget -= count
