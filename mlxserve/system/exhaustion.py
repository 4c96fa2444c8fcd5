"""Running out of files, processes, memory or disk: telling it from a fault, and avoiding it."""

import contextlib
import errno
import re
import resource

# macOS starts a process with 256, and allows this many.
_OPEN_FILES = 10240
_BY_ERRNO = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.EAGAIN: "processes or threads",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
    errno.EFBIG: "disk space",
}
# Python's threads and MLX's allocators raise a plain RuntimeError.
_BY_MESSAGE = {
    r"can't start new thread": "processes or threads",
    r"\[(metal::)?malloc\]|\[METAL\].*Insufficient Memory": "memory",
}


def exhausted(error: BaseException) -> str | None:
    """Name the resource whose lack caused this error, if any did.

    Causes are followed, since a file that could not be opened is often reported as a broken one.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    # A member that is raised out of its group has that group as its context, which is a cycle.
    while link is not None and link not in chain:
        chain.append(link)
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        else:
            link = link.__cause__ or link.__context__
    for link in chain:
        if lacking := _lacking(link):
            return lacking
    return None


def _lacking(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, OSError) and error.errno in _BY_ERRNO:
        return _BY_ERRNO[error.errno]
    if isinstance(error, RuntimeError):
        for pattern, name in _BY_MESSAGE.items():
            if re.match(pattern, str(error)):
                return name
    return None


def raise_file_limit() -> None:
    """Raise this process's limit on open files, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
