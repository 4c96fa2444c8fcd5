"""`mlxserve train-drafter` on a tiny quantized model, whose answers are noise."""

import json
import signal

import pytest

from tests.support import checkpoints
from tests.support.server import Server, eventually


def test_a_training_resumes_and_the_server_finds_its_head(user, models, tmp_path):
    cache = "--cache-dir", tmp_path / "cache"
    model = "-m", models / "llama-4bit", "--dtype", "checkpoint", *cache
    (prompts := tmp_path / "own.jsonl").write_text(
        '\ufeff{"prompt": "Grüße"}\r\n\r\n{"messages": [{"role": "user", "content": "Hi"}]}\r\n'
    )
    with user.starting("train-drafter", *model, "--prompts", prompts, "--time", "30s") as process:
        (shard, *_) = eventually(lambda: list(tmp_path.glob("cache/**/answers-*.safetensors")))
        assert "another train-drafter" in user("train-drafter", *model).stderr
        process.send_signal(signal.SIGINT)
        assert "the same command resumes" in process.communicate()[1]

    folder = shard.parents[1]
    with user.starting("train-drafter", *model, "--time", "2s") as process:
        next(line for line in process.stderr if "measuring" in line)
        process.send_signal(signal.SIGINT)
        assert "the same command resumes" in process.communicate()[1]
    trained = (folder / "model.safetensors").read_bytes()

    done = user("train-drafter", *model, "--time", "2s", "--json")
    report = json.loads(done.stdout)
    assert "Resuming" in done.stderr and report["folder"] == str(folder)
    # Only the measuring was left.
    assert (folder / "model.safetensors").read_bytes() == trained
    assert report["epochs"] > 0 and report["tokens_per_pass"] >= 1
    config = json.loads((folder / "config.json").read_text())
    own = config["mlxserve_drafter"]
    assert (own["format"], own["target"], config["quantization"]["bits"]) == (1, "llama-4bit", 8)

    assert user("cache", "clear", *cache).returncode == 0
    assert {file.name for file in folder.iterdir()} == {"config.json", "model.safetensors"}
    with Server(*model) as server:
        server.chat("any", max_tokens=20)
        (listed,) = server.models().values()
        assert listed["drafter"]["name"] == "trained head" and listed["worker"]["drafted_tokens"]

    checkpoints.write_json(folder / "config.json", mlxserve_drafter=own | {"format": 2})
    later = user("run", *model, "-p", "Hello", "-n", 2)
    assert later.returncode == 0 and "needs a newer mlxserve" in later.stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("own.txt", b"\n \n", "holds no prompt"),
        ("own.txt", "Hello".encode("utf-16"), "is not UTF-8"),
        ("own.jsonl", b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: it has no `prompt`"),
    ],
)
def test_a_bad_file_of_prompts_is_named(user, models, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    done = user("train-drafter", "-m", models / "llama", "--prompts", tmp_path / name)
    assert done.returncode == 1 and cause in done.stderr


def test_a_folder_with_files_is_not_written_to(user, models):
    done = user("train-drafter", "-m", models / "llama", "--output", models / "qwen3")
    assert done.returncode == 1 and "is not an empty folder" in done.stderr


def test_too_little_memory_is_refused(user, models, tmp_path):
    flags = "--output", tmp_path / "head", "--memory-limit", "1MB"
    done = user("train-drafter", "-m", models / "llama", *flags)
    assert done.returncode == 1 and "--memory-limit is 1" in done.stderr
    assert not (tmp_path / "head").exists()
