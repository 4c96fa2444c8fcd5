"""The commands under a locale that is not UTF-8."""

from tests.support.server import mlxserve


def test_any_name_is_read_and_printed(tmp_path):
    file = tmp_path / "config.toml"
    file.touch()
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "MLXSERVE_CONFIG": file}
    assert mlxserve("keys", "add", "日本", **ascii_locale).returncode == 0
    assert "日本" in mlxserve("keys", "list", **ascii_locale).stdout
    latin = mlxserve("keys", "list", PYTHONIOENCODING="latin-1", MLXSERVE_CONFIG=file)
    assert r"\u65e5\u672c" in latin.stdout
