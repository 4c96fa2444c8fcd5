"""`mlxserve rm`."""

import shutil

import pytest

from tests.support.hub import MODEL, assert_fails, cached, interrupted, write
from tests.support.server import Server, eventually


@pytest.fixture
def folder(user):
    user.variables["MLXSERVE_MODELS_DIR"] = user.home / "models"
    return user.home / "models"


def test_it_asks_first(user, folder):
    model = write(folder / "pub" / "My Model")
    assert_fails(user("rm", "pub/My Model", stdin="y\n"), "--yes")
    for reply, status in (("", 1), ("y", 0)):
        assert model.exists()
        with user.terminal("rm", "pub/my model") as terminal:
            terminal.expect_exact(str(model))
            terminal.expect_exact("[y/N]")
            terminal.sendline(reply)
            assert terminal.wait() == status
    assert list(folder.iterdir()) == []


def test_a_hub_model_goes_with_all_its_revisions_and_a_fork_stays(user):
    for name, revision in (("org/name", "abc"), ("org/name", "def"), ("fork/name", "abc")):
        cached(user.cache, name, revision=revision)
    assert user("rm", "-y", "org/name").stdout == "Removed org/name\n"
    assert [folder.name for folder in user.cache.iterdir()] == ["models--fork--name"]
    assert user.listed() == ["fork/name"]


def test_a_deleted_model_takes_its_prompts_and_leaves_the_others(user, folder, models, tmp_path):
    user.variables |= {"MLXSERVE_CACHE_DIR": tmp_path, "MLXSERVE_DISK_CACHE_SIZE": "64MB"}
    for name in ("first", "second"):
        # With its files' own times, so that the two are not taken for one checkpoint.
        shutil.copytree(models / "llama", folder / name, copy_function=shutil.copy)

    def folders():
        return {file.parent for file in tmp_path.glob("prompts/*/*.span")}

    with Server("--allow-management", **user.variables) as server:
        server.complete("first", "a" * 200, max_tokens=1)
        (first,) = eventually(folders)
        server.complete("second", "a" * 200, max_tokens=1)
        (second,) = eventually(lambda: folders() - {first})
        server.http.post("/models/delete", json={"model": "first"}).raise_for_status()
        assert not first.exists() and folders() == {second}

        # From a terminal, while the server has it loaded and is about to save another prompt.
        with server.endless("second", [{"role": "user", "content": "b" * 200}]):
            assert user("rm", "-y", "second").returncode == 0
    assert not second.exists()


def test_nothing_outside_a_models_folder_is_deleted(user, folder):
    outside = write(user.home / "outside" / "model")
    before = {file: file.read_bytes() for file in outside.iterdir()}
    inside = write(folder / "inside")
    (inside / "folder").symlink_to(outside)
    (inside / "file").symlink_to(outside / "config.json")
    (folder / "link").symlink_to(outside)
    (folder / "pub").symlink_to(outside.parent)

    assert_fails(user("rm", "-y", "inside", "pub/model"), "a link leads out of")
    assert_fails(user("rm", "-y", "inside", outside), "is a path")
    assert_fails(user("rm", "-y", "inside", "pub/../../outside/model"), "no model")
    assert_fails(user("rm", "-y", "model", "--models-dir", outside), "the models folder itself")
    assert inside.exists()
    assert user("rm", "-y", "inside", "link").returncode == 0
    assert [child.name for child in folder.iterdir()] == ["pub"]
    assert {file: file.read_bytes() for file in outside.iterdir()} == before


def test_a_model_that_holds_another_is_kept(user, folder):
    inner = write(write(folder / "outer") / "more" / "inner")
    result = user("rm", "-y", "outer", "--models-dir", folder, "--models-dir", inner.parent)
    assert_fails(result, "also holds inner")
    assert inner.exists()


def test_an_unfinished_revision_or_update_is_discarded_without_the_model(user):
    snapshot = cached(user.cache, "org/name")
    before = set(user.cache.rglob("*"))
    for revision, words in ("v2", ["org/name@v2"]), ("main", ["--unfinished", "org/name"]):
        interrupted(user.cache, "org/name", revision)
        assert "unfinished download of org/name" in user("rm", "-y", *words).stdout
        assert set(user.cache.rglob("*")) == before
    assert_fails(user("rm", "-y", "--unfinished", "org/name"), "no unfinished download")
    assert {file.name: file.read_bytes() for file in snapshot.iterdir()} == MODEL


def test_a_name_of_both_a_model_and_a_download_must_say_which(user, folder):
    model, download = write(folder / "org" / "name"), interrupted(user.cache, "org/name")
    assert_fails(user("rm", "-y", "org/name"), str(model), str(download), "--unfinished")
    assert user("rm", "-y", "--finished", "org/name").stdout == "Removed org/name\n"
    assert download.exists() and not model.exists()


def test_a_model_that_a_setting_needs_is_kept(user, folder):
    real, settings = write(folder / "org" / "small"), user.home / "settings.toml"
    (folder / "link").symlink_to(real)
    user.variables["MLXSERVE_CONFIG"] = settings
    for line, name in [
        ('[models.big]\ndraft_model = "small"', "org/small"),
        ('[models.big]\ndraft_model = "link"', "org/small"),
        (f'video_transcriber = "{folder}/link"', "link"),
    ]:
        settings.write_text(line)
        assert_fails(user("rm", "-y", name), "it is in use", str(settings))
    settings.write_text('[models.big]\ndraft_model = "org/small"')
    assert user("rm", "-y", "link").returncode == 0
    assert real.exists()
