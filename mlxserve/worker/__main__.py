"""A worker's entry point: `python -m mlxserve.worker SOCKET_FD LOG_LEVEL`.

With `rank=N` in the place of the socket, it is a follower in a sharded model's group.
"""

import gc
import logging
import os
import socket
import sys
import warnings

from mlxserve.core.errors import describe
from mlxserve.worker.device import Device, load_fast_blas

log = logging.getLogger("mlxserve.worker")


def main() -> None:
    logging.basicConfig(format="worker %(process)d: %(message)s")
    logging.getLogger("mlxserve").setLevel(sys.argv[2].upper())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not log.isEnabledFor(logging.DEBUG):
        # The model libraries' warnings are about their own insides, which a user cannot change.
        warnings.simplefilter("ignore")
    # A request never causes a download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not load_fast_blas():
        log.warning("OpenBLAS was not found, so models will run very slowly")

    try:
        # Imports make no garbage worth finding. `Worker.run` turns it on again.
        gc.disable()
        role, _, number = sys.argv[1].rpartition("=")
        (_follow if role else _work)(int(number))
    except Exception as error:
        log.error("%s", describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
        os._exit(1)
    # Nothing needs saving, and tearing down the interpreter would only delay the next load.
    os._exit(0)


def _work(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    # A child that held the socket open would hide this process's death from the front.
    connection.set_inheritable(False)
    import mlx.core as mx

    from mlxserve.worker.link import Link
    from mlxserve.worker.worker import Worker

    Worker(Link(connection), Device(mx)).run()


def _follow(rank: int) -> None:
    # Standard output carries frames, which a library's `print` must not get among.
    upstream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import mlx.core as mx

    from mlxserve.worker.generate.distributed.follower import Follower

    Follower(rank, upstream, Device(mx)).run()


if __name__ == "__main__":
    main()
