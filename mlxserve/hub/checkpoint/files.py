"""Reads a checkpoint's files, without a model library."""

import contextlib
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlxserve.hub.names import HUB_PREFIX
from mlxserve.protocol.errors import Fault, ServeError, without_paths

VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.*")
# A longer safetensors header means that the file is not one.
_MAX_HEADER_BYTES = 100 * 2**20


def broken(path: Path, cause: str) -> ServeError:
    """Make the error for a checkpoint's file that is missing or damaged."""
    cause = without_paths(cause, {f"{path.parent}/": ""})
    return ServeError(f"{shown(path)}: {cause}", Fault.BROKEN_CHECKPOINT)


def shown(file: Path) -> str:
    """A checkpoint's file as messages name it. Any client may read them, so it is no full path."""
    for snapshot in file.parents[:2]:
        if snapshot.parent.name == "snapshots":
            repository, inner = snapshot.parent.parent.name, str(file.relative_to(snapshot))
            if not repository.startswith(HUB_PREFIX):
                return inner
            return f"{repository.removeprefix(HUB_PREFIX).replace('--', '/')}/{inner}"
    return str(Path(file.parent.name, file.name))


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """Read a file that holds a JSON object. A missing file that is not required reads as empty."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise broken(path, f"cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise broken(path, f"is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise broken(path, "does not hold a JSON object")
    return content


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """Read a safetensors file's table of tensors, and the offset at which their data starts.

    It is parsed by hand, since the safetensors library would import NumPy into the front.
    """
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        tensors = None
        if size < _MAX_HEADER_BYTES:
            with contextlib.suppress(ValueError):
                tensors = json.loads(stream.read(size))
    if not isinstance(tensors, dict):
        raise broken(file, "is truncated or damaged")
    tensors.pop("__metadata__", None)
    return tensors, 8 + size


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    """The names that match any of the glob patterns."""
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def has_vocabulary(folder: Path) -> bool:
    """Whether the folder holds a tokenizer's vocabulary, in any format."""
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)
