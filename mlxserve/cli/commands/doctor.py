"""`mlxserve doctor`: check this computer and its models, and say how to fix each problem."""

import argparse
import errno
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

from mlxserve import __version__
from mlxserve.cli import flags
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.hub.catalog.catalog import Catalog, scan_known, unreadable_because
from mlxserve.hub.catalog.drafter_use import missing_drafter
from mlxserve.hub.catalog.entry import Problem
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.catalog.repository import hub_cache
from mlxserve.hub.catalog.tunings import UnusableTuningError, read_tuning
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.hub.names import SUGGESTED_MODEL, USE_MLX, command, hub_id
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_LIBRARIES = ("mlx", "mlx-lm", "mlx-vlm", "mlx-audio", "transformers", "huggingface-hub")
_REINSTALL = "Install mlxserve again, in a fresh environment"
_OLDEST_MACOS = 14
_LOW_DISK_BYTES = 5 * 2**30
_PROBE_SECONDS = 60
# The probe computes something, since a device can be listed and still not work.
_PROBE = """
import json, mlx.core as mx
assert (mx.ones(2) + 1).sum().item() == 4
print(json.dumps(mx.device_info() | {"is_cpu": mx.default_device() == mx.cpu}))
"""


@dataclass(frozen=True)
class Finding:
    """The result of one check, with advice if something is wrong."""

    status: Literal["ok", "warning", "problem"]
    check: str
    detail: str
    advice: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json(parser)
    flags.add_settings(parser, flags.CATALOG)


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    device, working_set = _device()
    limit = settings.memory_for(working_set)
    catalog = scan_known(config)
    findings = [
        *_system(),
        *_versions(),
        device,
        _memory(limit),
        *_disks(settings),
        *_folders(catalog),
        *_models(catalog, config, limit),
        *_tunings(catalog, config, limit),
        *_sections(config, catalog),
    ]
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.status, finding.check, finding.detail))
            if finding.advice:
                rows.append(("", "", finding.advice))
        print_table(rows)
    problems = [finding for finding in findings if finding.status == "problem"]
    if problems:
        raise ServeError(f"{len(problems)} problem(s) found")


def _system() -> Iterator[Finding]:
    """Check the operating system, and that Python is native to Apple Silicon."""
    machine = platform.machine()
    python = f"{platform.python_version()} for {machine}, at {sys.executable}"
    if platform.system() != "Darwin":
        yield Finding("ok", "system", f"{platform.system()} {platform.release()}")
        yield Finding("ok", "python", python)
        return
    release = platform.mac_ver()[0]
    # A Python that was built for an old macOS is told that every later one is 10.16.
    if release not in ("", "10.16") and int(release.split(".")[0]) < _OLDEST_MACOS:
        advice = f"MLX needs macOS {_OLDEST_MACOS} or later: update it"
        yield Finding("problem", "system", f"macOS {release}", advice)
    else:
        yield Finding("ok", "system", f"macOS {release}")
    if machine == "arm64":
        yield Finding("ok", "python", python)
    elif _is_apple_silicon():
        advice = (
            "Install mlxserve with a native Python: "
            "`uv tool install --reinstall --python cpython-3.12-macos-aarch64-none .` in its clone"
        )
        yield Finding("problem", "python", f"{python}, runs under Rosetta", advice)
    else:
        yield Finding("problem", "python", python, "MLX needs Apple Silicon, not an Intel Mac")


def _is_apple_silicon() -> bool:
    """Ask the kernel about the hardware, since under Rosetta `platform` reports x86."""
    words = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "hw.optional.arm64"]
    return subprocess.run(words, capture_output=True).stdout.strip() == b"1"


def _versions() -> Iterator[Finding]:
    """Check that each library is installed, and list their versions."""
    found = [f"mlxserve {__version__}"]
    for name in _LIBRARIES:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            yield Finding("problem", "versions", f"{name} is not installed", _REINSTALL)
    yield Finding("ok", "versions", ", ".join(found))


def _device() -> tuple[Finding, int | None]:
    """Check that MLX runs, and get Metal's recommended working set if there is one.

    The probe runs in a subprocess, since a broken MLX may abort.
    """
    words = [sys.executable, "-P", "-c", _PROBE]
    try:
        done = subprocess.run(words, capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("problem", "device", "MLX does not answer", "Restart the computer"), None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit status {done.returncode}"
        return Finding("problem", "device", f"MLX does not run ({cause})", _REINSTALL), None
    info = json.loads(done.stdout.splitlines()[-1])
    name = info.get("device_name", "unknown")
    if info["is_cpu"]:
        advice = "Only small models are quick enough without Apple Silicon's GPU"
        return Finding("warning", "device", f"CPU ({name})", advice), None
    return Finding("ok", "device", f"GPU ({name})"), info.get("max_recommended_working_set_size")


def _memory(limit: int) -> Finding:
    """Compare the memory limit with the machine's memory."""
    memory = psutil.virtual_memory()
    detail = (
        f"{format_size(memory.total)}, of which {format_size(memory.available)} is available now; "
        f"models may use {format_size(limit)}"
    )
    if limit > memory.total:
        return Finding("warning", "memory", detail, "Lower --memory-limit, or the system will swap")
    return Finding("ok", "memory", detail)


def _disks(settings: Settings) -> Iterator[Finding]:
    """Check that the folders for downloads and the disk cache are writable, and have space."""
    uses = [("downloads", hub_cache(), "HF_HOME")]
    if settings.disk_cache_size != 0:
        uses.append(("disk cache", Path(settings.cache_dir).expanduser(), "--cache-dir"))
    for use, folder, setting in uses:
        parents = (folder, *folder.absolute().parents)
        nearest = next(parent for parent in parents if os.access(parent, os.F_OK))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            advice = f"Fix its permissions, or choose another folder with {setting}"
            yield Finding("problem", use, f"{folder} cannot be written", advice)
            continue
        free = shutil.disk_usage(nearest).free
        detail = f"{folder}, with {format_size(free)} free"
        if free < _LOW_DISK_BYTES:
            advice = "Make room with `mlxserve rm` or `mlxserve cache clear`"
            yield Finding("warning", use, detail, advice)
        else:
            yield Finding("ok", use, detail)


def _folders(catalog: Catalog) -> Iterator[Finding]:
    """Count the models in each models folder, and report folders that cannot be read."""
    for root in dict.fromkeys(location.root for location in catalog.locations):
        models = {
            location.checkpoint for location in catalog.locations if location.root == root
        } - {None}
        yield Finding("ok", "folder", f"{root} holds {len(models)} model(s)")
    for folder, error in catalog.unreadable.items():
        advice = "Correct --models-dir, or connect the disk that it is on"
        if error.errno == errno.EPERM and platform.system() == "Darwin":
            # EPERM comes from macOS's privacy controls. A file's own permissions give EACCES.
            advice = (
                "macOS guards it: allow your terminal under System Settings > Privacy & Security > "
                "Files & Folders, or move it out of Desktop, Documents, Downloads or iCloud"
            )
        elif isinstance(error, PermissionError):
            advice = "Give your user permission to read it"
        yield Finding("problem", "folder", unreadable_because(folder, error), advice)
    if not catalog.entries:
        advice = f"Try {command('pull', SUGGESTED_MODEL)}"
        yield Finding("warning", "model", "there are none", advice)


def _models(catalog: Catalog, config: Config, limit: int) -> Iterator[Finding]:
    """Report models that would not run, lack an input or a drafter, are unfinished or are GGUF."""
    locations = {location.name: location for location in catalog.locations if location.checkpoint}
    for entry in catalog.entries:
        settings = entry.settings(config)
        problem = entry.problem(settings, limit)
        if problem:
            yield _finding(problem, locations[entry.id])
            continue
        for kind, reason in entry.lost_inputs.items():
            yield Finding("warning", "model", f"{entry.id} takes no {kind}: {reason}")
        drafter = missing_drafter(entry, settings)
        if drafter:
            yield _lacking_drafter(locations[entry.id], drafter)
    for location in catalog.locations:
        if location.is_unfinished:
            what = "an update" if location.checkpoint else "its download"
            resume = command("pull", location.name_to_resume)
            discard = command("rm", "--unfinished", location.name_to_resume)
            advice = f"Resume it with {resume}, or discard it: {discard}"
            yield Finding("warning", "model", f"{location.name}: {what} is unfinished", advice)
        elif location.is_gguf:
            detail = f"{location.name} is GGUF, which is not served"
            yield Finding("warning", "model", detail, f"To run it, {USE_MLX}")


def _lacking_drafter(location: Location, drafter: str) -> Finding:
    """A model's missing drafter. Pulling a model that is not in the cache would copy it there."""
    is_in_cache = location.folder.parent == hub_cache().absolute()
    name = hub_id(location.name) if is_in_cache else None
    detail = f"{location.name} would be faster with its drafter, {drafter}"
    return Finding("warning", "model", detail, f"Fetch it with {command('pull', name or drafter)}")


def _tunings(catalog: Catalog, config: Config, limit: int) -> Iterator[Finding]:
    """Report tunings that are of no use, and suggest one for the chat models that have none."""
    untuned = []
    for entry in catalog.entries:
        settings = entry.settings(config)
        can_be_tuned = entry.task == "chat" and settings.optimizations and not settings.hostfile
        if not can_be_tuned or entry.problem(settings, limit):
            continue
        try:
            if read_tuning(entry, settings) is None:
                untuned.append(entry.id)
        except UnusableTuningError as error:
            detail = f"the tuning of {entry.id} is ignored: {error}"
            yield Finding("warning", "tuning", detail, f"Renew it: {command('tune', entry.id)}")
    if untuned:
        detail = f"{len(untuned)} chat model(s) have not been tuned for this machine"
        advice = f"A few minutes may make one faster: {command('tune', untuned[0])}"
        yield Finding("ok", "tuning", detail, advice)


def _sections(config: Config, catalog: Catalog) -> Iterator[Finding]:
    """Report what in the settings file's sections has no effect, and keys that others can read."""
    for warning in config.key_warnings():
        yield Finding("warning", "settings", warning)
    for warning in config.section_warnings() + with_variants(catalog, config).preset_warnings():
        advice = f"Edit {config.path}, with a name that `mlxserve list` shows"
        yield Finding("warning", "settings", warning, advice)


def _finding(problem: Problem, location: Location) -> Finding:
    """A model's problem, with advice. It is only a warning if a setting can lift it."""
    advice = {
        "unsupported": "A later mlxserve may run it. If its task was misjudged, set `task` for it",
        "broken": _repair_advice(location),
        "untrusted": "If you trust it, use --trust-remote-code",
        "wrong_drafter": "Name a drafter that was trained for it, or none",
        "too_large": "Use a smaller or more quantized one, or raise --memory-limit",
    }[problem.kind]
    detail = f"{location.name}: {problem.message}"
    return Finding("problem" if problem.is_fatal else "warning", "model", detail, advice)


def _repair_advice(location: Location) -> str:
    """The advice for a broken checkpoint."""
    if location.in_hub:
        return (
            f"Fetch what is lacking with {command('pull', location.name)}; "
            f"if that does not fix it, {command('rm', location.name)} first"
        )
    return f"Download or copy it again, or remove it: {command('rm', location.name)}"
