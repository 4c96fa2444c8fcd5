"""The process that `mlxserve convert` starts, which runs mlx-lm's or mlx-vlm's converter."""

import contextlib
import importlib
import io
import logging
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxserve.hub.checkpoint.contents import is_opened_folder
from mlxserve.hub.checkpoint.files import read_header
from mlxserve.hub.checkpoint.heads import head_tensors
from mlxserve.hub.checkpoint.libraries import has_model_type
from mlxserve.hub.checkpoint.weights import MTP_FILE, find_weights
from mlxserve.hub.convert import Conversion
from mlxserve.models.checkpoint import inspect, linked, visible_files
from mlxserve.protocol.errors import ServeError, describe
from mlxserve.worker.job import Job

log = logging.getLogger(__name__)


def convert(job: Conversion) -> None:
    """Write a quantized copy of a checkpoint, with its MTP head if it has one."""
    source, destination = Path(job.source), Path(job.destination)
    library = _library_for(inspect(source, job.trust_remote_code).config)
    needed = _needed_files(source, job.trust_remote_code)
    with linked(needed) as view, contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(f"{library}.convert").convert(
            str(view),
            str(destination),
            quantize=True,
            q_bits=job.bits,
            q_group_size=job.group_size,
            trust_remote_code=job.trust_remote_code,
        )
    log.debug("%s", printed.getvalue())
    names = (name for file in find_weights(destination) for name in read_header(file)[0])
    if not any(name.endswith(".scales") for name in names):
        raise ServeError(
            f"none of its layers' widths is a multiple of --group-size {job.group_size}"
        )
    _keep_mtp_head(source, destination)


def _library_for(config: dict[str, Any]) -> str:
    """mlx-lm, unless it lacks the family or would drop a tower."""
    family = config["model_type"]
    has_tower = config.get("vision_config") or config.get("audio_config")
    wants_vlm = has_tower or not has_model_type("mlx_lm", family)
    if wants_vlm and has_model_type("mlx_vlm", family.lower()):
        return "mlx_vlm"
    return "mlx_lm"


def _needed_files(source: Path, trusted: bool) -> dict[str, Path]:
    """What a converter may see. mlx-vlm's would copy every subfolder into its result."""
    visible = visible_files(source, trusted).items()
    return {name: file for name, file in visible if file.is_file() or is_opened_folder(name)}


def _keep_mtp_head(source: Path, destination: Path) -> None:
    """Copy the head's tensors, which both converters drop, into a file of their own."""
    head: dict[str, mx.array] = {}
    metadata: dict[str, str] = {}
    for file, names in head_tensors(source).items():
        loaded: Any = mx.load(str(file), return_metadata=True)
        tensors, metadata = loaded
        head |= {name: tensors[name] for name in names}
    if head:
        mx.save_safetensors(str(destination / MTP_FILE), head, metadata)


def _run(job: Conversion, *_: object) -> None:
    try:
        convert(job)
    except Exception as error:
        log.debug("the conversion failed", exc_info=True)
        raise ServeError(describe(error)) from None


def _remove_unfinished(job: Conversion) -> None:
    shutil.rmtree(Path(job.destination).parent, ignore_errors=True)


JOB = Job(Conversion, _run, _remove_unfinished)
