"""The CPU's BLAS and Metal's memory controls.

This module does not import MLX, because BLAS must be loaded first.
"""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from mlxserve.worker.power import SleepInhibitor

# Freed buffers stay in MLX's pool, whose own cap is nearly all of RAM.
_POOL_SHARE = 1 / 16
_POOL_MAX_BYTES = 2**30
# The pool is looked at after this many steps, and emptied if it has grown by this much.
_POOL_CHECK_STEPS = 16
_POOL_GROWTH_BYTES = 2**24
# MLX counts more against the wired limit than it reports as active: its 1 MiB heap, and each
# buffer's allocated size, where a small one may round up to a 16 KiB page. A buffer that does not
# fit is left out whole, and may be the largest. This covers the heap and 4,000 small arrays.
_WIRED_MARGIN_BYTES = 2**26


def load_fast_blas() -> bool:
    """On Linux, put OpenBLAS ahead of the reference BLAS in MLX's wheel. Call before importing MLX.

    OpenCV's wheel carries a copy with the plain symbol names, which needs no root to install.
    """
    if sys.platform != "linux":
        return True
    # After a product, OpenBLAS's threads spin for 2^28 cycles, which is about 0.1 s. A model that
    # streams small products never lets them sleep, and they take a core from Python and MLX.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    core = None if "OPENBLAS_CORETYPE" in os.environ else _blas_core()
    if core:
        os.environ["OPENBLAS_CORETYPE"] = core
    try:
        ctypes.CDLL(_blas_library(), mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    finally:
        if core:
            del os.environ["OPENBLAS_CORETYPE"]  # NumPy's own, newer copy chooses well.
    return True


def _blas_library() -> str:
    """OpenCV's copy of OpenBLAS, or else the system's."""
    spec = importlib.util.find_spec("cv2")
    if spec and spec.origin:
        site = Path(spec.origin).parents[1]
        bundled = sorted(site.glob("opencv_python*.libs/libopenblas*"))
        if bundled:
            return str(bundled[0])
    return "libopenblas.so.0"


def _blas_core() -> str | None:
    """The kernel set that OpenBLAS should use on this processor.

    OpenCV's copy takes any processor newer than itself for a Pentium 4, and runs at half speed.
    """
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return None
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        return "SkylakeX"
    if {"avx2", "fma"} <= flags:
        return "Haswell"
    return None


class Device:
    """MLX's memory controls. It takes the module, so that tests can pass a stand-in for Metal."""

    def __init__(self, mx: Any) -> None:
        self._mx = mx
        self._sleep = SleepInhibitor()
        self._steps = 0
        self._usual_pool_bytes: int | None = None
        self.is_cpu: bool = mx.default_device() == mx.cpu
        self.name: str = mx.device_info().get("device_name", "unknown")
        self.working_set: int | None = mx.device_info().get("max_recommended_working_set_size")

    def settle(self, memory_limit: int, wired_limit: int | None) -> None:
        """Cap MLX's buffer pool and wire the weights.

        Call it once, straight after loading, while the weights are all that is allocated. Wiring
        all memory while caches churn has panicked the kernel, and wiring none makes a large model
        ten times slower. Buffers made after the limit is full stay unwired.
        """
        mx = self._mx
        mx.set_cache_limit(min(int(memory_limit * _POOL_SHARE), _POOL_MAX_BYTES))
        self._return_freed_memory()
        if not self.is_cpu and mx.metal.is_available():
            if wired_limit is None:
                wired_limit = mx.get_active_memory() + _WIRED_MARGIN_BYTES
            mx.set_wired_limit(
                min(wired_limit, mx.device_info()["max_recommended_working_set_size"])
            )

    def after_step(self) -> None:
        """Empty the pool if it keeps growing. One that each step reuses is left alone.

        A mask or attention's scores are larger at every step, so their buffers are never reused.
        """
        self._steps += 1
        if self._steps % _POOL_CHECK_STEPS:
            return
        size = self._mx.get_cache_memory()
        if self._usual_pool_bytes is None or size < self._usual_pool_bytes:
            self._usual_pool_bytes = size
        elif size > self._usual_pool_bytes + _POOL_GROWTH_BYTES:
            self._mx.clear_cache()
            self._usual_pool_bytes = None

    def peak_memory(self) -> int:
        return int(self._mx.get_peak_memory())

    def wake(self) -> None:
        """Keep the system from idle sleep, until `rest`."""
        self._sleep.hold()

    def rest(self) -> None:
        """Return the pool of freed buffers to the system, and allow it to sleep."""
        self._return_freed_memory()
        self._sleep.release()

    def _return_freed_memory(self) -> None:
        self._mx.synchronize()
        self._mx.clear_cache()
        if sys.platform == "linux":
            # glibc keeps the pages of freed buffers that lie between live ones.
            ctypes.CDLL(None).malloc_trim(0)

    def release(self) -> None:
        """Destroy this thread's streams, which can crash the process if left until it exits."""
        self._mx.clear_streams()
