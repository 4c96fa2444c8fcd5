"""Fixtures for the whole suite: tiny checkpoints, shared servers and real weights."""

import gc
import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mlxserve.hub.download.download import download
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import load_fast_blas

# Set before MLX is imported. The servers that the tests start inherit these too.
# On a GPU, float32 products may otherwise run as TF32, which is outside our tolerances.
os.environ["MLX_ENABLE_TF32"] = "0"
# Test files run side by side, and BLAS threads that compete for a core only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
load_fast_blas()
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints, encoders, families, speech, vision  # noqa: E402
from tests.support.release import RELEASES, extract  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


# These take longest, and so start first. One that came last would leave the other cores idle.
SLOW_FILES = [
    "test_real_speech.py",
    "engine/test_agreement.py",
    "ui/test_page.py",
    "test_real_weights.py",
    "engine/test_distributed.py",
    "ui/test_keeping.py",
    "engine/test_trained_pairs.py",
    "bench/test_bench.py",
    "upgrade/test_stored_data.py",
    "test_soak.py",
    "engine/test_differential.py",
    "engine/test_kv_memory.py",
    "cli/test_verify.py",
    "test_sweep.py",
    "api/realtime/test_conversation.py",
    "ui/test_upgrade.py",
    "upgrade/test_interface.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--no-downloads", action="store_true", help="skip the tests that download real weights"
    )


# First, so that `-m` can select by the mark.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Put slow files first, and mark each test whose fixtures reach `download_weights`."""
    slow_paths = {Path(__file__).parent / name for name in SLOW_FILES}
    items.sort(key=lambda item: item.path not in slow_paths)
    for item in items:
        if "download_weights" in item.fixturenames:
            item.add_marker("downloads")
            if config.getoption("--no-downloads"):
                item.add_marker(pytest.mark.skip("downloads real weights (--no-downloads)"))


def pytest_collection_finish():
    # Or every full collection of garbage would walk all of the libraries and tests.
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny checkpoints. Tests that change one work on a copy."""
    folder = tmp_path_factory.mktemp("models")
    checkpoints.build_all(folder)
    vision.build_all(folder)
    speech.build_all(folder)
    encoders.build(folder / "bert", "bert")
    return folder


@pytest.fixture(scope="session")
def allowed(tmp_path_factory):
    """The folder whose files the shared server may read."""
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="session")
def server(models, allowed):
    """A server of the tiny checkpoints, shared by the tests that need no settings of their own."""
    flags = "--models-dir", models, "--video-dir-allowlist", allowed, "--grpc-port", 0
    with Server(*flags) as running:
        yield running


@pytest.fixture(scope="session")
def talkers(tmp_path_factory):
    """A server of scripted models, which have real chat templates and always reply the same."""
    folder = tmp_path_factory.mktemp("talkers")
    families.build_talkers(folder)
    with Server("--models-dir", folder, "--alias", "claude-*=qwen3") as running:
        running.folder = folder
        yield running


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The last release's files. With this as PYTHONPATH, the command runs that release."""
    return extract(RELEASES[-1], tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def each_release(request, tmp_path_factory):
    """The files of each release in turn, since what any of them stored must still open."""
    return extract(request.param, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def download_weights():
    """A function that pulls a model into the Hugging Face cache, and returns its folder."""
    return lambda repository: download(repository, Settings(), observe=lambda event: None).path


@pytest.fixture(scope="session")
def smollm(download_weights):
    return download_weights(checkpoints.SMOLLM)


@pytest.fixture(scope="session")
def smolvlm(download_weights, tmp_path_factory):
    """SmolVLM2 with tiling off, since a CPU takes seconds over each of a picture's 17 tiles."""
    folder = tmp_path_factory.mktemp("real") / "smolvlm"
    folder.mkdir()
    for file in download_weights("HuggingFaceTB/SmolVLM2-256M-Video-Instruct").iterdir():
        (folder / file.name).symlink_to(file)
    processor = folder / "preprocessor_config.json"
    content = json.loads(processor.read_text())
    processor.unlink()
    checkpoints.write_json(processor, **content | {"do_image_splitting": False})
    return folder


@pytest.fixture(scope="session")
def whisper(download_weights):
    return download_weights("openai/whisper-tiny")


@pytest.fixture(scope="session")
def minilm(download_weights):
    return download_weights("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def marco(download_weights):
    return download_weights("cross-encoder/ms-marco-MiniLM-L6-v2")
