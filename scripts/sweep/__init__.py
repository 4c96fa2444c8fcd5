"""Verifies a tiny checkpoint of every family in the installed libraries. See `__main__.py`."""

from mlxserve.worker.device import load_fast_blas

# Before any module here imports MLX.
load_fast_blas()
