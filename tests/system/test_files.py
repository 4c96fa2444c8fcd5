import os
import stat

import pytest

from mlxserve.system.files import PRIVATE, atomic_write, is_abandoned, locked, try_lock


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / ("é" * 127)
    path.write_bytes(b"old")
    with pytest.raises(RuntimeError), atomic_write(path) as file:
        file.write(b"new")
        (temporary,) = set(tmp_path.iterdir()) - {path}
        assert not is_abandoned(temporary)
        raise RuntimeError
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("before", "keep_mode", "after"),
    [(None, True, PRIVATE), (0o644, True, 0o644), (0o644, False, PRIVATE)],
)
def test_a_file_has_its_mode_before_its_first_byte(tmp_path, before, keep_mode, after):
    path = tmp_path / "file"
    if before:
        path.touch()
        path.chmod(before)
    with atomic_write(path, mode=PRIVATE, keep_mode=keep_mode, sync=True) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == after
        file.write(b"new")
    assert (mode_of(path), path.read_bytes()) == (after, b"new")


def test_a_lock_is_held_for_its_block(tmp_path):
    other = os.open(tmp_path, os.O_RDONLY)
    with locked(tmp_path, pytest.fail):
        assert not try_lock(other)
    assert try_lock(other)
    os.close(other)
