"""The commands and the worker give one verdict on a checkpoint."""

import json
import zipfile

import pytest

from mlxserve.core.errors import ServeError
from mlxserve.hub.catalog import scan
from mlxserve.hub.inspect import Depth, inspect_checkpoint
from mlxserve.worker.models.checkpoint import inspect
from tests.support.hub import WEIGHTS, User, changed, write


def config(**fields):
    return {"config.json": json.dumps({"model_type": "llama"} | fields).encode()}


# For each model: its changed files, and the fault that they cause.
BROKEN = {
    "truncated": ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors: is truncated"),
    "lfs": ({"model.safetensors": b"version https://git-lfs"}, "`git lfs pull`"),
    "npz": ({"model.safetensors": None, "weights.npz": b"PK\3\4"}, "weights.npz: is truncated"),
    "untyped": (config(model_type=None), "has no `model_type`"),
    "quantization": (config(quantization="4bit"), "`quantization` is not a JSON object"),
    "sampling": ({"generation_config.json": b'{"top_k": "many"}'}, "generation_config.json: "),
    "sentence": ({"config_sentence_transformers.json": b"{"}, "transformers.json: is not valid"),
}


def checkpoint(folder, changes):
    return write(folder, changed(changes))


def test_list_show_doctor_and_the_worker_agree_on_what_is_broken(tmp_path):
    user = User(tmp_path, MLXSERVE_MODELS_DIR=tmp_path / "models")
    write(tmp_path / "models" / "healthy")
    messages = {}
    for name, (changes, cause) in BROKEN.items():
        with pytest.raises(ServeError, match=cause) as raised:
            inspect(checkpoint(tmp_path / "models" / name, changes), trust_remote_code=False)
        messages[name] = raised.value.message

    rows = [line.split() for line in user("list").stdout.splitlines()]
    assert {row[0] for row in rows if row[2] == "broken"} == BROKEN.keys()
    problems = {found["detail"] for found in user.json("doctor") if found["status"] == "problem"}
    assert problems == {f"{name}: {message}" for name, message in messages.items()}
    assert messages["lfs"] in user("show", "lfs").stdout
    assert "problem" not in user("show", "healthy").stdout


def test_a_tokenizer_in_the_checkpoints_own_code_needs_trust_and_is_not_missing(tmp_path):
    own_code = {"tokenizer.json": None, "tokenizer_config.json": b'{"auto_map": {"A": "own.T"}}'}
    checkpoint(tmp_path / "models" / "coded", own_code)
    user = User(tmp_path, MLXSERVE_MODELS_DIR=tmp_path / "models")

    def findings(**variables):
        return [found for found in user.json("doctor", **variables) if found["check"] == "model"]

    (finding,) = findings()
    assert finding["status"] == "warning" and "--trust-remote-code" in finding["advice"]
    assert findings(MLXSERVE_TRUST_REMOTE_CODE=1) == []


def test_the_catalog_and_the_worker_agree_on_a_family_that_is_inferred(tmp_path):
    write(tmp_path, {"config.json": b'{"n_audio_state": 384}'})
    with zipfile.ZipFile(tmp_path / "weights.npz", "w") as archive:
        archive.writestr("w.npy", b"1234")
    (entry,) = scan([tmp_path]).entries
    assert entry.family == inspect(tmp_path, False).config["model_type"] == "whisper"


@pytest.mark.parametrize(
    ("changes", "depth"),
    [
        ({"model.safetensors": None}, Depth.CONFIG),
        ({"model.safetensors": b"damaged"}, Depth.WEIGHTS),
        ({"tokenizer.json": b"{"}, Depth.EVERYTHING),
        ({"preprocessor_config.json": b"{"}, Depth.EVERYTHING),
    ],
)
def test_a_fault_is_found_from_its_depth_on_and_leaves_the_facts(tmp_path, changes, depth):
    checkpoint(tmp_path, changes)
    for level in Depth:
        verdict = inspect_checkpoint(tmp_path, level)
        assert (verdict.fault is not None, verdict.context_length) == (level >= depth, 77)
