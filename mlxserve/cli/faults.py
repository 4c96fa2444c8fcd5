"""What is wrong with a checkpoint, as far as its files tell without loading it."""

import json
import zipfile
from pathlib import Path

from mlxserve.core.errors import ServeError
from mlxserve.hub.detect import speech_family
from mlxserve.hub.files import MAX_HEADER_BYTES, VOCABULARIES, broken, read_json, weight_files

_SETTINGS = ("generation_config.json", "tokenizer_config.json", "preprocessor_config.json")


def fault_of(folder: Path) -> str | None:
    try:
        config = read_json(folder / "config.json")
        family = speech_family(config)
        if not family and not isinstance(config.get("model_type"), str):
            raise broken(folder / "config.json", "has no `model_type`")
        for file in weight_files(folder):
            _check_weights(file)
        for name in (*_SETTINGS, "tokenizer.json"):
            read_json(folder / name, required=False)
        if family != "parakeet" and not any(any(folder.glob(each)) for each in VOCABULARIES):
            raise broken(folder / "tokenizer.json", "is missing")
    except ServeError as error:
        return error.message.removesuffix(": download the model again")
    except OSError as error:
        return f"{error.filename}: cannot be read ({error.strerror})"
    return None


def _check_weights(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(8)
        size = int.from_bytes(start, "little")
        if start == b"version ":
            raise broken(file, "is only a Git LFS pointer, which `git lfs pull` would fill")
        if file.suffix == ".npz":
            whole = zipfile.is_zipfile(file)
        else:
            length = _data_length(stream.read(size)) if size < MAX_HEADER_BYTES else None
            whole = length is not None and 8 + size + length == file.stat().st_size
    if not whole:
        raise broken(file, "is truncated or damaged")


def _data_length(header: bytes) -> int | None:
    try:
        tensors = (each for name, each in json.loads(header).items() if name != "__metadata__")
        return max((int(each["data_offsets"][1]) for each in tensors), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
