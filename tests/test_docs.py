"""Runs the docs' examples, with tiny checkpoints under the model names that they use."""

import base64
import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from mlxserve.api.app import ROUTES
from mlxserve.cli.parser import parse
from mlxserve.engine.distributed.hosts import read_hosts
from mlxserve.settings.sources import load_config
from tests.support import diarization, encoders, tts
from tests.support.media import clip, encoded, noise, with_sound
from tests.support.server import Server, environment, mlxserve
from tests.support.speech import chirps, recording

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
STAND_INS = {
    "MODEL": "qwen3-vl",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "mlx-community/Qwen3-4B-4bit": "llama",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "openai/whisper-tiny": "voxtral",
}
# The other commands download, install, or run until they are stopped.
SELF_CONTAINED = ("run", "transcribe", "list", "completion")


def blocks(language):
    """The text of every fenced code block in that language."""
    found = (block for page in PAGES for block in FENCED.findall(page.read_text()))
    return [text for kind, text in found if kind == language]


def commands(program):
    """The arguments of each call of the program, anywhere in a shell example."""
    for block in blocks("sh"):
        words = shlex.shlex(re.sub(r"(#.*)?\n", ";", block.replace("\\\n", "")), None, True, True)
        words.whitespace_split = True
        command = []
        for word in words:
            if word.strip(";|&>"):
                command.append(word)
            else:
                if command[:2] == ["uv", "run"]:
                    del command[:2]
                if command[:1] == [program]:
                    yield command[1:]
                command = []


@pytest.fixture(scope="module")
def workdir(models, tmp_path_factory):
    """A folder with the models and the files that the examples name."""
    workdir = tmp_path_factory.mktemp("examples")
    for name, tiny in STAND_INS.items():
        shutil.copytree(models / tiny, workdir / "models" / name)
    encoders.build(workdir / "models/cross-encoder/ms-marco-MiniLM-L6-v2", "bert", ranks=True)
    diarization.build(workdir / "models/sortformer")
    tts.build_pocket(workdir / "models/mlx-community/pocket-tts")
    movie = clip([noise(0), noise(1)], setup=with_sound(1))
    files = {"talk.mp4": movie, "walk.mov": movie, "a.m4a": recording(chirps(1), "mp4", "aac")}
    files |= {"a.png": encoded(noise(0)), "cat.heic": encoded(noise(0), "HEIF")}
    files["call.wav"] = recording(chirps(3))
    for name, content in files.items():
        (workdir / name).write_bytes(content)
    return workdir


@pytest.fixture(scope="module")
def served(workdir):
    with Server(
        "--models-dir", workdir / "models", "--context-length", 128, "--temperature", 0
    ) as server:
        yield server


def test_every_command_line_is_understood():
    lines = list(commands("mlxserve"))
    assert len(lines) > 25
    for words in lines:
        assert load_config(vars(parse(words)), environment()).settings()


@pytest.mark.parametrize(
    "words",
    sorted({tuple(words) for words in commands("mlxserve") if words[0] in SELF_CONTAINED}),
    ids=" ".join,
)
def test_a_command_example(workdir, words, monkeypatch):
    monkeypatch.chdir(workdir)
    words = [word.replace("*", "a") for word in words]
    settings = {"MLXSERVE_MODELS_DIR": "models", "MLXSERVE_CONTEXT_LENGTH": 256}
    result = mlxserve(*words, stdin="Hello", HF_HUB_OFFLINE=1, **settings)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("words", list(commands("curl")), ids=lambda words: words[0])
def test_a_curl_example(served, words):
    assert "error" not in curl(word.replace("http://127.0.0.1:8080", served.url) for word in words)


def test_the_request_that_a_server_suggests(served):
    suggested = re.search(r"^  curl (.*)", served.log, re.MULTILINE)[1]
    assert curl(shlex.split(suggested))["object"] == "chat.completion"
    assert "\n  openai/whisper-tiny (speech)\n" in served.log


def curl(words):
    command = ["curl", "--silent", "--noproxy", "*", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_the_python_examples(served, workdir, capsys, monkeypatch):
    monkeypatch.chdir(workdir)
    names = {"client": served.client, "base64_pcm": base64.b64encode(chirps(1)).decode()}
    assert len(blocks("python")) >= 4
    for block in blocks("python"):
        scope = dict(names)
        exec(block.replace("http://127.0.0.1:8080", served.url), scope)
        assert capsys.readouterr().out, block
        with contextlib.ExitStack() as opened:
            for value in scope.values():
                if value is not served.client and hasattr(type(value), "close"):
                    opened.callback(value.close)


def test_the_example_settings_files_and_hostfile(tmp_path):
    file = tmp_path / "example"
    pinned = []
    for text in blocks("toml"):
        if "model_provider" not in tomllib.loads(text):
            file.write_text(text)
            config = load_config({"config": str(file)}, {})
            pinned.append(config.settings(["mlx-community/Qwen3-4B-4bit"]).pin)
    assert any(pinned)
    (hosts,) = (text for text in blocks("json") if "hosts" in json.loads(text))
    file.write_text(hosts)
    assert len(read_hosts(str(file)).hosts) == 2


def test_the_settings_reference_is_current():
    command = [sys.executable, ROOT / "scripts/settings_reference.py", "--check"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def test_every_route_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [path for _, path, _ in ROUTES if path.partition("{")[0] not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]
