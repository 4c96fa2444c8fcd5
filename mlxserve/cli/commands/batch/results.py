"""A batch's output file, which is also the record from which a batch resumes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from mlxserve.cli.commands.batch.provenance import Provenance, difference
from mlxserve.cli.commands.batch.requests import CustomId
from mlxserve.cli.terminal import note
from mlxserve.protocol.errors import ServeError
from mlxserve.system.files import atomic_write, try_lock

# Every line starts with this, which identifies one that a crash cut short.
_LINE_START = b'{"id":"batch_req_'


class Result(msgspec.Struct, omit_defaults=True):
    """A line of the output, in OpenAI's format. `error` is set for every failure."""

    id: str
    custom_id: CustomId | None
    response: Any
    error: dict[str, Any] | None
    # Our own addition. Version 0.1.0 wrote none.
    answered_with: Provenance | None = None


class Expected(NamedTuple):
    """The id and the provenance that this run gives a request's result."""

    id: str
    answered_with: Provenance


class ResultsFile:
    """Appends each result as it arrives. `done` has the ids of those from earlier runs."""

    def __init__(self, file: BinaryIO, done: set[str]) -> None:
        self._file = file
        self.done = done

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()


@contextlib.contextmanager
def open_results(name: str, expected: dict[CustomId, Expected]) -> Iterator[ResultsFile]:
    """Open the output, keeping the earlier successes and dropping the failures, to try them again.

    `expected` has each request in this batch. A pipe has nothing to resume from.
    """
    if name == "-":
        yield ResultsFile(sys.stdout.buffer, set())
        return
    path = Path(name)
    with contextlib.ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(path.open("ab"))
            kept = []
            if path.is_file():
                _lock(file, name)
                content = path.read_bytes()
                kept = _successes(content, name, expected)
                rewritten = b"".join(line + b"\n" for _, line in kept)
                if rewritten != content:
                    file = stack.enter_context(_replaced(path.resolve(), rewritten))
        except OSError as error:
            raise ServeError(f"cannot write {name}: {error.strerror}") from None
        yield ResultsFile(file, {result_id for result_id, _ in kept})


def _lock(file: BinaryIO, name: str) -> None:
    if not try_lock(file.fileno()):
        raise ServeError(f"another batch is writing {name}")


def _successes(
    content: bytes, name: str, expected: dict[CustomId, Expected]
) -> list[tuple[str, bytes]]:
    """The id and the line of each earlier success. Raises if the file is not this batch's."""
    kept, num_unchecked = [], 0
    lines = content.split(b"\n")
    for number, line in enumerate(lines, start=1):
        try:
            result = msgspec.json.decode(line, type=Result)
        except (msgspec.DecodeError, UnicodeError):
            is_cut = number == len(lines) and _LINE_START.startswith(line[: len(_LINE_START)])
            if is_cut or not line.strip():
                continue
            problem = f"line {number} of {name} is not a batch's result"
            raise ServeError(f"{problem}: name another output with -o") from None
        if result.error is not None or result.custom_id is None:
            continue
        if result.custom_id in expected:
            _check(result, expected[result.custom_id], f"line {number} of {name}")
            if result.answered_with is None:
                num_unchecked += 1
        kept.append((result.id, line))
    if num_unchecked:
        note(f"{num_unchecked} earlier result(s) do not say which weights and settings gave them")
    return kept


def _check(result: Result, expected: Expected, place: str) -> None:
    if result.id != expected.id:
        raise ServeError(
            f"{place} answers {result.custom_id!r} for another request or model: "
            "delete that line or the file, or name another output with -o"
        )
    if not result.answered_with:
        return
    cause = difference(result.answered_with, expected.answered_with)
    if cause:
        raise ServeError(
            f"{place} was answered with {cause}: "
            "run it as it was then, or delete the file, or name another output with -o"
        )


@contextlib.contextmanager
def _replaced(path: Path, content: bytes) -> Iterator[BinaryIO]:
    """Replace a file in one step, so that a crash loses no result, and keep the new one open."""
    with contextlib.ExitStack() as stack:
        with atomic_write(path, keep_mode=True, sync=True) as temporary:
            # A second handle outlives this block, so that the new file is never without its lock.
            file = stack.enter_context(os.fdopen(os.dup(temporary.fileno()), "wb"))
            _lock(file, str(path))
            temporary.write(content)
        yield file
