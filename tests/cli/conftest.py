import pytest

from tests.support.hub import User


@pytest.fixture
def user(tmp_path):
    (tmp_path / "home").mkdir()
    return User(tmp_path / "home")
