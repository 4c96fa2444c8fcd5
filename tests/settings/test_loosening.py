"""An edit of the settings file loosens nothing by accident."""

from pathlib import Path

import pytest

from mlxserve.settings.changes import without_loosening
from mlxserve.settings.sources import parse_file

TRUST, DISTRUST = "trust_remote_code = true\n", "trust_remote_code = false\n"
A, B = "[models.a]\n", "[models.b]\n"


def after(*texts):
    """The config, and the settings held back, once a file has had each of these texts."""
    config, *edits = (parse_file(text, Path("/config.toml"), {}) for text in texts)
    held = []
    for edit in edits:
        config, held = without_loosening(config, edit, held)
    return config, held


@pytest.mark.parametrize(
    ("before", "edit", "name"),
    [
        ('api_key = "secret"', "", "api_key"),
        ('api_key = "secret"', 'api_key = " "', "api_key"),
        ('models_dir = "/public"', 'models_dir = [""]', "models_dir"),
        ('cache_dir = "/encrypted"', "", "cache_dir"),
        ("disk_cache_size = 0", "", "disk_cache_size"),
        (TRUST + A + DISTRUST, TRUST, "trust_remote_code"),
        (B + TRUST, TRUST, "trust_remote_code"),
        (A + B + TRUST, A + TRUST, "trust_remote_code"),
    ],
)
def test_a_lost_line_opens_nothing_even_after_another_edit(before, edit, name):
    config, held = after(before, edit, f"top_k = 1\n{edit}")
    assert held == [name] and config.settings().top_k == 1
    assert getattr(config.settings(["a"]), name) == getattr(after(before)[0].settings(["a"]), name)
    assert after(before, edit, before) == after(before)


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        ('api_key = "old"', 'api_key = "new"'),
        ('models_dir = "/a"', 'models_dir = "/b"'),
        ("disk_cache_size = 0", 'disk_cache_size = "1GB"'),
        ("", 'cors_origin = "https://a.example"\nallow_management = true'),
        ('cors_origin = "https://a.example"\nallow_management = true', ""),
        (A, A + TRUST),
        (A + TRUST, B + TRUST),
        (A + TRUST, ""),
    ],
)
def test_what_an_edit_says_applies(before, edit):
    assert after(before, edit) == after(edit)
