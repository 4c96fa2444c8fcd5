"""Opens a checkpoint in a worker, and makes its folder safe to hand to a loader."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from mlxserve.hub.checkpoint.contents import is_opened_folder
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import matching
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.weights import INDEX, USUAL_NAMES, Listing
from mlxserve.protocol.capabilities import TaskName
from mlxserve.system.scratch import scratch_folder


def inspect(folder: Path, trust_remote_code: bool, task: TaskName | None = None) -> Checkpoint:
    """Describe a checkpoint, or raise the reason that its files cannot be read."""
    checkpoint = inspect_checkpoint(folder, task=task)
    checkpoint.require_readable(trust_remote_code)
    return checkpoint


@contextlib.contextmanager
def loadable(folder: Path, trust_remote_code: bool) -> Iterator[Path]:
    """Yield a path that is safe to hand to any loader: the folder, or links to its files.

    Each library picks weight files by a rule of its own, so it sees only those that count, under
    names that all of them look for. Loaders treat a path as a glob pattern, and so find no weights
    in `Qwen [4bit]`. And a few of mlx-vlm's run a checkpoint's code whatever they are told, so
    untrusted code is left out.
    """
    visible = visible_files(folder, trust_remote_code)
    is_plain = visible == {file.name: file for file in folder.glob("[!.]*")}
    if is_plain and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with linked(visible) as view:
        yield view


def visible_files(folder: Path, trust_remote_code: bool) -> dict[str, Path]:
    """The files and subfolders that a loader may see, by the name that it sees each under."""
    listing = Listing.of_folder(folder)
    weights = listing.weights()
    visible = {}
    for file in folder.glob("[!.]*"):
        if file.suffix in (".safetensors", ".npz") or file.name == INDEX:
            continue
        if file.suffix == ".py" and not trust_remote_code:
            continue
        # mlx-vlm's loader of encoders would add a training run's `checkpoint-500` to the weights.
        if is_opened_folder(file.name) or not any(file.glob("*.safetensors")):
            visible[file.name] = file
    for name in weights:
        if "/" not in name and matching([name], USUAL_NAMES, "*.npz"):
            visible[name] = folder / name
        elif len(weights) == 1:
            visible["model.safetensors"] = folder / name
        else:
            visible[f"model-{name.replace('/', '-')}"] = folder / name
    if listing.indexed == set(weights) and listing.indexed <= visible.keys():
        visible[INDEX] = folder / INDEX
    return visible


@contextlib.contextmanager
def linked(files: dict[str, Path]) -> Iterator[Path]:
    """Yield a scratch folder that holds a link to each of these files, under the name given."""
    with scratch_folder() as scratch:
        for name, file in files.items():
            Path(scratch, name).symlink_to(file.absolute())
        yield Path(scratch)
