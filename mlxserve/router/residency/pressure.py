"""Reads the system's memory pressure."""

import ctypes
import sys
from enum import IntEnum


class Pressure(IntEnum):
    """Levels of memory pressure, with macOS's values."""

    NONE = 1
    WARNING = 2
    CRITICAL = 4


# Elsewhere, the shares of RAM that are still available at those levels.
_AVAILABLE = {Pressure.CRITICAL: 0.025, Pressure.WARNING: 0.05}


def system_pressure() -> Pressure:
    """Return the kernel's level on macOS, and elsewhere one derived from available RAM."""
    if sys.platform == "darwin":
        level = ctypes.c_int(Pressure.NONE)
        size = ctypes.c_size_t(ctypes.sizeof(level))
        name = b"kern.memorystatus_vm_pressure_level"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, None)
        return max((known for known in Pressure if known <= level.value), default=Pressure.NONE)
    import psutil

    memory = psutil.virtual_memory()
    for pressure, share in _AVAILABLE.items():
        if memory.available < share * memory.total:
            return pressure
    return Pressure.NONE
