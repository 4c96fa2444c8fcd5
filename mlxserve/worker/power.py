"""Holds off a Mac's idle sleep, with an IOKit power assertion."""

import ctypes
import logging
import sys

log = logging.getLogger(__name__)

_FRAMEWORK = "/System/Library/Frameworks/{0}.framework/{0}"
# The display may still sleep, and closing the lid still puts the machine to sleep.
_ASSERTION_TYPE = b"PreventUserIdleSystemSleep"
# What `pmset -g assertions` shows.
_REASON = b"mlxserve is running a model"
_LEVEL_ON = 255
_UTF8 = 0x08000100


class SleepInhibitor:
    """Keeps the system awake between `hold` and `release`. It does nothing but on macOS.

    The assertion belongs to this process, so macOS drops it if the process dies.
    """

    def __init__(self) -> None:
        self._iokit: ctypes.CDLL | None = None
        self._assertion: ctypes.c_uint32 | None = None
        on_mac = sys.platform == "darwin"
        if on_mac:
            self._iokit = ctypes.CDLL(_FRAMEWORK.format("IOKit"))
            self._type = _cf_string(_ASSERTION_TYPE)
            self._reason = _cf_string(_REASON)

    def hold(self) -> None:
        if self._iokit is None or self._assertion is not None:
            return
        assertion = ctypes.c_uint32()
        status = self._iokit.IOPMAssertionCreateWithName(
            self._type, _LEVEL_ON, self._reason, ctypes.byref(assertion)
        )
        if status == 0:
            self._assertion = assertion
        else:
            log.warning("macOS refused to hold off idle sleep (IOKit error %#x)", status % 2**32)
            self._iokit = None

    def release(self) -> None:
        if self._iokit is not None and self._assertion is not None:
            self._iokit.IOPMAssertionRelease(self._assertion)
            self._assertion = None


def _cf_string(text: bytes) -> ctypes.c_void_p:
    create = ctypes.CDLL(_FRAMEWORK.format("CoreFoundation")).CFStringCreateWithCString
    # By default ctypes would cut the pointer to 32 bits.
    create.restype = ctypes.c_void_p
    return ctypes.c_void_p(create(None, text, _UTF8))
