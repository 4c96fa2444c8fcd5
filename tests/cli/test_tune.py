"""`mlxserve tune` on a tiny checkpoint, and what becomes of its result.

Which choice wins here depends on the clock, so tests that need a certain result write it in.
"""

import json
import signal
from pathlib import Path

import mlx.core as mx
import psutil
import pytest

from tests.support import checkpoints
from tests.support.server import Server, mlxserve

ROOT = Path(__file__).parents[2]
QUANTIZED = "--dtype", "checkpoint", "--context-length", 256
DENSE = "dense products in passes of 4 tokens or more"
PLANTED = """
import sys
if "mlxserve.worker" in sys.orig_argv:
    from mlxserve.worker.device import load_fast_blas
    load_fast_blas()
    from mlxserve.models.optimizations.optimizer import OPTIMIZATIONS
    from tests.support.planted import SkippedMLP, SkippedMLPWithNoSample
    OPTIMIZATIONS += [SkippedMLP, SkippedMLPWithNoSample]
"""


@pytest.fixture(scope="module")
def report(models, tmp_path_factory):
    """A real tuning, among whose candidates are two that are fast and wrong."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "sitecustomize.py").write_text(PLANTED)
    done = mlxserve(
        *("tune", "-m", models / "llama-4bit", *QUANTIZED, "--cache-dir", folder),
        *("--time", "0.1s", "--json"),
        PYTHONPATH=f"{folder}:{ROOT}",
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def stored(report, tmp_path):
    """A copy of that tuning under `tmp_path`, as if a dense product had won."""
    file = tmp_path / "tunings" / Path(report["file"]).name
    file.parent.mkdir()
    record = json.loads(Path(report["file"]).read_text())
    chosen = {"choices": {"dense_product": 4}, "in_use": {"dense_product": DENSE}}
    record["tuning"] |= chosen | {"extra_bytes": 2**20}
    file.write_text(json.dumps(record))
    return file


def test_it_times_each_candidate_on_the_workloads_that_it_changes(report):
    labels = [gain["workload"] for gain in report["gains"]]
    assert labels[:2] == ["decoding", "drafted steps of 4 tokens"]
    assert len(labels) == 4
    timed = {
        trial["description"]: [gain["workload"] for gain in trial["gains"]]
        for trial in report["trials"]
    }
    assert timed["a product each for gate and up"] == labels
    assert timed["compiled MLPs in passes of up to 16 tokens"] == labels[:2]
    assert report["trials"][0]["optimization"] == "dense_product"
    assert "no gated delta layers" in report["skipped"]["gated_delta"]


def test_an_optimization_that_is_fast_and_wrong_is_rejected_before_it_is_timed(report):
    trials = {trial["optimization"]: trial for trial in report["trials"]}
    assert "results differ from the unchanged model's" in trials["skipped_mlp"]["reason"]
    assert "log-probabilities are off" in trials["skipped_mlp_with_no_sample"]["reason"]
    for name in ("skipped_mlp", "skipped_mlp_with_no_sample"):
        assert not trials[name]["gains"]
        assert name not in report["choices"] | report["in_use"]


def test_a_server_finds_it_for_a_fine_tune_too_and_gives_the_same_words(stored, models, tmp_path):
    for name in ("fine-tune", "plain", "buffered", "stale"):
        checkpoints.copy(models / "llama-4bit", tmp_path / "models" / name, _name_or_path=name)
    settings = tmp_path / "config.toml"
    settings.write_text("[models.plain]\noptimizations = false\n")
    flags = "--models-dir", tmp_path / "models", "--cache-dir", tmp_path, *QUANTIZED
    with Server(*flags, MLXSERVE_CONFIG=settings) as server:

        def served(name):
            reply = server.chat(name, temperature=0, max_tokens=12).choices[0].message.content
            listed = {model["id"]: model for model in server.http.get("/models").json()["data"]}
            return reply, listed[name]["worker"]["optimizations"]

        words, in_use = served("fine-tune")
        assert in_use == {"dense_product": DENSE, "fused_mlp": "one product for gate and up"}
        assert served("plain") == (words, {})
        checkpoints.write_json(stored, tuning={"choices": {"command_buffers": 400}, "in_use": {}})
        assert served("buffered")[0] == words
        workers = psutil.Process(server.process.pid).children()
        assert [one.environ().get("MLX_MAX_MB_PER_BUFFER") for one in workers].count("400") == 1
        checkpoints.write_json(stored, mlx="0.1.0")
        assert served("stale") == (words, {"fused_mlp": "one product for gate and up"})
        assert server.log.count("The tuning of stale is ignored: it is for MLX 0.1.0") == 1


def test_verify_checks_the_model_as_tuned(stored, models, tmp_path):
    done = mlxserve("verify", "-m", models / "llama-4bit", *QUANTIZED, "--cache-dir", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert DENSE in done.stdout


def test_show_and_doctor_say_what_is_tuned_and_what_is_not(stored, models, user, tmp_path):
    model = checkpoints.copy(models / "llama-4bit", tmp_path / "models" / "small")
    checkpoints.copy(models / "qwen3", tmp_path / "models" / "other")
    variables = {"MLXSERVE_CACHE_DIR": tmp_path, "MLXSERVE_DTYPE": "checkpoint"}
    assert DENSE in user("show", model, **variables).stdout
    assert "turned off" in user("show", model, "--no-optimizations", **variables).stdout
    stored.write_bytes(stored.read_bytes()[:100])
    findings = user.json("doctor", "--models-dir", model.parent, **variables)
    damaged, untuned = (finding for finding in findings if finding["check"] == "tuning")
    assert "small is ignored: its file is damaged" in damaged["detail"]
    assert "mlxserve tune other" in untuned["advice"]


def test_an_interrupted_tuning_leaves_the_old_one_and_no_process(stored, models, user, tmp_path):
    before = stored.read_bytes()
    words = "tune", "-m", models / "llama-4bit", *QUANTIZED, "--cache-dir", tmp_path
    with user.starting(*words) as process:
        next(line for line in process.stderr if "trying" in line)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "any earlier tuning is still in place" in process.stderr.read()
        assert process.wait() != 0
    assert not child.is_running()
    assert list(stored.parent.iterdir()) == [stored]
    assert stored.read_bytes() == before


def test_what_cannot_be_tuned_or_stored_is_refused_at_once(models, tmp_path):
    assert "task is embedding" in mlxserve("tune", "-m", models / "bert").stderr
    assert "cannot be stored under --cache-dir" in mlxserve("tune", "-m", models / "llama").stderr


def test_float16_converts_only_bfloat16_and_refuses_weights_that_overflow(models, tmp_path):
    config = checkpoints.FAMILIES["llama-4bit"]
    weights = checkpoints.random_weights(config)
    for name, array in weights.items():
        if array.dtype == mx.float32:
            weights[name] = array.astype(mx.bfloat16)
    checkpoints.save(tmp_path / "half", config, weights)
    checkpoints.save(
        tmp_path / "huge", config, weights | {"model.norm.weight": mx.full(64, 1e6, mx.bfloat16)}
    )
    with Server("--models-dir", tmp_path, "--dtype", "float16") as server:
        server.chat("half")
        listed = {model["id"]: model for model in server.http.get("/models").json()["data"]}
        assert listed["half"]["worker"]["dtype"] == "float16"
        refusal = server.http.post("/v1/completions", json={"model": "huge", "prompt": "a"})
        assert "too large for --dtype float16" in refusal.text
