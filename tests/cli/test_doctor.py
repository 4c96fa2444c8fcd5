"""`mlxserve doctor`."""

import json

from tests.support.hub import MODEL, WEIGHTS, cached, changed, write

# Imitates an x86 Python on a Mac whose privacy controls protect the Documents folder.
ROSETTA = """
import errno, pathlib, platform
platform.system, platform.machine = lambda: "Darwin", lambda: "x86_64"
platform.mac_ver = lambda: ("13.6", ("", "", ""), "x86_64")
listing = pathlib.Path.iterdir
def guarded(folder):
    if folder.name == "Documents":
        raise PermissionError(errno.EPERM, "Operation not permitted")
    return listing(folder)
pathlib.Path.iterdir = guarded
"""


def problems(result):
    found = (finding for finding in json.loads(result.stdout) if finding["status"] == "problem")
    return [f"{finding['detail']} -> {finding['advice']}" for finding in found]


def test_healthy_checkpoints_of_every_kind_pass(user, models):
    result = user("doctor", "--models-dir", models)
    assert (result.returncode, result.stderr) == (0, "")
    for part in ("device", "models may use", "mlx-lm 0.", f"{models} holds"):
        assert part in result.stdout


def test_each_broken_checkpoint_is_named_with_what_to_do(user):
    faults = {
        "cut": ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors: is truncated"),
        "lfs": ({"model.safetensors": b"version https://git-lfs"}, "`git lfs pull`"),
        "my json": ({"config.json": b"{"}, "`mlxserve rm 'my json'`"),
        "shard": (
            {"model.safetensors": None, "model-00001-of-00002.safetensors": WEIGHTS},
            "model-00002-of-00002.safetensors: is missing",
        ),
        "words": ({"tokenizer.json": None}, "tokenizer.json: is missing"),
    }
    for name, (changes, _) in faults.items():
        write(user.home / "models" / name, changed(changes))
    write(user.home / "models" / "quants", {"q4.gguf": b""})
    cached(user.cache, "zoo/cut", MODEL | {"model.safetensors": b""})
    cached(user.cache, "zoo/adapter", {"adapter_config.json": b"{}"})
    result = user("doctor", "--json", "--models-dir", user.home / "models")
    *found, pulled = problems(result)
    for line, (name, (_, cause)) in zip(found, faults.items(), strict=True):
        assert line.startswith(name) and cause in line
    assert "`mlxserve pull zoo/cut`" in pulled
    assert "quants is GGUF" in result.stdout and "zoo/adapter" not in result.stdout
    assert (result.returncode, result.stderr) == (1, "mlxserve: 6 problem(s) found\n")


def test_rosetta_a_guarded_folder_and_an_mlx_that_does_not_load(user):
    fakes = {
        "sitecustomize.py": ROSETTA.encode(),
        "mlx/__init__.py": b"raise ImportError('incompatible architecture')",
        "sysctl": b'#!/bin/sh\n[ "$2" = hw.optional.arm64 ] && echo 1',
    }
    mac = write(user.home / "mac", fakes)
    (mac / "sysctl").chmod(0o755)
    flags = ["--json", "--models-dir", write(user.home / "Documents")]
    system, python, device, folder = problems(user("doctor", *flags, PYTHONPATH=mac, PATH=mac))
    assert "macOS 14 or later" in system
    assert "Rosetta" in python and "aarch64" in python
    assert "incompatible architecture" in device
    assert "Documents cannot be read" in folder and "Privacy & Security" in folder
