"""A checkpoint's files, as far as they can be judged without a model library."""

import json
import re
from pathlib import Path
from typing import Any

from mlxserve.core.errors import Fault, ServeError

# The last two are how MLX's conversions of Whisper name theirs.
WEIGHT_PATTERNS = ("model*.safetensors", "weights.safetensors", "weights.npz")
# Some repositories hold their weights twice, the second time in float32.
SECOND_COPY = "model.fp32*"
VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.*")
# The longest header that a safetensors file is believed to have.
MAX_HEADER_BYTES = 100 * 2**20
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")


def broken(path: Path, cause: str) -> ServeError:
    return ServeError(f"{path}: {cause}", Fault.BROKEN_CHECKPOINT)


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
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


def find_weights(folder: Path) -> list[Path]:
    second_copy = set(folder.glob(SECOND_COPY))
    found = (sorted(set(folder.glob(pattern)) - second_copy) for pattern in WEIGHT_PATTERNS)
    return next(filter(None, found), [])


def weight_files(folder: Path) -> list[Path]:
    """The files that the loader will read, or an error that names the one that is missing.

    The shards' own names say how many there are. The index is not asked: popular repositories
    ship one that names files which never existed, beside complete weights.
    """
    files = find_weights(folder)
    if not files:
        raise broken(folder / "model.safetensors", "is missing, and there are no shards of it")
    expected = list(files)
    for file in files:
        shard = _SHARD.fullmatch(file.name)
        if shard and not (folder / "model.safetensors").exists():
            expected += _sibling_shards(folder, shard)
    for file in expected:
        if not file.exists():
            raise broken(file, "is missing: download the model again")
    return files


def _sibling_shards(folder: Path, shard: re.Match[str]) -> list[Path]:
    def numbered(number: int) -> Path:
        digits = str(number).zfill(len(shard["number"]))
        return folder / f"{shard['stem']}-{digits}-of-{shard['total']}.safetensors"

    # Some publishers count from zero, and then disagree on whether the total is the last number.
    total = int(shard["total"])
    return [numbered(n) for n in range(1, total if numbered(0).exists() else total + 1)]
