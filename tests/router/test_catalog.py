import os

import pytest

from mlxserve.router.catalog import scan


def model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"max_position_embeddings": 77}')
    (folder / "model.safetensors").touch()
    return folder


def snapshot(cache, revision):
    """As the hub lays one out: each file is a link into `blobs`."""
    repository = cache / "models--org--name"
    folder = repository / "snapshots" / revision
    folder.mkdir(parents=True)
    for file in model(repository / "blobs" / revision).iterdir():
        (folder / file.name).symlink_to(file)
    return folder


def ids(*roots):
    return [entry.id for entry in scan(roots).entries]


def test_the_three_layouts_side_by_side(tmp_path):
    model(tmp_path / "flat")
    model(tmp_path / "studio" / "My Model 日本")
    snapshot(tmp_path, "abc")
    assert ids(tmp_path) == ["flat", "org/name", "studio/My Model 日本"]
    assert {entry.context_length for entry in scan([tmp_path]).entries} == {77}


def test_refs_main_beats_a_newer_snapshot_and_links_are_not_followed_into_blobs(tmp_path):
    old, new = snapshot(tmp_path, "old"), snapshot(tmp_path, "new")
    os.utime(old, (1, 1))
    assert scan([tmp_path]).entries[0].path == new.resolve()
    (tmp_path / "models--org--name" / "refs").mkdir()
    (tmp_path / "models--org--name" / "refs" / "main").write_text("old\n")
    assert scan([tmp_path]).entries[0].path == old.resolve()


def test_what_is_not_a_model_is_passed_over(tmp_path):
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
