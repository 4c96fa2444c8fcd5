"""The commands and the worker give one verdict on a checkpoint."""

import json
import zipfile

import openai
import pytest
from mlx_lm.utils import MODEL_REMAPPING as LM_REMAPPING
from mlx_vlm.utils import MODEL_REMAPPING as VLM_REMAPPING

from mlxserve.hub.catalog.catalog import scan
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.libraries import has_model_type
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol.errors import ServeError
from tests.support.hub import WEIGHTS, User, assert_fails, cached, changed, write
from tests.support.server import Server


def config(**fields):
    return {"config.json": json.dumps({"model_type": "llama"} | fields).encode()}


# For each model: its changed files, and the fault that they cause.
BROKEN = {
    "truncated": ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors: is truncated"),
    "lfs": ({"model.safetensors": b"version https://git-lfs"}, "`git lfs pull`"),
    "npz": ({"model.safetensors": None, "weights.npz": b"PK\3\4"}, "weights.npz: is truncated"),
    "untyped": (config(model_type=None), "has no `model_type`"),
    "quantization": (config(quantization="4bit"), "`quantization` is not a JSON object"),
    "sampling": ({"generation_config.json": b'{"top_k": "many"}'}, "generation_config.json: "),
    "sentence": ({"config_sentence_transformers.json": b"{"}, "transformers.json: is not valid"),
    "twice": ({"model_old.safetensors": WEIGHTS}, "model_old.safetensors belong to two sets"),
    "wordless": ({"tokenizer.json": None}, "tokenizer.json: is missing"),
    "half-words": ({"tokenizer.json": b'{"model": {"vo'}, "tokenizer.json: is not valid"),
    "deaf": (
        config(model_type="whisper", n_vocab=51866) | {"tokenizer.json": None},
        "whisper-large-v3",
    ),
}
UNSUPPORTED = {
    "unknown": (config(model_type="next_month"), "'next_month', which is no chat model"),
    "sentences": (config(model_type="next_month") | {"modules.json": b"[]"}, "can embed or rank"),
    "detector": (config(model_type="yolo11"), "'yolo11', which is no chat model"),
    "captioner": (config(model_type="florence2"), "an encoder-decoder"),
    "denoiser": (config(model_type="diffusion_gemma"), "diffusion model"),
    "seven": (config(quantization={"bits": 7, "group_size": 64}), "quantized to 7 bits"),
    "nf4": (config(quantization_config={"quant_method": "bitsandbytes"}), "with bitsandbytes"),
    "painter": ({"config.json": None, "model_index.json": b"{}"}, "diffusion model"),
}
DRAFTERS = {
    "head": config(model_type="qwen3_5_mtp"),
    "assistant": config(model_type="gemma4_assistant"),
    "dflash": config(model_type="qwen3", dflash_config={"target_layer_ids": [1]}),
    "eagle": config(model_type=None, speculators_model_type="eagle3"),
}


def checkpoint(folder, changes):
    return write(folder, changed(changes))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server of every kind of checkpoint, and a user with the same folder and settings."""
    home = tmp_path_factory.mktemp("verdicts")
    folder = home / "models"
    write(folder / "healthy")
    for name, (changes, _) in (BROKEN | UNSUPPORTED).items():
        checkpoint(folder / name, changes)
    for name, changes in DRAFTERS.items():
        cached(folder, f"org/{name}", changed(changes | {"tokenizer.json": None}))
    checkpoint(folder / "Qwen3-Embedding-Tutor", config(model_type="qwen3"))
    checkpoint(folder / "marked", {"modules.json": b"[]"})
    sections = '[models.qwen3-embedding-tutor]\ntask = "chat"\n[models.marked]\ntask = "chat"'
    (home / "settings.toml").write_text(sections)
    variables = {"MLXSERVE_MODELS_DIR": folder, "MLXSERVE_CONFIG": home / "settings.toml"}
    with Server(**variables) as server:
        server.folder, server.user = folder, User(home, **variables)
        yield server


def test_the_server_list_show_doctor_and_the_worker_give_one_verdict(served):
    user, listed = served.user, served.models()
    problems = {name: model["problem"] for name, model in listed.items() if model["problem"]}
    assert problems.keys() == BROKEN.keys() | UNSUPPORTED.keys()
    for name, (_, cause) in BROKEN.items():
        with pytest.raises(ServeError, match=cause) as raised:
            inspect(served.folder / name, trust_remote_code=False)
        assert problems[name] == {"kind": "broken", "message": raised.value.message}
    for name, (_, cause) in UNSUPPORTED.items():
        assert problems[name]["kind"] == "unsupported" and cause in problems[name]["message"]

    for model in user.json("list"):
        for key in ("task", "problem", "memory_bytes"):
            assert model[key] == listed[model["id"]][key]
    rows = {line.split()[0]: line for line in user("list").stdout.splitlines()}
    assert {name for name, row in rows.items() if row.split()[2] == "broken"} == BROKEN.keys()
    assert rows["unknown"].endswith(problems["unknown"]["message"])
    found = {found["detail"] for found in user.json("doctor") if found["status"] == "problem"}
    assert found == {f"{name}: {problem['message']}" for name, problem in problems.items()}
    assert problems["lfs"]["message"] in user("show", "lfs").stdout


def test_a_model_that_cannot_run_is_refused_with_no_worker(served):
    for name, (_, cause) in UNSUPPORTED.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            served.chat(name)
        assert cause in served.http.post("/models/load", json={"model": name}).text
        assert served.models()[name]["status"] == {"value": "unloaded"}


def test_no_error_gives_a_client_a_path(served):
    replies = [served.http.get("/models"), served.http.post("/api/show", json={"model": "lfs"})]
    for name in ("truncated", "healthy", "absent"):
        replies.append(served.http.post("/models/load", json={"model": name}))
        assert replies[-1].is_error
    assert "truncated/model.safetensors: is truncated" in replies[2].text
    assert not [reply.text for reply in replies if str(served.folder) in reply.text]


def test_a_drafter_is_listed_as_one_and_answers_nothing(served):
    for name in DRAFTERS:
        assert served.models()[f"org/{name}"]["task"] == "drafter"
        with pytest.raises(openai.BadRequestError, match=r"is a drafter.*--draft-model"):
            served.chat(name)
    assert_fails(served.user("run", "dflash", "Hi"), "is a drafter")


def test_the_task_setting_overrides_a_guess(served):
    for name in ("Qwen3-Embedding-Tutor", "marked"):
        assert Entry.at(name, served.folder / name).task == "embedding"
        assert served.models()[name]["task"] == "chat"


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("Qwen3-Embedded-Tutor", "chat"),
        ("embed-org/Qwen3-4B", "chat"),
        ("Qwen3-Embedding-0.6B-4bit", "embedding"),
        ("qwen3_embed_4b", "embedding"),
        ("Qwen3-Reranker-0.6B", "rerank"),
    ],
)
def test_what_a_name_says_of_the_task(tmp_path, name, task):
    assert Entry.at(name, checkpoint(tmp_path, config(model_type="qwen3"))).task == task


def test_the_families_read_from_the_libraries_files_are_those_that_they_import():
    for library, remapping in {"mlx_lm": LM_REMAPPING, "mlx_vlm": VLM_REMAPPING}.items():
        assert all(has_model_type(library, name) for name in [*remapping, *remapping.values()])
    assert has_model_type("mlx_vlm", "qwen3_5_text")
    assert not has_model_type("mlx_lm", "qwen3_5_text")


def test_a_tokenizer_in_the_checkpoints_own_code_needs_trust_and_is_not_missing(tmp_path):
    own_code = {"tokenizer.json": None, "tokenizer_config.json": b'{"auto_map": {"A": "own.T"}}'}
    checkpoint(tmp_path / "models" / "coded", own_code)
    user = User(tmp_path, MLXSERVE_MODELS_DIR=tmp_path / "models")

    def findings(**variables):
        return [found for found in user.json("doctor", **variables) if found["check"] == "model"]

    (finding,) = findings()
    assert finding["status"] == "warning" and "--trust-remote-code" in finding["advice"]
    assert findings(MLXSERVE_TRUST_REMOTE_CODE=1) == []


def test_the_catalog_and_the_worker_agree_on_a_family_that_is_inferred(tmp_path):
    write(tmp_path, {"config.json": b'{"n_audio_state": 384}', "tokenizer.json": b"{}"})
    with zipfile.ZipFile(tmp_path / "weights.npz", "w") as archive:
        archive.writestr("w.npy", b"1234")
    (entry,) = scan([tmp_path]).entries
    assert entry.checkpoint.family == inspect(tmp_path, False).config["model_type"] == "whisper"
