"""`mlxserve verify` on tiny checkpoints: a sound engine passes, and a planted fault does not."""

import json
import re
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest

from tests.support import adapters, checkpoints

ROOT = Path(__file__).parents[2]
TEXT_CHECKS = {"alone", "memory hit", "disk hit", "batch", "drafts"}
# It leaves out the long prompt, which is most of the time.
BRIEF = "--context-length", 256


@pytest.fixture
def verify(user, tmp_path):
    """Run the command, with this code in the model's process first. It must leave no file."""
    scratch, site = tmp_path / "scratch", tmp_path / "site"
    scratch.mkdir()
    site.mkdir()
    # MLX keeps compiled kernels there, which are slow to make again.
    kernels = Path(tempfile.gettempdir(), "mlx")
    kernels.mkdir(exist_ok=True)
    (scratch / "mlx").symlink_to(kernels)

    def run(model, *flags, planted="pass"):
        (site / "sitecustomize.py").write_text(
            "import sys\n"
            "if 'mlxserve.worker' in sys.orig_argv:\n"
            "    from mlxserve.worker.device import load_fast_blas\n"
            "    load_fast_blas()\n"
            "    from tests.support import faults\n"
            f"    {planted}\n"
        )
        done = user(
            *("verify", "-m", model, *flags),
            PYTHONPATH=f"{site}:{ROOT}",
            TMPDIR=scratch,
            MLXSERVE_DISK_CACHE_SIZE="1GB",
            MLXSERVE_CACHE_DIR=scratch / "own-cache",
        )
        assert [path.name for path in scratch.iterdir()] == ["mlx"]
        return done

    return run


def checks_of(done, status):
    checks = json.loads(done.stdout)["checks"]
    return {check["name"]: check for check in checks if check["status"] == status}


def test_a_recurrent_model_takes_every_path(verify, models):
    done = verify(models / "qwen3.5", "--json")
    report, passed = json.loads(done.stdout), checks_of(done, "passed")
    assert done.returncode == 0 and report["passed"]
    assert passed.keys() == TEXT_CHECKS
    assert all(check["error"] < report["tolerance"] == 0.001 for check in passed.values())
    assert "buffers changed hands" in passed["memory hit"]["detail"]
    assert passed["disk hit"]["detail"] == "150 of 151, 1168 of 1169 tokens were cached"
    assert passed["batch"]["detail"] == (
        "4 rows in 2 group(s) shared a pass; prompts were prefilled in a stream's passes"
    )
    assert re.search("unequally in [1-9]", passed["drafts"]["detail"])
    assert "vision tower" in checks_of(done, "skipped")["picture"]["detail"]
    assert report["fast_paths"]["recurrent_replay"] is None
    assert len(report["speeds"]) == 4


def test_an_adapter_takes_every_path(verify, models, tmp_path):
    adapters.write_mlx_lm(models / "llama", tmp_path / "tuned")
    done = verify(models / "llama", "--adapter", tmp_path / "tuned", "--json", *BRIEF)
    assert checks_of(done, "passed").keys() == TEXT_CHECKS


def test_the_report_names_the_settings_but_no_path(verify, models, tmp_path):
    half = checkpoints.copy(models / "llama", tmp_path / "half")
    weights = mx.load(str(models / "llama" / "model.safetensors"))
    narrowed = {name: array.astype(mx.bfloat16) for name, array in weights.items()}
    mx.save_safetensors(str(half / "model.safetensors"), narrowed)
    flags = "--dtype", "checkpoint", "--kv-bits", 8, "--draft-model", models / "llama-4bit"
    (tuned := tmp_path / "tuned").mkdir()
    checkpoints.write_json(tuned / "adapter_config.json", fine_tune_type="full")
    head = {"lm_head.weight": -narrowed["lm_head.weight"]}
    mx.save_safetensors(str(tuned / "adapters.safetensors"), head)
    done = verify(half, *flags, "--adapter", tuned, *BRIEF)
    assert done.returncode == 0, done.stdout
    for expected in (
        "settings +--dtype checkpoint --kv-bits 8 --draft-model llama-4bit --adapter tuned ",
        "model +half:tuned",
        "computes in +bfloat16",
        r"versions +mlxserve .* mlx \d",
        "quantized_attention +yes",
        "fused_attention +no: MLX has no",
        "drafts +passed .* the drafter drafted [1-9]",
        "batch +passed .* several groups were not tried",
        r"decode of 8 streams +\d",
    ):
        assert re.search(expected, done.stdout), expected
    assert str(models.parent) not in done.stdout


def test_a_vision_model_is_asked_about_a_picture(verify, models):
    done = verify(models / "qwen3-vl", "--json", *BRIEF)
    assert done.returncode == 0
    assert checks_of(done, "passed").keys() == TEXT_CHECKS | {"picture"}
    assert json.loads(done.stdout)["library"] == "mlx-vlm"


def test_a_path_that_was_not_taken_does_not_pass(verify, models):
    flags = "--json", "--max-batch", 1, "--no-speculation", *BRIEF
    done = verify(models / "llama", *flags, planted="faults.never_cached(setattr)")
    skipped = checks_of(done, "skipped")
    assert checks_of(done, "passed").keys() == {"alone"}
    assert skipped["memory hit"]["detail"].startswith("its path was not taken: 0 of")
    assert skipped["disk hit"]["detail"].startswith("its path was not taken: 0 of")
    assert "--max-batch" in skipped["batch"]["detail"]
    assert "--no-speculation" in skipped["drafts"]["detail"]


@pytest.mark.parametrize(
    ("fault", "model", "flags", "caught_by"),
    [
        ("wrong_position", "llama", BRIEF, TEXT_CHECKS),
        ("damaged_in_memory", "llama", BRIEF, {"memory hit", "disk hit"}),
        ("damaged_on_disk", "llama", BRIEF, {"disk hit"}),
        ("wrong_group_mask", "llama", (), {"batch", "drafts"}),
        ("wrong_rollback", "llama", BRIEF, {"drafts"}),
        ("stale_recurrent_state", "qwen3.5", BRIEF, {"drafts"}),
        ("wrong_picture_position", "qwen3-vl", BRIEF, {"picture"}),
    ],
)
def test_a_planted_fault_is_caught(verify, models, fault, model, flags, caught_by):
    done = verify(models / model, "--json", *flags, planted=f"faults.{fault}(setattr)")
    report, failed = json.loads(done.stdout), checks_of(done, "failed")
    assert done.returncode == 1 and not report["passed"]
    assert failed.keys() == caught_by
    assert all(check["error"] > report["tolerance"] for check in failed.values())
    assert f"{len(caught_by)} check(s) failed" in done.stderr


def test_a_crash_leaves_the_report_so_far(verify, models):
    crash = "import os; faults.ModelRunner.rollback = lambda *_: os._exit(3)"
    done = verify(models / "llama", "--json", *BRIEF, planted=crash)
    assert done.returncode == 1 and not json.loads(done.stdout)["passed"]
    assert checks_of(done, "passed").keys() == TEXT_CHECKS - {"drafts"}
    assert "did not finish: the model's process exited with status 3" in done.stderr


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("bert", (), "only chat models, and bert's task is embedding"),
        ("llama", ("--hostfile", "hosts.json"), "sharded by --hostfile"),
        ("llama", ("--context-length", 100), "needs a context of 256 tokens"),
    ],
)
def test_what_cannot_be_verified_is_refused(verify, models, model, flags, message):
    done = verify(models / model, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_tokenizer_with_more_tokens_than_its_model_is_refused(verify, models, tmp_path):
    done = verify(checkpoints.copy(models / "llama", tmp_path / "small", vocab_size=100))
    assert (done.returncode, done.stdout) == (1, "")
    assert "this model's ids run from 0 to 99" in done.stderr
