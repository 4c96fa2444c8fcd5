"""A worker's entry point: `python -m mlxserve.worker SOCKET_FD LOG_LEVEL`."""

import gc
import logging
import os
import socket
import sys
import warnings

from mlxserve.core.errors import describe
from mlxserve.worker.platform import Device, load_fast_blas

log = logging.getLogger("mlxserve.worker")


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    # A child that held the socket open would hide this process's death from the front.
    connection.set_inheritable(False)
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
        import mlx.core as mx

        from mlxserve.worker.link import Link
        from mlxserve.worker.worker import Worker

        Worker(Link(connection), Device(mx)).run()
    except Exception as error:
        log.error("%s", describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
        os._exit(1)
    # Nothing needs saving, and tearing down the interpreter would only delay the next load.
    os._exit(0)


if __name__ == "__main__":
    main()
