"""EmbeddingGemma, and Qwen3-VL's embedder and reranker, against mlx-vlm's own modules."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_vlm.models import gemma3_embedding
from mlx_vlm.utils import load_model
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoTokenizer

from mlxserve.protocol.errors import ServeError
from tests.support import checkpoints
from tests.support.embedding import Driver
from tests.support.encoders import unit

GEMMA = checkpoints.COMMON | {
    "model_type": "gemma3_text",
    "use_bidirectional_attention": True,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_theta": 500,
    "rope_local_base_freq": 40,
    "query_pre_attn_scalar": 16,
}
TEXTS = ["a text that is longer than the window", "a text as long as that one is, or so", "short"]
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


def build_gemma(folder, converted):
    """Write it as Google publishes it, or as a conversion that keeps only the one weight file."""
    mx.random.seed(0)
    own = {"sliding_window_pattern": 2, "rope_global_base_freq": 500}
    model = gemma3_embedding.Model(gemma3_embedding.ModelConfig.from_dict(GEMMA | own))
    model.update(tree_map(checkpoints.doubled, model.parameters()))
    checkpoints.save(
        folder, GEMMA, dict(tree_flatten((model if converted else model.model).parameters()))
    )
    if not converted:
        stages = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "4_Normalize"}
        listed = [{"type": f"models.{name}", "path": path} for name, path in stages.items()]
        for number, dense in enumerate(model.dense, start=2):
            (stage := folder / f"{number}_Dense").mkdir()
            mx.save_safetensors(str(stage / "model.safetensors"), {"linear.weight": dense.weight})
            checkpoints.write_json(stage / "config.json", activation_function="nn.Identity")
            listed.insert(number, {"type": "models.Dense", "path": stage.name})
        (folder / "modules.json").write_text(json.dumps(listed))
    return model


def gemma_vector(model, text):
    """Layer by layer. As in transformers, a sliding layer sees half its window on each side."""
    tokens, (sliding, full) = mx.array([list(text.encode())]), model.layers
    positions = np.arange(tokens.size)
    near = mx.array(np.abs(np.subtract.outer(positions, positions)) <= 8)
    hidden = model.model.norm(full(sliding(model.model.embed_tokens(tokens) * 8, near)))
    return unit(np.array(model.dense[1](model.dense[0](hidden[0].mean(0)))))


@pytest.mark.parametrize("converted", [False, True])
def test_embeddinggemma_reads_both_ways_within_its_windows(tmp_path, converted):
    model = build_gemma(tmp_path / "m", converted)
    if converted:
        AutoConfig.from_pretrained(tmp_path / "m").save_pretrained(tmp_path / "m")
    vectors = Driver(tmp_path / "m").encode(TEXTS)
    np.testing.assert_allclose(vectors, [gemma_vector(model, text) for text in TEXTS], atol=1e-5)
    np.testing.assert_allclose(
        vectors[2], model(mx.array([list(b"short")])).text_embeds[0], atol=1e-5
    )


def test_a_dense_stage_with_an_activation_is_refused(tmp_path):
    build_gemma(tmp_path / "m", converted=False)
    checkpoints.write_json(tmp_path / "m/2_Dense/config.json", activation_function="nn.Tanh")
    with pytest.raises(ServeError, match=r"2_Dense/config\.json: .* an activation"):
        Driver(tmp_path / "m")


def chat_tokens(folder, system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return mx.array([tokenizer.encode(text)])


def test_qwen3_vl_embeds_a_chat_whose_system_message_is_the_prompt(tmp_path, models):
    folder = checkpoints.copy(models / "qwen3-vl", tmp_path / "Qwen3-VL-Embedding")
    trunk = load_model(models / "qwen3-vl").language_model.model
    weights = mx.load(str(models / "qwen3-vl/model.safetensors"))
    del weights["language_model.lm_head.weight"]
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = "<|endoftext|>", checkpoints.TOKEN["<|endoftext|>"]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end[0]}", None, [end])
    tokenizer.save(str(folder / "tokenizer.json"))
    checkpoints.write_json(folder / "config_sentence_transformers.json", prompts={"query": "Find."})

    def expected(system, text):
        tokens = chat_tokens(folder, system, text)
        assert tokens[0, -1] == end[1]
        positions = mx.broadcast_to(mx.arange(tokens.size), (3, *tokens.shape))
        return unit(np.array(trunk(tokens, position_ids=positions)[0, -1]))

    driver, default = Driver(folder), "Represent the user's input."
    vectors = [expected(default, text) for text in TEXTS]
    np.testing.assert_allclose(driver.encode(TEXTS), vectors, atol=1e-4)
    query = driver.encode(["{why}"], prompt_name="query")[0]
    np.testing.assert_allclose(query, expected("Find.", "{why}"), atol=1e-4)
    cut = driver.encode(
        ["x" * 200], truncate=True, max_tokens=chat_tokens(folder, default, "xx").size
    )
    np.testing.assert_allclose(cut[0], expected(default, "xx"), atol=1e-4)


def test_qwen3_vl_ranks_by_its_odds_of_yes(tmp_path, models):
    source, folder = models / "qwen3-vl", tmp_path / "Qwen3-VL-Reranker"
    config, weights = (
        (source / "config.json").read_text(),
        mx.load(str(source / "model.safetensors")),
    )
    checkpoints.save(
        folder, json.loads(config), weights, checkpoints.SPECIALS, pieces=[b"yes", b"no"]
    )
    model = load_model(folder).language_model

    def expected(text):
        tokens = chat_tokens(folder, JUDGE, f"<Instruct>: Rank.<Query>:why\n<Document>:{text}")
        positions = mx.broadcast_to(mx.arange(tokens.size), (3, *tokens.shape))
        logits = model(tokens, position_ids=positions).logits[0, -1]
        return mx.sigmoid(logits[256] - logits[257]).item()

    scores = Driver(folder).encode(TEXTS, query="why", instruction="Rank.")[:, 0]
    np.testing.assert_allclose(scores, list(map(expected, TEXTS)), atol=1e-4)
