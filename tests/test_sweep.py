"""The sweep over model families, on a sample, and the page that it writes."""

import subprocess
import sys
from pathlib import Path

from mlxserve.models import patches
from scripts.sweep import families, table, trial

# Each has been wrong here: by a patch that it lacked, its layout of positions, or being admitted.
SAMPLE = [
    "mlx-lm/plamo3",
    "mlx-vlm/deepseek_v4",
    "mlx-vlm/diffusion_gemma",
    "mlx-vlm/ernie4_5_moe_vl",
    "mlx-vlm/gemma3n",
    "mlx-vlm/glm4v",
    "mlx-vlm/idefics2",
    "mlx-vlm/jina_vlm",
    "mlx-vlm/mistral3",
    "mlx-vlm/moondream2",
]


def test_a_sample_of_families_is_served_as_the_page_says(tmp_path):
    page = tmp_path / "families.md"
    command = [sys.executable, "-m", "scripts.sweep", "--jobs", "1", "--page", page, *SAMPLE]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    swept, published = table.read(page), table.read()
    assert len(swept) == len(SAMPLE)
    for family, outcome in swept.items():
        assert outcome[:2] == published[family][:2], family


def test_the_page_is_of_the_installed_libraries_and_calls_no_family_wrong():
    published = table.read()
    assert published, "a library was upgraded: run `python -m scripts.sweep`"
    assert [family for family, outcome in published.items() if outcome.status == "wrong"] == []


def test_a_family_without_its_correction_is_found_wrong(monkeypatch):
    monkeypatch.delitem(patches._PATCHES, "mlx_lm.models.plamo3")
    outcome = trial.try_family(families.Family("plamo3", "mlx-lm"))
    assert outcome.status == "wrong"
    assert "off by" in outcome.note
