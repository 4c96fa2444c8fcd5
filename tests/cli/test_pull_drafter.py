"""`pull` brings a model's published drafter, and `doctor` and `rm` know of it. The Hub is fake."""

import json

import pytest

from mlxserve.hub.checkpoint.footprint import footprint
from tests.support.hub import WEIGHTS, Hub, User, cached, write
from tests.support.published import (
    BLOCK,
    BLOCK_FILES,
    HEAD,
    HEAD_FILES,
    OTHER_TARGET,
    REPOSITORIES,
    TARGET,
    TARGET_FILES,
    config_of,
)


@pytest.fixture
def hub():
    with Hub() as running:
        running.repositories |= REPOSITORIES
        yield running


@pytest.fixture
def user(hub, tmp_path):
    return User(tmp_path, HF_ENDPOINT=hub.url)


def on_disk(user):
    names = (folder.name.removeprefix("models--") for folder in user.cache.glob("models--*"))
    return {name.replace("--", "/") for name in names}


def advice_on_drafters(user, *flags):
    findings = user.json("doctor", *flags, HF_HUB_OFFLINE=1)
    return [finding["advice"] for finding in findings if "its drafter" in finding["detail"]]


def test_it_is_named_fetched_without_code_used_and_removed_with_its_last_model(hub, user):
    result = user("pull", TARGET, OTHER_TARGET, "--trust-remote-code")
    assert result.returncode == 0
    assert f"the drafter {BLOCK} (DFlash2, 2 MB), and the two need about" in result.stderr
    assert result.stderr.count("comes with the drafter") == 1
    assert on_disk(user) == {TARGET, OTHER_TARGET, BLOCK}
    assert "dflash.py" not in dict(hub.sent)
    assert user.json("show", TARGET)["drafter"]["name"] == "DFlash2 Qwen3.8-27B-DFlash2"

    assert f"{BLOCK} stays, for {OTHER_TARGET}" in user("rm", "--yes", TARGET).stderr
    with user.terminal("rm", OTHER_TARGET) as terminal:
        terminal.expect_exact(f"{BLOCK}: ")
        terminal.expect_exact("Delete these?")
        terminal.sendline("y")
        terminal.expect_exact(f"Removed {BLOCK}")
    assert on_disk(user) == set()


def test_it_can_be_declined_and_a_later_pull_fetches_it(hub, user):
    assert user("pull", "--no-drafter", TARGET).stderr.count("\n") == 2
    assert on_disk(user) == {TARGET}
    assert advice_on_drafters(user) == []
    lines = user("pull", TARGET).stderr.splitlines()
    assert (lines[1], lines[-1]) == (f"{TARGET} is up to date", f"Pulled {BLOCK}")

    assert f"{BLOCK} is the drafter that speeds up {TARGET}" in user("rm", "--yes", BLOCK).stderr
    assert advice_on_drafters(user) == [f"Fetch it with `mlxserve pull {TARGET}`"]


def test_doctor_sends_a_model_outside_the_cache_for_only_its_drafter(hub, user, tmp_path):
    folder = ("--models-dir", tmp_path / "studio")
    write(tmp_path / "studio" / TARGET, TARGET_FILES)
    assert advice_on_drafters(user, *folder) == [f"Fetch it with `mlxserve pull {BLOCK}`"]
    user("pull", BLOCK, "--trust-remote-code")
    assert "dflash.py" not in dict(hub.sent)
    assert advice_on_drafters(user, *folder) == []
    assert "was downloaded by itself" in user("rm", "--yes", TARGET, *folder).stderr
    assert on_disk(user) == {BLOCK}


def test_one_that_the_settings_name_outlives_its_model(user):
    user("pull", TARGET)
    assert "is in use" in user("rm", "--yes", TARGET, MLXSERVE_DRAFT_MODEL=BLOCK).stderr
    assert on_disk(user) == {BLOCK}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (None, "has no such model"),
        (BLOCK_FILES | {"config.json": b"{"}, "cannot run"),
        (TARGET_FILES, "is not a drafter"),
        (
            HEAD_FILES | {"config.json": config_of(model_type="qwen3_5_mtp", hidden_size=16)},
            "is for a model with a hidden size of 16",
        ),
    ],
    ids=["gone", "broken", "a model", "another shape"],
)
def test_one_that_is_of_no_use_is_not_fetched_and_fails_nothing(hub, user, files, cause):
    del hub.repositories[HEAD], hub.repositories[BLOCK]
    if files:
        hub.repositories[BLOCK] = files
    result = user("pull", TARGET)
    assert (result.returncode, on_disk(user)) == (0, {TARGET})
    assert cause in result.stderr and "without the drafter" in result.stderr


def test_a_transfer_that_fails_costs_a_warning_and_the_next_pull_resumes(hub, user):
    cached(user.cache, TARGET, TARGET_FILES)
    hub.damaged["model.safetensors"] = BLOCK_FILES["model.safetensors"][:-1] + b"!"
    result = user("pull", TARGET)
    assert result.returncode == 0 and "arrived damaged" in result.stderr
    assert user.listed() == [TARGET]
    hub.damaged.clear()
    assert user("pull", TARGET).stderr.endswith(f"Pulled {BLOCK}\n")
    user("rm", "--yes", TARGET)
    assert on_disk(user) == set()


def test_the_next_best_comes_if_the_best_is_gated_or_too_large(hub, user):
    alone = footprint(len(WEIGHTS))
    assert "--memory-limit" in user("pull", TARGET, "--memory-limit", alone).stderr
    assert on_disk(user) == {TARGET}
    hub.gated.add(BLOCK)
    hub.repositories["z-lab/Qwen3.8-27B-DFlash2"] = BLOCK_FILES
    assert "Warning" not in user("pull", TARGET, "--memory-limit", alone + 2**20).stderr
    assert on_disk(user) == {TARGET, HEAD}


HEADER = json.dumps({"mtp.w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
WITH_HEAD = {"model.safetensors": len(HEADER).to_bytes(8, "little") + HEADER + b"1234"}
INDEX = json.dumps({"weight_map": {"mtp.w": "model.safetensors"}}).encode()


@pytest.mark.parametrize(
    ("head", "is_known_early"),
    [
        ({"mtp.safetensors": WEIGHTS}, True),
        (WITH_HEAD | {"model.safetensors.index.json": INDEX}, True),
        (WITH_HEAD, False),
    ],
    ids=["in its own file", "in the index", "in the weights alone"],
)
def test_a_model_with_a_head_gets_no_second_one(hub, user, head, is_known_early):
    name = "Qwen/Qwen3.6-27B"
    hub.repositories[name] = TARGET_FILES | head
    hub.repositories["mlx-community/Qwen3.6-27B-MTP-4bit"] = HEAD_FILES
    assert ("drafter" not in user("pull", name).stderr) == is_known_early
    assert on_disk(user) == {name}


def test_settings_that_would_not_use_it_do_not_fetch_it(user):
    assert "drafter" not in user("pull", TARGET, MLXSERVE_SPECULATION="false").stderr
    assert on_disk(user) == {TARGET}
