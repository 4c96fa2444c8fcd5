"""Which local files a request may read."""

import os

import pytest

from mlxserve.media.allowlist import Allowlist
from mlxserve.protocol.errors import ServeError


@pytest.fixture
def home(tmp_path):
    for name in ("clips/deep/ours", "clips-private/secret", "secret", "elsewhere/ours"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True, mode=0o755)
        (tmp_path / name).write_text(name)
    (tmp_path / "clips").chmod(0o755)
    return tmp_path


def read(allowlist, path):
    with allowlist.open(str(path)) as file:
        return file.read().decode()


def test_any_spelling_of_a_file_inside_works(home):
    (home / "link").symlink_to(home / "clips")
    (home / "clips" / "latest").symlink_to("deep/ours")
    allowlist = Allowlist([str(home / "link"), str(home / "elsewhere")])
    for path in ("clips/deep/ours", "link/deep/ours", "clips/latest", "clips/deep/../deep/ours"):
        assert read(allowlist, home / path) == "clips/deep/ours"
    assert read(allowlist, home / "elsewhere/ours") == "elsewhere/ours"


def test_every_refusal_reads_the_same(home, monkeypatch):
    (home / "clips" / "out").symlink_to(home / "secret")
    (home / "clips" / "up").symlink_to(home)
    (home / "clips" / "loop").symlink_to("loop")
    os.mkfifo(home / "clips" / "fifo")
    monkeypatch.chdir(home / "clips")
    allowlist = Allowlist([str(home / "clips")])
    names = ["secret", "absent", "clips/../secret", "clips-private/secret", "clips"]
    names += [f"clips/{name}" for name in ("out", "up/secret", "fifo", "loop", "deep", "no", "\0")]
    messages = set()
    for path in ["deep/ours", *(home / name for name in names)]:
        with pytest.raises(ServeError, match="--video-dir-allowlist") as raised:
            read(allowlist, path)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("swapped", ["clips", "clips/deep", "clips/deep/ours"])
def test_a_swap_after_the_check_gets_nothing(home, swapped, monkeypatch):
    (home / "theirs" / "clips" / "deep").mkdir(parents=True)
    (home / "theirs" / "clips" / "deep" / "ours").write_text("secret")
    descend = Allowlist._descend

    def swapping(*arguments):
        (home / swapped).rename(home / "moved")
        (home / swapped).symlink_to(home / "theirs" / swapped)
        assert (home / "clips/deep/ours").read_text() == "secret"
        return descend(*arguments)

    monkeypatch.setattr(Allowlist, "_descend", swapping)
    with pytest.raises(ServeError):
        read(Allowlist([str(home / "clips")]), home / "clips/deep/ours")


def test_the_list_is_resolved_once(home):
    (home / "link").symlink_to(home / "clips")
    allowlist = Allowlist([str(home / "link"), str(home / "later")])
    (home / "link").unlink()
    (home / "link").symlink_to(home / "elsewhere")
    (home / "clips-private").rename(home / "later")
    for path in ("link/ours", "later/secret"):
        with pytest.raises(ServeError):
            read(allowlist, home / path)
    assert read(allowlist, home / "clips/deep/ours")


@pytest.mark.parametrize("folders", [[], [""]])
def test_an_empty_list_refuses_all(home, folders, monkeypatch):
    monkeypatch.chdir(home)
    with pytest.raises(ServeError, match="--video-dir-allowlist, which is empty"):
        read(Allowlist(folders), home / "secret")
