"""Each family in a padded batch, against its library's forward pass on one input alone."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from transformers import AutoConfig

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError
from tests.support import checkpoints, reference
from tests.support.embedding import Driver
from tests.support.encoders import END, build, hidden, tokens, unit

TEXTS = ["a long text, of many more tokens than the others", "short", "", "shorts", "<|im_end|>"]


@pytest.mark.parametrize(
    ("family", "pooling", "pool"),
    [
        ("bert", "mean_tokens", lambda rows: rows.mean(0)),
        ("bert", "max_tokens", lambda rows: rows.max(0)),
        ("xlm-roberta", "cls_token", lambda rows: rows[0]),
        ("modernbert", "cls_token", lambda rows: rows[0]),
        ("qwen3", "lasttoken", lambda rows: rows[-1]),
    ],
)
def test_pooling_follows_the_checkpoint(tmp_path, family, pooling, pool):
    model = build(tmp_path / "m", family, pooling=pooling)
    expected = [unit(pool(hidden(model, tokens(text)))) for text in TEXTS]
    np.testing.assert_allclose(Driver(tmp_path / "m").encode(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["modernbert", "qwen3"])
def test_a_config_that_transformers_has_saved_again_gives_the_same_vectors(tmp_path, family):
    folder = tmp_path / "m"
    build(folder, family)
    before = Driver(folder).encode(TEXTS)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert not any("rope_theta" in key for key in json.loads((folder / "config.json").read_text()))
    np.testing.assert_allclose(Driver(folder).encode(TEXTS), before, atol=1e-5)


def test_modernbert_has_the_activations_that_it_names(tmp_path):
    model, file = build(tmp_path / "m", "modernbert", True, act=nn.SiLU), tmp_path / "m/config.json"
    checkpoints.write_json(file, hidden_activation="silu", classifier_activation="silu")
    expected = mx.sigmoid(model(mx.array([[*tokens("why"), *b"so", END]])).logits).item()
    assert Driver(file.parent).encode(["so"], query="why") == pytest.approx(expected, abs=1e-5)
    checkpoints.write_json(file, hidden_activation="mish")
    with pytest.raises(ServeError, match="`hidden_activation` is 'mish'"):
        Driver(file.parent)


def test_a_checkpoint_that_does_not_normalise_is_left_so(tmp_path):
    whole = hidden(build(tmp_path / "m", "bert", stages=["Pooling"]), tokens("a")).mean(0)
    driver = Driver(tmp_path / "m")
    np.testing.assert_allclose(driver.encode(["a"], dimensions=8)[0], whole[:8], atol=1e-5)
    np.testing.assert_allclose(driver.encode(["a"], normalize=True)[0], unit(whole), atol=1e-5)


def test_a_conversion_without_its_files_is_known_by_name_and_read_in_chunks(tmp_path):
    folder = tmp_path / "Qwen3-Embedding-4bit"
    model, text = build(folder, "qwen3", stages=()), "".join(map(str, range(900)))
    expected = unit(hidden(model, tokens(text))[-1])
    np.testing.assert_allclose(Driver(folder).encode([text])[0], expected, atol=1e-4)
    first = unit(hidden(model, tokens("a"))[0])
    np.testing.assert_allclose(Driver(folder, pooling="cls").encode(["a"])[0], first, atol=1e-5)


@pytest.mark.parametrize(
    ("place", "is_first_token"),
    [
        ("bge-m3-mlx-fp16", True),
        ("models--mlx-community--snowflake-arctic-embed-l-v2.0-4bit/snapshots/0a1b", True),
        ("bge/all-MiniLM-L6-v2-4bit", False),
    ],
)
def test_an_encoder_that_lost_its_pooling_file_is_pooled_as_trained(
    tmp_path, place, is_first_token
):
    folder = tmp_path / place
    folder.parent.mkdir(parents=True, exist_ok=True)
    rows = hidden(build(folder, "bert"), tokens("a few words"))
    (folder / "1_Pooling/config.json").unlink()
    expected = unit(rows[0] if is_first_token else rows.mean(0))
    np.testing.assert_allclose(Driver(folder).encode(["a few words"])[0], expected, atol=1e-5)


def test_the_checkpoints_prompts_are_prepended(tmp_path):
    build(tmp_path / "m", "bert")
    st_config = {"prompts": {"query": "q: ", "passage": "p: "}, "default_prompt_name": "passage"}
    checkpoints.write_json(tmp_path / "m" / "config_sentence_transformers.json", **st_config)
    driver = Driver(tmp_path / "m")
    query, passage = driver.encode([tokens("q: a"), tokens("p: b")])
    np.testing.assert_allclose(driver.encode(["a"], prompt_name="query")[0], query, atol=1e-5)
    np.testing.assert_allclose(driver.encode(["b"])[0], passage, atol=1e-5)
    assert driver.encode(["b"], query="a")[0, 0] == pytest.approx(query @ passage, abs=1e-5)
    with pytest.raises(ServeError, match="has query, passage"):
        driver.encode(["a"], prompt_name="other")


@pytest.mark.parametrize(("family", "length"), [("bert", 130), ("xlm-roberta", 128)])
def test_truncation_keeps_the_end_token_and_fills_every_position(tmp_path, family, length):
    model = build(tmp_path / "m", family)
    expected = unit(hidden(model, tokens("x" * (length - 2))).mean(0))
    driver = Driver(tmp_path / "m")
    vectors = driver.encode(["x" * 99_999, tokens("x" * 200)], truncate=True)
    np.testing.assert_allclose(vectors, [expected, expected], atol=1e-5)
    with pytest.raises(ServeError, match="too few for its special tokens"):
        driver.encode(["x"], truncate=True, max_tokens=1)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_a_classifier_ranks(tmp_path, family):
    model = build(tmp_path / "m", family, ranks=True)

    def score(text):
        ids = mx.array([[*tokens("why"), *text.encode(), END]])
        types = (mx.arange(ids.size)[None] > 4).astype(mx.int32) * (family == "bert")
        return mx.sigmoid(model(ids, token_type_ids=types).logits).item()

    scores = Driver(tmp_path / "m").encode(TEXTS, query="why")[:, 0]
    np.testing.assert_allclose(scores, list(map(score, TEXTS)), atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_ranks_by_its_odds_of_yes(tmp_path, tied):
    folder = tmp_path / "Qwen3-Reranker"
    config = checkpoints.FAMILIES["qwen3"] | {"vocab_size": 270, "tie_word_embeddings": tied}
    checkpoints.save(folder, config, checkpoints.random_weights(config), pieces=[b"yes", b"no"])
    driver = Driver(folder, context_length=400)
    driver.start(0, inputs=["x" * 500, "<|im_end|>", "<|im_end|>!"], query="why", truncate=True)
    rows = [row.tokens for _, row in sorted(driver.task._jobs[0].waiting)]
    odds = [reference.logprobs(folder, row, [0])[0] for row in rows]
    expected = [1 / (1 + np.exp(row[257] - row[256])) for row in odds]
    np.testing.assert_allclose(driver.finish(0)[:, 0], expected, atol=1e-4)
    text = driver.task.query(wire.Detokenize(rows[0])).text
    assert len(rows[0]) == 400
    assert "\n<Query>: why\n<Document>: xxx" in text
    assert text.endswith("xxx<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert rows[1].count(260) == rows[0].count(260) == 2


def test_small_requests_overtake_a_large_one_which_can_be_cancelled(tmp_path):
    model = build(tmp_path / "m", "bert")
    driver = Driver(tmp_path / "m")
    driver.start(1, inputs=["x" * 100] * 100)
    driver.start(2, inputs=["one"])
    driver.start(3, inputs=["three"])
    for channel, text in ((3, "three"), (2, "one")):
        expected = unit(hidden(model, tokens(text)).mean(0))
        np.testing.assert_allclose(driver.finish(channel)[0], expected, atol=1e-5)
    assert driver.task.busy
    driver.task.cancel(1)
    assert not driver.task.busy


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("modules.json", [{"type": "models.Dense"}], "Dense stage is not supported"),
        ("modules.json", {"a": 1}, "modules.json: cannot be read"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, r"mean\+max.*--pooling"),
        ("config.json", {"model_type": "t5"}, "'t5', and only bert"),
        ("config.json", {"model_type": "qwen3", "is_causal": False}, "reads both ways"),
        (
            "config.json",
            {"model_type": "bert", "architectures": "ForSequenceClassification", "num_labels": 3},
            "3 labels",
        ),
    ],
)
def test_a_checkpoint_whose_results_we_cannot_reproduce_is_refused(tmp_path, file, content, words):
    build(tmp_path / "m", "bert")
    (tmp_path / "m" / file).write_text(json.dumps(content))
    with pytest.raises(ServeError, match=words):
        Driver(tmp_path / "m")
