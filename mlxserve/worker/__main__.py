"""A worker's entry point: `python -m mlxserve.worker SOCKET_FD LOG_LEVEL`.

With `rank=N` instead of the socket, the process is a follower rank of a sharded model. With
a job's name, as in `verify=FD`, it does that command's work and reports on that socket.
"""

import gc
import importlib
import logging
import os
import resource
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

from mlxserve.protocol.errors import describe
from mlxserve.system.exhaustion import raise_file_limit
from mlxserve.worker.device import Device, load_fast_blas

log = logging.getLogger("mlxserve.worker")

# Each of these modules exports a `Job` as `JOB`.
_JOBS = {
    "verify": "mlxserve.worker.jobs.verify.verifier",
    "train": "mlxserve.worker.jobs.distill.training",
    "tune": "mlxserve.worker.jobs.tune.job",
    "convert": "mlxserve.worker.jobs.convert",
}


def main() -> None:
    """Set up logging and BLAS, which must come before MLX is imported, and then run."""
    logging.basicConfig(format="worker %(process)d: %(message)s")
    logging.getLogger("mlxserve").setLevel(sys.argv[2].upper())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not log.isEnabledFor(logging.DEBUG):
        # The model libraries' warnings concern their internals, which a user cannot change.
        warnings.simplefilter("ignore")
    # A request never causes a download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    # With the display on, macOS otherwise kills GPU work that runs long. It is read once, when
    # MLX makes its device.
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    _keep_file_limit()
    if not load_fast_blas():
        log.warning("OpenBLAS was not found, so models will run very slowly")

    try:
        # Collecting garbage only slows the imports. Each `run` turns it on again.
        gc.disable()
        _scan_transformers_once()
        role, _, number = sys.argv[1].rpartition("=")
        if role in _JOBS:
            _run_job(role, int(number))
        elif role == "rank":
            _run_follower(int(number))
        else:
            _run_worker(int(number))
    except Exception as error:
        log.error("%s", describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
        os._exit(1)
    # Nothing needs saving, and tearing down the interpreter would only delay the next load.
    os._exit(0)


def _keep_file_limit() -> None:
    """Raise the limit on open files, and let no library set it again.

    mlx-lm's import sets the hard limit to 4,096, and fails where it is lower.
    """
    raise_file_limit()
    resource.setrlimit = lambda *_: None


def _scan_transformers_once() -> None:
    """Import transformers, and keep it from reading all of its models' sources a second time.

    It caches that scan by a path that it spells in two ways. A scan is a quarter of our imports.
    """
    from transformers.utils import import_utils

    def cached(path: str | Path) -> object:
        if Path(path).name == "__init__.py":
            path = Path(path).parent
        return scan(path)

    scan: Any = getattr(import_utils, "create_import_structure_from_path", None)
    vars(import_utils)["create_import_structure_from_path"] = cached


def _run_worker(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    # A child that held the socket open would hide this process's death from the front.
    connection.set_inheritable(False)
    import mlx.core as mx

    from mlxserve.protocol.link import Link
    from mlxserve.worker.worker import Worker

    Worker(Link(connection), Device(mx)).run()


def _run_follower(rank: int) -> None:
    # Standard output carries frames, so a library's `print` must go elsewhere.
    upstream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import mlx.core as mx

    from mlxserve.worker.follower import Follower

    Follower(rank, upstream, Device(mx)).run()


def _run_job(role: str, descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    import mlx.core as mx

    importlib.import_module(_JOBS[role]).JOB.serve(connection, Device(mx))


if __name__ == "__main__":
    main()
