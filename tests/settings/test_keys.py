"""The [keys] table is read and written as people keep it, and no error quotes a secret."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxserve.protocol.errors import ServeError
from mlxserve.settings.keys import hash_secret
from mlxserve.settings.sources import check_api_key, load_config
from mlxserve.settings.writer import write_key

SECRET, OTHER = "correct-horse-battery", "another-long-secret"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


def keys_in(path):
    keys = load_config({"config": path}, {}).keys
    return keys if keys is None else {key.name: key.digest for key in keys}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'keys = ["{SECRET}"]', "is a table"),
        (f'[keys]\n{SECRET} = "alice"', "entry 1: its secret needs at least 16"),
        (f"[keys]\nalice = {SECRET}", "not valid TOML"),
        (f'[keys]\nalice = "sha256:{SECRET}"', "`alice`: its hash needs 64"),
        (f'[keys]\na.b = "{SECRET}"', "needs quotes"),
        (f'[keys]\napi_key = "{SECRET}"', "settings go above"),
        (f'[keys]\na = "{SECRET}"\nb = "{SECRET}"', "same secret"),
        (f'[keys]\na = "{SECRET}"\nA = "{OTHER}"', "twice"),
        (f'api_key = "{SECRET}"\n[keys]\na = "{SECRET}"', "secret of --api-key"),
    ],
)
def test_a_bad_table_is_refused(path, text, cause):
    path.write_text(text)
    with pytest.raises(ServeError, match=cause) as caught:
        check_api_key(load_config({"config": path}, {}))
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        f'# Mine\n[keys]\nAlice = "{SECRET}"\n\n# A model\n[models.a]\npin = true\n',
        f'\ufeff# Mine\r\n[keys]\r\nAlice = "{SECRET}"',
        f'# Mine\nkeys = {{ Alice = "{SECRET}" }}\nport = 1\n',
        f'# Mine\nkeys.Alice = "{SECRET}"\nport = 1\n',
    ],
)
def test_the_table_outlives_its_last_key_in_any_layout(path, text):
    path.write_bytes(text.encode())
    name = 'Zoë "Z." O\\Neil'
    write_key(path, name, OTHER, exists=False)
    assert keys_in(path) == {
        "Alice": hash_secret(SECRET.encode()),
        name: hash_secret(OTHER.encode()),
    }
    write_key(path, "alice", None, exists=True)
    write_key(path, name, None, exists=True)
    assert keys_in(path) == {}
    assert path.read_bytes().startswith(text.partition("\n")[0].encode())


def test_a_key_is_neither_replaced_nor_missed_by_accident(path):
    write_key(path, "alice", SECRET, exists=False)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(ServeError, match="already"):
        write_key(path, "ALICE", OTHER, exists=False)
    with pytest.raises(ServeError, match="no key of that name"):
        write_key(path, "alicia", None, exists=True)
    assert keys_in(path) == {"alice": hash_secret(SECRET.encode())}


def test_edits_at_the_same_time_are_all_kept(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: write_key(path, name, name * 16, exists=False), "abcd"))
    assert sorted(keys_in(path)) == list("abcd")
