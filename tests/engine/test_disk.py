import errno
import os
import stat
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import mlx.core as mx
import pytest

from mlxserve.engine.kv_cache.disk import identity, record, writer
from mlxserve.engine.kv_cache.disk.identity import open_store
from mlxserve.engine.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.runner import ModelRunner
from mlxserve.settings.declared import Settings
from mlxserve.system import disk_cache
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support import checkpoints
from tests.support.engine import Rig, reply, text_model, tokens
from tests.support.reference import TOLERANCE
from tests.support.server import eventually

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
    return sum(file.size for file in folder.files())


@layer_kinds
def test_a_prompt_outlives_the_worker(models, folder, family):
    first = lifetime(models / family, folder, PROMPT)
    again = lifetime(models / family, folder, PROMPT)
    assert (first.num_cached, again.num_cached) == (0, len(PROMPT) - 1)
    assert reply(again) == reply(first) and again.error() < TOLERANCE


@layer_kinds
def test_a_branch_joins_what_is_in_memory_to_what_is_on_disk(models, folder, family):
    branch = PROMPT[:1100] + tokens(300, 1)
    lifetime(models / family, folder, PROMPT, branch)
    later = lifetime(models / family, folder, PROMPT[:200] + [1] * 20, [*branch, 1, 2])
    assert later.num_cached >= len(branch) - 1 and later.error() < TOLERANCE


@pytest.mark.parametrize("options", [{"kv_bits": 4}, {"draft": "qwen3.5"}, {"half": True}])
def test_other_kinds_of_cache(models, folder, options):
    if options == {"half": True}:
        model = text_model.__wrapped__(models / "gemma3")
        model.language_model.set_dtype(mx.bfloat16)
        options = {"model": model}
    elif "draft" in options:
        options = {"draft": text_model(models / options["draft"])}
    rig = start(models / "gemma3", folder, **options)
    first = rig.run(PROMPT[:200])
    rig.engine.close()
    rig = start(models / "gemma3", folder, **options)
    again = rig.run(PROMPT[:200])
    rig.engine.close()
    assert again.num_cached == 199 and reply(again) == reply(first)


def test_another_salt_or_model_misses(models, folder):
    lifetime(models / "llama", folder, PROMPT[:200], salt="a")
    assert lifetime(models / "llama", folder, PROMPT[:200], salt="a").num_cached == 199
    assert lifetime(models / "llama", folder, PROMPT[:200], salt="b").num_cached == 0
    assert lifetime(models / "llama", folder, PROMPT[:200]).num_cached == 0
    assert lifetime(models / "qwen3", folder, PROMPT[:200], name="other").num_cached == 0


def test_a_near_miss_at_the_end_of_a_file_is_found_for_its_own_salt_alone(models, folder):
    def parts_at(salt):
        rig = start(models / "llama", folder)
        changed = [*PROMPT[:1020], PROMPT[1020] ^ 1, *PROMPT[1021:]]
        sequence = rig.run(changed, salt=salt)
        rig.engine.close()
        return sequence.parts_at

    lifetime(models / "llama", folder, PROMPT, salt="a")
    assert (parts_at("b"), parts_at("a")) == (0, 1020)


def test_the_identity_follows_every_file_and_detail(models, folder, tmp_path):
    def name(checkpoints, detail):
        return open_store(folder, checkpoints, (detail,), None).name

    model = checkpoints.copy(models / "llama", tmp_path / "model")
    names = [name([model], 8), name([model], 8), name([model], 4)]
    checkpoints.write_json(model / "preprocessor_config.json", size=1)
    names.append(name([model], 8))
    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    names.append(name([model], 8))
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
    assert sum(written) < 2 * (len(prompt) * traits.token_bytes + traits.snapshot_bytes)
    assert lifetime(models / family, folder, [*prompt, 1]).num_cached >= len(prompt) - 15


@layer_kinds
def test_what_memory_evicts_is_written_first(models, folder, family):
    rig = start(models / family, folder)
    first = rig.add(PROMPT, max_tokens=99)
    rig.step_until(first, 2)
    rig.engine.set_cache_budget(0)
    first.finished = True
    rig.step()
    assert rig.engine.prefixes.bytes == 0
    rig.engine.set_cache_budget(2**30)
    again = rig.run(first.tokens)
    assert again.num_cached >= len(PROMPT) - 1 and rig.error(again) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_a_snapshot_that_was_held_back_is_written_when_it_is_evicted(models, folder, family):
    rig = start(models / family, folder)
    rig.run(PROMPT[:1280])
    rig.run(PROMPT)
    rig.engine.set_cache_budget(0)
    rig.engine.set_cache_budget(2**30)
    eventually(lambda: list(folder.path.glob(f"*/{len(PROMPT) - 1}-*.state")))
    again = rig.run(PROMPT)
    assert again.num_cached == len(PROMPT) - 1 and rig.error(again) < TOLERANCE


def test_a_disk_that_hangs_holds_up_an_eviction_only_once(models, folder, monkeypatch):
    monkeypatch.setattr(writer, "_FLUSH_SECONDS", 0.01)
    hung = threading.Event()
    monkeypatch.setattr(record, "write", lambda *arguments: hung.wait())
    rig = start(models / "llama", folder, prefix_bytes=1000)
    try:
        assert [rig.run(tokens(200, seed)).num_generated for seed in range(3)] == [5] * 3
    finally:
        hung.set()


class TestAfterTheLibrariesAreUpgraded:
    @staticmethod
    def cached(checkpoint, folder, prompt=PROMPT[:200], model=None, **options):
        """Serve one prompt, from the store that a worker would open."""
        runner = ModelRunner(model or text_model(checkpoint), **options)
        source = identity.source_digest(runner.model.language_model)
        store = open_store(folder, [checkpoint], (), runner.compute_cache, source=source)
        rig = Rig(checkpoint, model=runner.model, disk=store, **options)
        sequence = rig.run(prompt)
        rig.engine.close()
        return sequence.num_cached

    @pytest.fixture
    def upgrade(self, monkeypatch):
        return lambda number: monkeypatch.setattr(identity, "version", lambda name: number)

    @pytest.mark.parametrize(
        ("family", "bits"), [("llama", None), ("llama", 4), ("gemma3", None), ("qwen3.5", None)]
    )
    def test_entries_are_found_and_checked_once(
        self, models, folder, upgrade, family, bits, monkeypatch
    ):
        for number, expected in [("1", 0), ("2", 199), ("3", 199)]:
            upgrade(number)
            assert self.cached(models / family, folder, kv_bits=bits) == expected
        monkeypatch.setattr(ModelRunner, "compute_cache", lambda *_: pytest.fail("checked again"))
        assert self.cached(models / family, folder, kv_bits=bits) == 199

    def test_so_are_the_first_release_s_which_have_no_label(self, models, folder, monkeypatch):
        released = dict(zip(identity._LIBRARIES, identity._FIRST_LIBRARIES, strict=True))
        monkeypatch.setattr(identity, "version", released.get)
        self.cached(models / "llama", folder)
        (label,) = folder.path.glob("*/*.label")
        label.unlink()
        monkeypatch.setattr(identity, "version", lambda name: "9")
        assert self.cached(models / "llama", folder) == 199
        folder.clear()
        assert not list(folder.path.glob("*/"))

    @pytest.mark.parametrize("bits", [None, 8])
    def test_but_not_if_they_compute_otherwise(self, models, folder, upgrade, bits):
        upgrade("1")
        self.cached(models / "llama", folder, kv_bits=bits)
        changed = text_model.__wrapped__(models / "llama")
        changed.language_model.layers[1].self_attn.rope.base *= 2
        upgrade("2")
        hits = [self.cached(models / "llama", folder, model=changed, kv_bits=bits) for _ in "ab"]
        assert hits == [0, 199]
        upgrade("1")
        assert self.cached(models / "llama", folder, kv_bits=bits) == 199

    def test_nor_if_the_model_s_source_has_changed(self, models, folder, upgrade, monkeypatch):
        upgrade("1")
        self.cached(models / "llama", folder)
        read = Path.read_bytes
        edit = {"llama.py": b"# What shows only in a long context."}
        monkeypatch.setattr(Path, "read_bytes", lambda file: read(file) + edit.get(file.name, b""))
        upgrade("2")
        assert [self.cached(models / "llama", folder) for _ in "ab"] == [0, 199]

    def test_pictures_miss_since_nothing_checks_their_encoder(self, folder):
        keys = [-5, 1, 2, -7, -7, 3]
        same = DiskStore(folder, "old", media_salt="abc").keys(keys) == keys
        assert same.tolist() == [True, True, True, False, False, True]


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
    assert again.num_cached == 0 and again.error() < TOLERANCE
    assert "The disk cache dropped" in caplog.text
    assert lifetime(models / family, folder, PROMPT[:200]).num_cached == 199


def test_a_full_disk_is_one_log_line_and_leaves_nothing(models, folder, caplog, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(record.zlib, "crc32", full)
    assert lifetime(models / "llama", folder, PROMPT[:200], tokens(200, 1)).num_generated == 5
    assert caplog.text.count("No space left") == 1 and not folder.files()


def test_a_slow_disk_holds_up_only_the_prompt_that_it_is_asked_for(models, folder, monkeypatch):
    monkeypatch.setattr(DiskPrefetcher, "fetch", lambda *arguments: Future())
    rig = start(models / "llama", folder)
    long, short = rig.add(PROMPT), rig.add([1, 2, 3])
    rig.step(10)
    assert (long.num_generated, short.num_generated) == (0, 5)
    long.finished = True
    rig.step(2)
    assert not rig.engine.busy


def test_it_stays_within_its_size_and_keeps_what_was_used_last(models, tmp_path):
    folder = DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=400_000))
    for seed in range(1, 6):
        assert lifetime(models / "llama", folder, tokens(200, seed), PROMPT[:200]).num_generated
        assert 0 < held(folder) <= 400_000
    assert lifetime(models / "llama", folder, PROMPT[:200]).num_cached == 199
    assert lifetime(models / "llama", folder, tokens(200, 1)).num_cached == 0


def test_it_is_private_and_expires_and_removes_only_its_own(models, folder):
    lifetime(models / "llama", folder, PROMPT[:200])
    (entry,) = folder.files()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.path, entry.path)]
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


def test_a_device_error_while_making_room_loses_no_sequence(models, folder, monkeypatch):
    def fail_once(*arguments, **options):
        monkeypatch.undo()
        raise RuntimeError("[METAL] Command buffer execution failed")

    lifetime(models / "llama", folder, PROMPT[:200])
    rig = start(models / "llama", folder)
    fetch = rig.engine._prefetcher.fetch

    def fetch_at_once(*arguments):
        (job := fetch(*arguments)).result()
        return job

    monkeypatch.setattr(rig.engine._prefetcher, "fetch", fetch_at_once)
    monkeypatch.setattr(rig.engine.prefixes, "resize", fail_once)
    missing, stored = rig.add(tokens(200, 1)), rig.add(PROMPT[:200])
    rig.drain()
    assert missing.num_generated == stored.num_generated == 5
