"""`mlxserve pull`, against a fake Hub."""

import signal
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir, try_to_load_from_cache

from mlxserve.bench.process import free_port
from mlxserve.hub.catalog.catalog import scan
from tests.support.checkpoints import RECITAL
from tests.support.hub import MODEL, WEIGHTS, Hub, User, assert_fails, cached, etag
from tests.support.server import eventually

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
SMALL = {name: content for name, content in MODEL.items() if name != "model.safetensors"}


@pytest.fixture
def hub():
    with Hub() as running:
        running.repositories["org/Name"] = dict(MODEL)
        yield running


@pytest.fixture
def user(hub, tmp_path):
    return User(tmp_path, HF_ENDPOINT=hub.url)


def files_of(user):
    (entry,) = scan([user.cache]).entries
    files = filter(Path.is_file, entry.path.rglob("*"))
    return {str(file.relative_to(entry.path)): file.read_bytes() for file in files}


def blobs(user):
    return {blob.name: blob for blob in user.cache.glob("*/blobs/*")}


def wait_for_all_but(stalled, hub, user):
    """Wait until the download of `stalled` has stalled, and every other file has arrived."""
    files = hub.repositories["org/Name"]
    others = {etag(name, files[name]) for name in files if name != stalled}
    eventually(lambda: stalled not in hub.stalls and others <= blobs(user).keys())


def test_only_what_is_needed_is_fetched_and_other_programs_can_use_it(hub, user):
    stages = ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "vocab.txt"]
    needed = MODEL | {name: name.encode() for name in [*stages, "mtp.safetensors"]}
    needed |= {"2_Dense/config.json": b"{}", "config.json": b'{"model_type": "bert"}'}
    unused = ["README.md", "pytorch_model.bin", "onnx/config.json", "model.fp32.safetensors"]
    unused += ["2_Dense/pytorch_model.bin", "weights.npz", "code.py", "../config.json", "q4.gguf"]
    hub.repositories["org/Name"] = needed | dict.fromkeys(unused, b"unused")
    result = user("pull", "https://huggingface.co/ORG/name")
    assert (result.returncode, result.stderr.splitlines()[1:]) == (0, ["Pulled org/Name"])
    assert files_of(user) == needed
    assert len(hub.sent) == len(set(needed.values()))
    assert scan_cache_dir(user.cache).warnings == []
    found = try_to_load_from_cache("org/Name", "model.safetensors", user.cache)
    assert Path(found).read_bytes() == WEIGHTS

    hub.sent.clear()
    assert user("pull", "org/Name").stderr == "org/Name is up to date\n"
    blobs(user)[etag("model.safetensors", WEIGHTS)].write_bytes(b"cut")
    assert user("pull", "org/Name", "--trust-remote-code").returncode == 0
    assert sorted(hub.sent) == [("code.py", 0), ("model.safetensors", 0)]
    assert files_of(user) == needed | {"code.py": b"unused"}


def test_a_voice_models_voices_are_fetched(hub, user):
    config = b'{"istftnet": {}, "plbert": {}, "vocab": {}}'
    needed = {"config.json": config, "kokoro-v1_0.safetensors": WEIGHTS}
    needed |= {"voices/af_heart.safetensors": b"heart", "voices/bm_lewis.safetensors": b"lewis"}
    hub.repositories["org/Name"] = needed | {"voices/af_heart.pt": b"1", "samples/a.wav": b"2"}
    assert "(tts, kokoro" in user("pull", "org/Name").stderr
    assert files_of(user) == needed


def test_a_shard_is_resumed_from_where_ctrl_c_stopped_it(hub, user):
    chunk = constants.DOWNLOAD_CHUNK_SIZE
    files = SMALL | {SHARDS[0]: WEIGHTS, SHARDS[1]: bytes(range(256)) * (chunk // 200)}
    hub.repositories["org/Name"], hub.stalls[SHARDS[1]] = files, chunk + 1
    with user.terminal("pull", "org/Name") as terminal:
        terminal.expect_exact("78%")
        wait_for_all_but(SHARDS[1], hub, user)
        terminal.sendintr()
        terminal.expect_exact("mlxserve: interrupted: run the command again to resume")
        assert terminal.wait() == 130
    assert user.listed() == []
    hub.sent.clear()
    assert "of which 10 MB is here" in user("pull", "org/Name").stderr
    assert hub.sent == [(SHARDS[1], chunk)]
    assert files_of(user) == files


def test_a_pull_that_is_killed_is_no_model_and_can_be_removed(hub, user):
    hub.repositories["org/Name"] |= {"config.json": b'{"model_type": "whisper"}'}
    hub.stalls["tokenizer.json"] = 1
    user.variables["TMPDIR"] = user.home
    with user.starting("pull", "org/Name"):
        wait_for_all_but("tokenizer.json", hub, user)
        assert_fails(user("rm", "--yes", "org/Name"), "is being pulled")
    assert not list(user.home.glob("mlxserve-pull-*"))
    assert scan([user.cache]).entries == []
    (finding,) = (found for found in user.json("doctor") if "org/Name" in found["detail"])
    assert "unfinished" in finding["detail"] and "`mlxserve pull org/Name`" in finding["advice"]
    assert user("rm", "--yes", "org/Name").returncode == 0
    assert list(user.cache.iterdir()) == []


def test_an_interrupted_update_leaves_the_old_model_until_a_waiting_pull_ends_it(hub, user):
    cached(user.cache, "org/Name")
    new = hub.repositories["org/Name"] = MODEL | {"chat_template.jinja": b"new"}
    hub.stalls["chat_template.jinja"] = 1
    with user.starting("pull", "org/Name") as first:
        wait_for_all_but("chat_template.jinja", hub, user)
        with user.starting("pull", "org/Name") as second:
            assert second.stderr.readline() == "Waiting for another pull of org/Name\n"
            assert files_of(user) == MODEL
            first.send_signal(signal.SIGKILL)
            assert second.wait() == 0
    assert files_of(user) == new
    assert {name for name, _ in hub.sent} == {"chat_template.jinja"}


def test_run_finishes_a_download_that_another_program_left(hub, user, models):
    files = {file.name: file.read_bytes() for file in (models / "reciter").iterdir()}
    hub.repositories["org/Name"] = files
    cached(
        user.cache, "org/Name", {key: files[key] for key in ("config.json", "model.safetensors")}
    )
    result = user("run", "org/name", "--raw", "x")
    assert result.stdout == RECITAL + "\n"
    assert {name for name, _ in hub.sent} == files.keys() - {"config.json", "model.safetensors"}


def test_a_model_that_cannot_run_is_refused_before_its_weights_unless_forced(hub, user):
    hub.repositories["org/Name"] |= {"config.json": b'{"model_type": "next_month"}'}
    assert_fails(user("pull", "org/Name"), "'next_month'", "`mlxserve pull --force org/Name`")
    assert {name for name, _ in hub.sent} == {"config.json", "tokenizer_config.json"}
    assert list(user.cache.iterdir()) == []
    assert "Warning: org/Name will not run" in user("pull", "--force", "org/Name").stderr
    assert files_of(user) == hub.repositories["org/Name"]


def test_a_branch_is_a_model_beside_main_and_is_removed_alone(hub, user):
    hub.repositories["org/Name@refs/pr/1"] = MODEL | {"chat_template.jinja": b"proposed"}
    page = "https://huggingface.co/org/Name/tree/refs%2Fpr%2F1"
    # The library expands the variable too, so both look in the same folder.
    unexpanded = {"HF_HOME": "$HOME/hf", "HF_HUB_CACHE": ""}
    assert user("pull", "org/Name", page, **unexpanded).returncode == 0
    main, branch = scan([user.cache]).entries
    assert (main.id, branch.id) == ("org/Name", "org/Name@refs/pr/1")
    found = try_to_load_from_cache("org/Name", "chat_template.jinja", user.cache, "refs/pr/1")
    assert Path(found).read_bytes() == b"proposed"
    assert user("rm", "--yes", branch.id).returncode == 0
    assert files_of(user) == MODEL and len(blobs(user)) == len(MODEL)


def test_a_model_too_large_for_memory_is_pulled_with_a_warning(hub, user, tmp_path):
    hub.gated.add("org/Name")
    flags = ["--memory-limit", "100MB", "--models-dir", tmp_path / "elsewhere"]
    lines = user("pull", "org/Name", *flags, HF_TOKEN="granted").stderr.splitlines()
    assert "needs about 256 MB of memory, and models may use 100 MB" in lines[0]
    assert "(chat, llama; takes text; needs about 256 MB of memory)" in lines[1]
    assert f"add {user.cache} to --models-dir" in lines[-1]
    assert files_of(user) == MODEL


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("org/absent", ["no such model", "check the name"]),
        ("org/Name@absent", ["no branch, tag or commit 'absent'"]),
        ("org/painter", ["diffusion model"]),
        ("org/gated", ["ask for access", "hf auth login"]),
        ("org/quants", ["GGUF", "mlx-community"]),
        ("org/adapter", ["LoRA adapter", "base model"]),
        ("org/Name", ["of disk space", "HF_HOME"]),
        ("hf.co/org/Name-GGUF:Q4_K_M", ["GGUF", "mlx-community"]),
        ("llama3.2:3b", ["not a Hugging Face id", "lists no MLX conversion"]),
    ],
)
def test_what_cannot_be_pulled_gets_one_line_and_leaves_nothing(hub, user, name, causes):
    hub.repositories |= {
        "org/gated": MODEL,
        "org/painter": {"model_index.json": b"{}", "vae/config.json": b"{}"},
        "org/quants": {"config.json": b"{}", "q4.gguf": b""},
        "org/adapter": {"adapter_config.json": b"{}", "adapter_model.safetensors": b""},
    }
    hub.gated.add("org/gated")
    hub.sizes["model.safetensors"] = 2**60
    assert_fails(user("pull", name, "--memory-limit", f"{2**30}TB"), *causes)
    assert set(hub.sent) <= {("config.json", 0)}
    assert list(user.cache.glob("*")) == []


def test_no_network(user):
    result = user("pull", "org/Name", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert_fails(result, "no answer from", "check the network")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has a device that is full")
def test_a_disk_that_fills_up_on_the_way(user):
    folder = user.cache / "models--org--Name" / "blobs"
    folder.mkdir(parents=True)
    (folder / f"{etag('model.safetensors', WEIGHTS)}.mlxserve.incomplete").symlink_to("/dev/full")
    _, line = user("pull", "org/Name").stderr.splitlines()
    assert "no space left" in line and "again to resume" in line
    assert scan([user.cache]).entries == []


def test_weights_that_arrive_damaged_are_not_kept(hub, user):
    hub.damaged["model.safetensors"] = WEIGHTS[::-1]
    result = user("pull", "org/Name")
    assert result.returncode == 1 and "model.safetensors arrived damaged" in result.stderr
    assert not [name for name in blobs(user) if etag("model.safetensors", WEIGHTS) in name]
    assert scan([user.cache]).entries == []


def test_a_diarization_model_needs_no_tokenizer(hub, user):
    files = {"config.json": b'{"model_type": "sortformer"}', "model.safetensors": WEIGHTS}
    hub.repositories["org/Name"] = files | {"model.nemo": b"for another library"}
    assert user("pull", "org/Name").returncode == 0
    assert files_of(user) == files
    assert "diarization" in user("list").stdout
