"""Presets in the settings file: reading them, and writing them into a file as people keep it."""

import re

import pytest
import tomlkit

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import load_config
from mlxserve.settings.writer import delete_preset, write_preset


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


def presets(file):
    return load_config({"config": str(file)}, {}).presets


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[presets]\nmodel = "a"', "one section a preset"),
        ("[presets.a]\ntop_k = 1", '[presets."a"]: `model` is required'),
        ('[presets.a]\nmodel = "m"\ntemprature = 1', "did you mean `temperature`?"),
        ('[presets.a]\nmodel = "m"\nport = 1', "is for the whole server"),
        ('[presets.a]\nmodel = "m"\ntrust_remote_code = true', "set it for the model"),
        ('[presets.a]\nmodel = "m"\nadapter = ["x", "y"]', "one `adapter` at the most"),
        ('[presets.a]\nmodel = "m"\nexample_messages = ["Hi"]', "each with only a `role`"),
        ('[presets.qwen2.5]\nmodel = "m"', "a dot needs quotes"),
        ('[presets.a]\nmodel = "m"\n[presets."A:latest"]\nmodel = "m"', "the same name as a"),
    ],
)
def test_a_mistake_is_named(file, text, words):
    file.write_text(text)
    with pytest.raises(ServeError, match=re.escape(words)):
        presets(file)


def test_it_overrides_its_models_section_and_a_flag_overrides_it(file, models):
    file.write_text(
        "[models.m]\ntop_k = 1\ntop_p = 0.1\nmin_p = 0.1\npin = true\n"
        "chat_template_kwargs = {enable_thinking = true, a = 1}\n"
        '[presets.p]\nmodel = "m"\ntop_p = 0.2\nmin_p = 0.2\nthinking = false'
    )
    config = load_config({"config": str(file), "min_p": "0.3"}, {})
    catalog = with_variants(Catalog([Entry.at("m", models / "llama")]), config)
    settings = catalog.require("p:latest").settings(config)
    assert (settings.top_k, settings.top_p, settings.min_p, settings.pin) == (1, 0.2, 0.3, False)
    assert (settings.thinking, settings.chat_template_kwargs) == (False, {"a": 1})


@pytest.mark.parametrize(
    "text",
    [
        '[presets.a]\nmodel = "m"\n\n# About b\n[presets.b]\nmodel = "m"\n',
        '\ufeff[ presets . "A:latest" ]  # mine\r\nModel = "m"\r\n'
        '# About b\r\n[presets.b]\r\nmodel = "m"',
        '# About b\npresets = {a = {model = "m"}, b = {model = "m"}}\n',
        '[presets]\na = {model = "m"}\n# About b\nb.model = "m"\n',
        'presets.a.model = "m"\npresets.a.top_p = 1\n# About b\npresets.b.model = "m"\n',
        '[presets.a]\nmodel = "m"\n[models.m]\npin = true\n# About b\n[presets.b]\nmodel = "m"\n',
        '# About b\n[presets.b]\nmodel = "m"\n[presets.a]\nmodel = "m"\n'
        "[presets.a.chat_template_kwargs]\nx = 1\n",
    ],
)
def test_any_layout_is_edited_and_keeps_the_rest(file, text):
    file.write_bytes(text.encode())
    write_preset(file, "a", {"top_k": "3", "stop": "END"}, "edit")
    assert {"top_k": 3, "stop": ["END"]}.items() <= presets(file)["a"].values.items()
    write_preset(file, "a", {"model": "n"}, "replace")
    assert (presets(file)["a"].model, presets(file)["a"].values) == ("n", {})
    write_preset(file, "c.1", {"model": "m"}, "create")
    delete_preset(file, "A")
    assert list(presets(file)) == ["b", "c.1"]
    assert "# About b" in file.read_text()


COMMENTED = """\
# One
[presets.a]  # Two
model = "m"  # Three

[[presets.a.example_messages]]  # Four
role = "user"
content = "Hi"  # Five

[presets.a.chat_template_kwargs]
# Six
x = 1

# Seven
[presets.b]
model = "m"

[keys]
a = "correct-horse-battery"
"""


@pytest.mark.parametrize(
    "changes", [{"chat_template_kwargs": {"y": 2}, "example_messages": []}, {"model": "n"}, None]
)
def test_no_comment_is_lost(file, changes):
    file.write_text(COMMENTED)
    if changes:
        write_preset(file, "a", changes, "replace" if "model" in changes else "edit")
    else:
        delete_preset(file, "a")
    assert re.findall("#.*", file.read_text()) == re.findall("#.*", COMMENTED)
    assert "# Seven\n[presets.b]" in file.read_text()


def test_a_rename_changes_only_the_name(file):
    file.write_text(COMMENTED)
    with pytest.raises(ServeError, match="taken by the preset b"):
        write_preset(file, "a", {}, "edit", new_name="B")
    write_preset(file, "a", {}, "edit", new_name="c.1")
    assert file.read_text() == COMMENTED.replace("presets.a", 'presets."c.1"')


def test_a_save_by_an_editor_meanwhile_is_not_overwritten(file, monkeypatch):
    parse = tomlkit.parse

    def parse_while_an_editor_saves(text):
        file.write_text("port = 1")
        return parse(text)

    monkeypatch.setattr(tomlkit, "parse", parse_while_an_editor_saves)
    with pytest.raises(ServeError, match="try again"):
        write_preset(file, "a", {"model": "m"}, "create")
    assert file.read_text() == "port = 1"


def test_deleting_the_last_one_leaves_no_empty_file(file):
    write_preset(file, "a", {"model": "m"}, "create")
    delete_preset(file, "a")
    assert file.read_text().startswith("#")
