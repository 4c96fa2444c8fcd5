import errno
import os
import stat
import time
from concurrent.futures import Future

import mlx.core as mx
import pytest

from mlxserve.core import disk_cache
from mlxserve.core.disk_cache import DiskCacheFolder
from mlxserve.core.settings import Settings
from mlxserve.worker.generate.kv_cache.disk import record
from mlxserve.worker.generate.kv_cache.disk.identity import open_store
from mlxserve.worker.generate.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.worker.generate.kv_cache.disk.store import DiskStore
from tests.support import checkpoints
from tests.support.engine import Rig, reply, text_model, tokens
from tests.support.reference import TOLERANCE

layer_kinds = pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
PROMPT = tokens(1300)


@pytest.fixture
def folder(tmp_path):
    return DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=2**26))


def start(checkpoint, folder, name="model", **options):
    return Rig(checkpoint, disk=DiskStore(folder, name), **options)


def lifetime(model, folder, *prompts, salt=None, **options):
    """One worker, from its start to its stop. Gives its last sequence."""
    rig = start(model, folder, **options)
    for prompt in prompts:
        sequence = rig.run(prompt, salt=salt)
    rig.engine.close()
    sequence.error = lambda: rig.error(sequence)
    return sequence


def held(folder):
    return sum(each.size for each in folder.files())


@layer_kinds
def test_a_prompt_outlives_the_worker(models, folder, family):
    first = lifetime(models / family, folder, PROMPT)
    again = lifetime(models / family, folder, PROMPT)
    assert (first.cached, again.cached) == (0, len(PROMPT) - 1)
    assert reply(again) == reply(first) and again.error() < TOLERANCE


@layer_kinds
def test_a_branch_joins_what_is_in_memory_to_what_is_on_disk(models, folder, family):
    branch = PROMPT[:1100] + tokens(300, 1)
    lifetime(models / family, folder, PROMPT, branch)
    later = lifetime(models / family, folder, PROMPT[:200] + [1] * 20, [*branch, 1, 2])
    assert later.cached >= len(branch) - 1 and later.error() < TOLERANCE


@pytest.mark.parametrize("options", [{"kv_bits": 4}, {"draft": "qwen3.5"}, {"half": True}])
def test_other_kinds_of_cache(models, folder, options):
    if options == {"half": True}:
        model = text_model.__wrapped__(models / "gemma3")
        model._module.set_dtype(mx.bfloat16)
        options = {"model": model}
    elif "draft" in options:
        options = {"draft": text_model(models / options["draft"])}
    rig = start(models / "gemma3", folder, **options)
    first = rig.run(PROMPT[:200])
    rig.engine.close()
    rig = start(models / "gemma3", folder, **options)
    again = rig.run(PROMPT[:200])
    rig.engine.close()
    assert again.cached == 199 and reply(again) == reply(first)


def test_another_salt_or_model_misses(models, folder):
    lifetime(models / "llama", folder, PROMPT[:200], salt="a")
    assert lifetime(models / "llama", folder, PROMPT[:200], salt="a").cached == 199
    assert lifetime(models / "llama", folder, PROMPT[:200], salt="b").cached == 0
    assert lifetime(models / "llama", folder, PROMPT[:200]).cached == 0
    assert lifetime(models / "qwen3", folder, PROMPT[:200], name="other").cached == 0


def test_the_identity_follows_every_file_and_detail(models, folder, tmp_path):
    def identity(checkpoints, detail):
        return open_store(folder, checkpoints, (detail,), None).name

    model = checkpoints.copy(models / "llama", tmp_path / "model")
    names = [identity([model], 8), identity([model], 8), identity([model], 4)]
    checkpoints.write_json(model / "preprocessor_config.json", size=1)
    names.append(identity([model], 8))
    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    names.append(identity([model], 8))
    assert names[0] == names[1] and len(set(names)) == 4


@layer_kinds
def test_ten_turns_write_less_than_twice_what_the_last_needs(models, folder, family, monkeypatch):
    written, write = [], record.write

    def counting(path, *rest):
        write(path, *rest)
        written.append(path.stat().st_size)

    monkeypatch.setattr(record, "write", counting)
    rig, prompt = start(models / family, folder), tokens(200)
    for turn in range(10):
        prompt = rig.run(prompt + tokens(30, turn), boundaries=[len(prompt) + 20]).tokens
    rig.engine.close()
    traits = rig.traits
    assert sum(written) < 2 * (len(prompt) * traits.token_bytes + traits.state_bytes)
    assert lifetime(models / family, folder, [*prompt, 1]).cached >= len(prompt) - 15


def flip(content):
    return content[:-500] + bytes([content[-500] ^ 1]) + content[-499:]


DAMAGE = {
    "truncated": lambda content, other: content[: len(content) // 2],
    "empty": lambda content, other: b"",
    "one bit": lambda content, other: flip(content),
    "header": lambda content, other: content[:24] + b"\xff" * 40 + content[64:],
    "a later version": lambda content, other: content.replace(b"cache 1\n", b"cache 2\n", 1),
    "foreign": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("family", "suffix"), [("llama", ".span"), ("qwen3.5", ".state")])
def test_a_bad_entry_is_a_miss_and_a_log_line(models, folder, caplog, damage, family, suffix):
    lifetime(models / family, folder, tokens(200, 1))
    other = next(folder.path.glob(f"*/*{suffix}")).read_bytes()
    folder.clear()
    lifetime(models / family, folder, PROMPT[:200])
    for path in folder.path.glob(f"*/*{suffix}"):
        path.write_bytes(DAMAGE[damage](path.read_bytes(), other))
    again = lifetime(models / family, folder, PROMPT[:200])
    assert again.cached == 0 and again.error() < TOLERANCE
    assert "The disk cache dropped" in caplog.text
    assert lifetime(models / family, folder, PROMPT[:200]).cached == 199


def test_a_full_disk_is_one_log_line_and_leaves_nothing(models, folder, caplog, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(record.zlib, "crc32", full)
    assert lifetime(models / "llama", folder, PROMPT[:200], tokens(200, 1)).generated == 5
    assert caplog.text.count("No space left") == 1 and not folder.files()


def test_a_slow_disk_holds_up_only_the_prompt_that_it_is_asked_for(models, folder, monkeypatch):
    monkeypatch.setattr(DiskPrefetcher, "fetch", lambda *arguments: Future())
    rig = start(models / "llama", folder)
    long, short = rig.add(PROMPT), rig.add([1, 2, 3])
    rig.step(10)
    assert (long.generated, short.generated) == (0, 5)
    long.finished = True
    rig.step(2)
    assert not rig.engine.busy


def test_it_stays_within_its_size_and_keeps_what_was_used_last(models, tmp_path):
    folder = DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=400_000))
    for seed in range(1, 6):
        assert lifetime(models / "llama", folder, tokens(200, seed), PROMPT[:200]).generated
        assert 0 < held(folder) <= 400_000
    assert lifetime(models / "llama", folder, PROMPT[:200]).cached == 199
    assert lifetime(models / "llama", folder, tokens(200, 1)).cached == 0


def test_it_is_private_and_expires_and_removes_only_its_own(models, folder):
    lifetime(models / "llama", folder, PROMPT[:200])
    (entry,) = folder.files()
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder.path, entry.path)]
    assert modes == [0o700, 0o600]
    (stranger := entry.path.with_name("my-notes.txt")).touch()
    for days, left in ((6, 1), (8, 0)):
        for path in (entry.path, stranger):
            os.utime(path, (time.time() - days * 86400,) * 2)
        folder.prune()
        assert len(folder.files()) == left
    folder.clear()
    assert stranger.exists()


def test_on_a_mac_it_is_kept_out_of_time_machine(folder, monkeypatch):
    commands = []
    monkeypatch.setattr(disk_cache.sys, "platform", "darwin")
    monkeypatch.setattr(disk_cache.subprocess, "run", lambda words, **_: commands.append(words))
    folder.make_room(1)
    ((program, _, name, value, path),) = commands
    assert (program, path) == ("/usr/bin/xattr", str(folder.path))
    assert name.endswith("backup_excludeItem") and b"com.apple.backupd" in bytes.fromhex(value)
