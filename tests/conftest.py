import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mlxserve.worker.platform import load_fast_blas

# Before anything imports MLX, as in a worker.
load_fast_blas()
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints  # noqa: E402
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
    return folder


@pytest.fixture(scope="session")
def server(models):
    """A router over those, shared by the tests that need no settings of their own."""
    with Server("--models-dir", models) as running:
        yield running


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(checkpoints.SMOLLM, allow_patterns=files, ignore_patterns="*/*"))
