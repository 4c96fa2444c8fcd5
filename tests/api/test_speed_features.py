"""Speculative decoding, the disk cache and KV quantization, through the installed command."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from tests.support import checkpoints, drafters
from tests.support.media import RED, asking, picture
from tests.support.server import Server, eventually, mlxserve

DOCUMENT = "The river runs under the bridge, and past the market. " * 5
LIST = {"type": "array", "items": {"const": "again"}, "minItems": 30, "maxItems": 30}


def test_every_feature_in_one_batch_and_after_a_restart(models, tmp_path):
    messages = asking(picture(Image.new("RGB", (64, 64), RED)), DOCUMENT)
    requests = [
        {"seed": 7, "json_schema": LIST},
        {"seed": 8, "json_schema": LIST, "top_p": 0.9, "presence_penalty": 0.5},
        {"seed": 9, "guided_regex": "(abc){40}STOP(abc){9}", "stop": "STOP"},
    ]
    flags = ["-m", models / "qwen3.5-vl", "--kv-bits", 8]
    disk = ["--cache-dir", tmp_path, "--disk-cache-size", "100MB"]

    def ask(server, options):
        return server.chat("any", messages, max_tokens=2000, **options)

    with Server(*flags, *disk, "--no-speculation") as first:
        alone = [ask(first, request) for request in requests]
        assert str(tmp_path / "prompts") in first.log
    assert not any(reply.timings["draft_n"] for reply in alone)
    with Server(*flags, *disk) as second, ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda request: ask(second, request), requests))
    for before, after in zip(alone, together, strict=True):
        assert after.choices == before.choices
        assert after.usage.completion_tokens == before.usage.completion_tokens
        assert after.timings["cache_n"] > len(DOCUMENT)
    assert any(reply.timings["draft_n_accepted"] for reply in together)
    assert json.loads(together[0].choices[0].message.content) == ["again"] * 30


def test_two_servers_share_a_folder_which_the_command_shows_and_empties(models, tmp_path):
    disk = ["--cache-dir", tmp_path, "--disk-cache-size", "100MB"]
    with Server("-m", models / "llama", *disk) as one, Server("-m", models / "llama", *disk) as two:
        first = one.complete("any", DOCUMENT, max_tokens=4, seed=1)
        eventually(lambda: list(tmp_path.glob("prompts/*/*.span")))
        second = two.complete("any", DOCUMENT, max_tokens=4, seed=1)
        assert (second.timings["prompt_n"], second.choices) == (1, first.choices)
        assert (
            two.complete("any", DOCUMENT, max_tokens=1, cache_salt="mine").timings["cache_n"] == 0
        )
        eventually(lambda: "files: 2, for 1 model" in mlxserve("cache", "info", *disk).stdout)
        assert "Removed 2 file(s)" in mlxserve("cache", "clear", *disk).stdout
        assert one.complete("any", DOCUMENT * 2, max_tokens=1).choices


def test_a_draft_model_is_named_as_any_model_is(models):
    question = [
        "-m",
        "llama",
        "--models-dir",
        models,
        "-p",
        "Hello",
        "--seed",
        1,
        "-n",
        60,
        "--json",
    ]
    drafted = json.loads(mlxserve("run", *question, "--draft-model", "llama").stdout)
    assert drafted["timings"]["draft_n_accepted"] > 0
    missing = mlxserve("run", *question, "--draft-model", "lama")
    assert missing.returncode == 1 and "--draft-model: no model 'lama'" in missing.stderr


def test_tokens_that_a_schema_forces_are_drafts(server):
    keys = ["quick", "brown", "waxy", "jumps", "over", "glad"]
    properties = {key: {"type": "boolean"} for key in keys}
    schema = {"properties": properties, "required": keys, "additionalProperties": False}
    # No pair of letters comes twice, so only the grammar knows the keys.
    options = {"json_schema": schema | {"type": "object"}, "max_tokens": 400, "temperature": 0}
    answers = set()
    # A busy machine can make drafts look too slow, until they are measured again.
    for turn in range(300):
        # With a new salt, no reply is drafted from an earlier one.
        reply = server.chat("llama", **options, cache_salt=f"forced {turn}")
        answers.add(reply.choices[0].message.content)
        if turn and reply.timings["draft_n_accepted"] > len("".join(keys)):
            break
    assert reply.timings["draft_n_accepted"] > len("".join(keys))
    (answer,) = answers
    assert list(json.loads(answer)) == keys


def test_drafters_are_found_refused_or_done_without(tmp_path):
    folder = tmp_path / "models"
    plain, _ = drafters.build(folder, "mtp")
    head = drafters.module_for(drafters.DRAFTERS["mtp"][1])
    for name in ("headed", "broken"):
        drafters.embed_head(checkpoints.copy(plain, folder / name), head, "mtp.safetensors", "mtp.")
        head.pop("fc", None)
    checkpoints.copy(plain, folder / "mismatched")
    wide = checkpoints.copy(folder / "mtp", folder / "wide", text_config={"hidden_size": 96})
    (settings := tmp_path / "settings.toml").write_text(
        f'[models.mismatched]\ndraft_model = "{wide}"\n'
    )
    with Server("--models-dir", folder, MLXSERVE_CONFIG=settings) as server:
        headed, broken = (
            server.chat(name, max_tokens=20, seed=1).choices for name in ("headed", "broken")
        )
        listed = server.models()
        assert headed == broken and listed["headed"]["worker"]["drafted_tokens"]
        assert listed["broken"]["drafter"] is None and "runs without its drafter" in server.log
        with pytest.raises(openai.APIStatusError, match=r"size of 96.*size of 64"):
            server.chat("mismatched")
