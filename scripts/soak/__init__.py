"""The soak test. `__main__.py` says how to run it."""

from mlxserve.worker.device import load_fast_blas

# Before MLX is imported, to build the checkpoints.
load_fast_blas()
