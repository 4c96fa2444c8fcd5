import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mlxserve.worker.device import load_fast_blas

# Test files run side by side, and BLAS threads that compete for a core only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Before anything imports MLX, as in a worker.
load_fast_blas()
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints, encoders, families, speech, vision  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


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
    """A router over those, shared by the tests that need no settings of their own."""
    flags = "--models-dir", models, "--video-dir-allowlist", allowed, "--grpc-port", 0
    with Server(*flags) as running:
        yield running


@pytest.fixture(scope="session")
def talkers(tmp_path_factory):
    """A router over models that have real chat templates, and always give the same reply."""
    folder = tmp_path_factory.mktemp("talkers")
    families.build_talkers(folder)
    with Server("--models-dir", folder, "--alias", "claude-*=qwen3") as running:
        running.folder = folder
        yield running


@pytest.fixture(scope="session")
def smollm():
    return download(checkpoints.SMOLLM)


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """Without its cutting of pictures into 17 tiles, each of which takes a CPU seconds."""
    folder = tmp_path_factory.mktemp("real") / "smolvlm"
    folder.mkdir()
    for file in download("HuggingFaceTB/SmolVLM2-256M-Video-Instruct").iterdir():
        (folder / file.name).symlink_to(file)
    settings = folder / "preprocessor_config.json"
    content = json.loads(settings.read_text())
    settings.unlink()
    checkpoints.write_json(settings, **content | {"do_image_splitting": False})
    return folder


@pytest.fixture(scope="session")
def whisper():
    return download("openai/whisper-tiny")


@pytest.fixture(scope="session")
def minilm():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def marco():
    return download("cross-encoder/ms-marco-MiniLM-L6-v2")


def download(repository):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    others = ["onnx/*", "openvino/*", "runs/*"]
    return Path(snapshot_download(repository, allow_patterns=files, ignore_patterns=others))
