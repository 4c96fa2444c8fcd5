"""`mlxserve rm`."""

import pytest

from tests.support.hub import assert_fails, cached, write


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
