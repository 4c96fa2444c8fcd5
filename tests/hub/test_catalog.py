"""Finding and naming the models on disk."""

import json
import os
import sys

import pytest

from mlxserve.hub.catalog.catalog import default_folders, scan
from mlxserve.hub.catalog.repository import receipt
from mlxserve.hub.catalog.scanner import Scanner
from tests.support.hub import MODEL, WEIGHTS, cached, changed, write


def model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"max_position_embeddings": 77}')
    (folder / "model.safetensors").touch()
    return folder


def snapshot(cache, revision, files=MODEL):
    return cached(cache, "org/name", files, revision)


def ids(*roots):
    return [entry.id for entry in scan(roots).entries]


def test_the_three_layouts_side_by_side(tmp_path):
    model(tmp_path / "flat")
    model(tmp_path / "studio" / "My Model 日本")
    snapshot(tmp_path, "abc")
    assert ids(tmp_path) == ["flat", "org/name", "studio/My Model 日本"]
    assert {entry.checkpoint.context_length for entry in scan([tmp_path]).entries} == {77}


def test_refs_main_beats_a_newer_snapshot_and_links_are_not_followed_into_blobs(tmp_path):
    old, new = snapshot(tmp_path, "old"), snapshot(tmp_path, "new")
    os.utime(old, (1, 1))
    assert scan([tmp_path]).entries[0].path == new.resolve()
    (tmp_path / "models--org--name" / "refs").mkdir()
    (tmp_path / "models--org--name" / "refs" / "main").write_text("old\n")
    assert scan([tmp_path]).entries[0].path == old.resolve()


def test_what_is_not_a_model_is_skipped(tmp_path):
    model(tmp_path / "real")
    model(tmp_path / ".Trash")
    for name in (".DS_Store", "config.json", "forks/._model.safetensors", "forks/._config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5")
    (model(tmp_path / "gguf") / "model.safetensors").rename(tmp_path / "gguf" / "q4.gguf")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to("loop")
    assert ids(tmp_path) == ["real"]


def test_a_folder_that_is_itself_a_model(tmp_path):
    assert ids(model(tmp_path / "one")) == ["one"]


def test_a_link_is_another_name_for_the_same_model(tmp_path):
    (tmp_path / "a-link").symlink_to(model(tmp_path / "real"))
    catalog = scan([tmp_path, tmp_path])
    assert [entry.names for entry in catalog.entries] == [["real", "a-link"]]
    assert catalog.find("A-LINK") is catalog.find("Real") is catalog.entries[0]


def test_two_models_of_one_name_are_both_reachable(tmp_path):
    model(tmp_path / "disk" / "qwen")
    model(tmp_path / "usb" / "qwen")
    assert ids(tmp_path / "disk", tmp_path / "usb") == ["qwen", "usb/qwen"]


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), ("file", "be read")])
def test_an_unusable_folder_is_a_message(tmp_path, name, cause):
    (tmp_path / "file").touch()
    catalog = scan([tmp_path / name])
    assert catalog.entries == []
    assert cause in catalog.not_found("any").message


WHISPER = {"config.json": b'{"model_type": "whisper"}'}


@pytest.mark.parametrize(
    "changes",
    [
        {"config.json": None},
        {"tokenizer.json": None},
        {"tokenizer_config.json": None},
        {"model.safetensors": None, "model-00001-of-00002.safetensors": b"1"},
        WHISPER | {"tokenizer.json": None},
        {"model.safetensors": None, "adapter_config.json": b"{}", "adapters.safetensors": b"1"},
    ],
)
def test_part_of_a_download_is_no_model_and_does_not_displace_one(tmp_path, changes):
    part = snapshot(tmp_path, "new", changed(changes))
    write(part.parent.parent, {"refs/main": b"new"})
    assert ids(tmp_path) == []
    old = snapshot(tmp_path, "old")
    assert [entry.path for entry in scan([tmp_path]).entries] == [old.resolve()]


def test_a_repository_that_has_no_tokenizer_is_a_model_once_it_is_pulled(tmp_path):
    pulled = snapshot(tmp_path, "abc", WHISPER | {"model.safetensors": b"1"})
    write(receipt(pulled).parent, {"abc": b""})
    assert ids(tmp_path) == ["org/name"]


def test_an_adapter_is_not_a_model(tmp_path):
    write(tmp_path / "tuned", {"config.json": b"{}", "adapter_config.json": b"{}"})
    assert ids(tmp_path) == []


def test_lm_studios_folder_is_a_default_wherever_it_has_been_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert default_folders() == [tmp_path / "hub"]
    moved = json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode()
    for folder, files in [
        (".cache/lm-studio/models", {}),
        (".lmstudio/models", {".lmstudio/settings.json": b"not JSON"}),
        ("moved/models", {".lmstudio-home-pointer": f"{tmp_path}/moved\n".encode()}),
        ("disk", {"moved/settings.json": moved}),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path, files)
        assert default_folders() == [tmp_path / "hub", tmp_path / folder]


def test_a_folder_of_only_gguf_says_so(tmp_path):
    write(tmp_path / "quants", {"a.gguf": b"", "b.gguf": b""})
    write(tmp_path / "mixed", {"pub/quants/a.gguf": b""})
    model(tmp_path / "mixed" / "real")
    catalog = scan([tmp_path / "quants", tmp_path / "mixed"])
    (warning,) = catalog.warnings
    assert f"{tmp_path / 'quants'} are GGUF" in warning and "mlx-community" in warning
    assert "pub/quants is GGUF" in catalog.not_found("pub/quants").message


def test_a_second_scan_reads_only_what_has_changed(tmp_path):
    for number in range(20):
        write(tmp_path / "org" / str(number))
    copying = write(tmp_path / "copying", changed({"model.safetensors": WEIGHTS[:-1]}))
    snapshot(tmp_path, "old")
    newer = snapshot(tmp_path, "new", MODEL | {"config.json": b'{"model_type": "gpt2"}'})
    write(newer.parents[1], {"refs/main": b"old"})
    for path in [tmp_path, *tmp_path.rglob("*")]:
        os.utime(path, (1, 1))
    scanner, read = Scanner(), []

    def note(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(tmp_path) in str(arguments[0]):
            read.append(str(arguments[0]))

    def rescan():
        read.clear()
        return {entry.id: entry for entry in scan([tmp_path], scanner).entries}

    sys.addaudithook(note)
    first = rescan()
    assert read and first["copying"].checkpoint.fault
    assert rescan() == first and read == []

    write(tmp_path / "org" / "added")
    (tmp_path / "org" / "3").rename(tmp_path / "org" / ".hidden")
    (copying / "model.safetensors").write_bytes(WEIGHTS)
    (newer.parents[1] / "refs" / "main").write_text("new")
    second = rescan()
    assert first.keys() ^ second.keys() == {"org/added", "org/3"}
    assert (second["copying"].checkpoint.fault, second["org/name"].checkpoint.family) == (
        None,
        "gpt2",
    )
    assert not [path for path in read if "/org/7" in path]

    (tmp_path / "org" / "7" / "config.json").write_text('{"model_type": "gemma"}')
    scanner.forget(second["org/7"].path)
    assert rescan()["org/7"].checkpoint.family == "gemma"
