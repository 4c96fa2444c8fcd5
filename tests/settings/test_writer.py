"""A model's settings are written into the file as people keep it."""

import re
import tomllib
from pathlib import Path

import pytest

import mlxserve
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS
from mlxserve.settings.options import Edit
from mlxserve.settings.writer import write_model_settings

FILE = """\
# My server
port = 9000  # not 8080

[models."Org/Small-0.5B"]
Top-P = 0.9  # from its card
temperature = 0.2  # for code

# The big one
[models.big]
pin = true
"""
EDITED = """\
# My server
port = 9000  # not 8080

[models."Org/Small-0.5B"]
Top-P = 0.5  # from its card
# for code
idle_timeout = "5m"
thinking = false

# The big one
[models.big]
pin = true
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "notepad"]
)
def test_only_what_is_set_changes(file, saved):
    file.write_bytes(saved(FILE).encode())
    changes = {"top_p": "0.5", "temperature": None, "idle_timeout": "5m", "thinking": False}
    write_model_settings(file, ["org/small-0.5b"], changes | {"top_k": None})
    assert file.read_bytes().decode() == saved(EDITED)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "port = 1  # no line break",
        "[models.other]\npin = true",
        "[models]\nother = { pin = true }\n",
        "models = { other = { pin = true } }\n",
        'models = { "a.b" = { top_k = 1 } }\n',
        'models."a.b".top_k = 1\nport = 1\n',
        "models.other.pin = true\nport = 1\n",
        '[models."a.b".chat_template_kwargs]\nold = 1\n',
        '[models."a.b"]\ntop_k = 1\n[models.other]\n[models."a.b".chat_template_kwargs]\nold = 1\n',
    ],
)
def test_any_layout(file, text):
    file.write_text(text)
    values = {"top_k": 3, "chat_template_kwargs": {"a": {"b": [1]}}}
    write_model_settings(file, ["a.b"], values)
    expected = tomllib.loads(text)
    expected.setdefault("models", {})["a.b"] = values
    assert tomllib.loads(file.read_text()) == expected


@pytest.mark.parametrize("text", ['"""\r\ntrust_remote_code = true', "\x1b\x7f\\ '日本🙂]", "007"])
def test_text_stays_text(file, text):
    write_model_settings(file, [text], {"system_prompt": text})
    assert tomllib.loads(file.read_bytes().decode()) == {"models": {text: {"system_prompt": text}}}


def test_a_link_and_its_permissions_stay(file, tmp_path):
    real = tmp_path / "dotfiles.toml"
    real.write_text(FILE)
    real.chmod(0o640)
    file.symlink_to(real)
    write_model_settings(file, ["big"], {"pin": False})
    assert file.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert real.read_text() == FILE.replace("pin = true", "pin = false")


@pytest.mark.parametrize(
    ("text", "changes", "cause"),
    [
        (FILE, {"top_k": 1, "top_p": 7}, "`top_p`: expected a number from 0 to 1"),
        (FILE + "pin =", {"top_k": 1}, "not valid TOML"),
    ],
)
def test_a_refusal_leaves_the_file(file, text, changes, cause):
    file.write_text(text)
    with pytest.raises(ServeError, match=cause):
        write_model_settings(file, ["big"], changes)
    assert file.read_text() == text


def test_a_setting_that_a_worker_reads_reloads_its_model():
    package = Path(mlxserve.__file__).parent
    folders = "worker", "engine", "chat", "models"
    sources = [file for folder in folders for file in (package / folder).rglob("*.py")]
    read = {name for file in sources for name in re.findall(r"settings\.(\w+)", file.read_text())}
    read &= {name for name, option in OPTIONS.items() if option.edit is not Edit.RESTART}
    assert "kv_bits" in read
    # These two only bound a sharded model's start, and choose what a worker logs.
    never_reloaded = {name for name in read if OPTIONS[name].edit is not Edit.RELOAD}
    # An adapter that needs a worker of its own gets a new one, so no worker holds an old `adapter`.
    assert never_reloaded <= {"stall_timeout", "log_level", "adapter"}
