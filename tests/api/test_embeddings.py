"""Embeddings and reranking on real weights, against Sentence Transformers' published scores."""

import numpy as np
import pytest

from tests.support.server import HELLO, Server

SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
]


@pytest.fixture(scope="module")
def server(minilm, marco, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for name, target in {"minilm": minilm, "marco": marco, "llama": models / "llama"}.items():
        (folder / name).symlink_to(target)
    config = folder / "settings.toml"
    config.write_text("[models.marco]\ntruncate_inputs = true\n")
    flags = "--models-dir", folder, "--max-inputs", 40, "--models-max", 1, "--config", config
    with Server(*flags) as running:
        yield running


def embed(server, texts, **options):
    reply = server.client.embeddings.create(model="minilm", input=texts, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def rerank(server, documents, **options):
    body = {"query": QUERY, "documents": documents} | options
    return server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]


def test_the_published_similarities_alone_and_in_a_padded_batch(server):
    alone = [embed(server, sentence, encoding_format="float")[0] for sentence in SENTENCES]
    padded = embed(
        server, ["One sentence that is a little longer, too.", *SENTENCES], encoding_format="float"
    )
    for first, second, third in (alone, padded[1:]):
        assert [first @ second, first @ third, second @ third] == pytest.approx(
            [0.6660, 0.1046, 0.1411], abs=1e-4
        )


def test_the_published_relevance_alone_and_in_a_padded_batch(server):
    alone = [rerank(server, [passage])[0] for passage in PASSAGES]
    longer = [passage + " It is big." for passage in PASSAGES]
    padded = sorted(rerank(server, PASSAGES + longer), key=lambda result: result["index"])
    for results in (alone, padded[:2]):
        scores = [result["relevance_score"] for result in results]
        assert scores == pytest.approx([-4.320078, 8.607138], abs=1e-3)


@pytest.mark.parametrize("model", ["marco", "minilm"])
def test_the_best_come_first_with_their_text(server, model):
    documents = [PASSAGES[0], {"text": PASSAGES[1]}]
    (best,) = rerank(server, documents, model=model, top_n=1, return_documents=True)
    assert (best["index"], best["document"]) == (1, {"text": PASSAGES[1]})


def test_base64_token_ids_and_dimensions_are_the_same_vector(server):
    (whole,) = embed(server, SENTENCES[0], encoding_format="float")
    body = {"model": "minilm", "content": SENTENCES[0], "add_special": True}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    # With no format named, the official client asks for base64, which its own types do not allow.
    lenient = server.client.with_options()
    lenient._strict_response_validation = False
    reply = lenient.embeddings.create(model="minilm", input=[tokens], dimensions=64)
    assert reply.data[0].embedding == pytest.approx(
        whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6
    )
    assert reply.usage.prompt_tokens == len(tokens) == 8


def test_input_past_the_length_is_named_or_truncated(server):
    long = "word " * 300
    response = server.http.post("/v1/embeddings", json={"input": ["a", long]})
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert "`input[1]` has 302 tokens, and the limit is 256" in response.text
    for options, words in (({"truncate": True}, 254), ({"truncate_prompt_tokens": 10}, 8)):
        cut = embed(server, long, encoding_format="float", extra_body=options)
        assert cut == pytest.approx(embed(server, "word " * words, encoding_format="float"))
    # This model's settings ask for it.
    assert rerank(server, [long * 2]) == rerank(server, [long * 3], truncate=True)


def test_teis_and_coheres_shapes_score_from_0_to_1(server):
    def post(path, **body):
        return server.http.post(path, json={"query": QUERY} | body).raise_for_status().json()

    logit = rerank(server, PASSAGES)[1]["relevance_score"]
    share = pytest.approx(1 / (1 + np.exp(-logit)))
    worst = {"index": 0, "score": share, "text": PASSAGES[0]}
    assert post("/rerank", texts=PASSAGES, return_text=True)[1] == worst
    assert post("/rerank", texts=PASSAGES, raw_scores=True)[1] == {"index": 0, "score": logit}
    cohere = post("/v2/rerank", documents=PASSAGES)
    assert cohere["results"][1] == {"index": 0, "relevance_score": share}
    cut = post("/v2/rerank", documents=PASSAGES[1:], max_tokens_per_doc=4)
    assert cut["results"] == post("/v2/rerank", documents=["Berlin had a population"])["results"]
    assert cut["meta"]["tokens"]["input_tokens"] == 7 + 4 + 3


def test_llama_servers_shape(server):
    (item,) = server.http.post("/embedding", json={"content": "A cat"}).json()
    assert item == {
        "index": 0,
        "embedding": embed(server, "A cat", encoding_format="float").tolist(),
    }


def test_any_slice_of_a_models_own_token_ids_is_taken(server):
    text = "Unbelievably, 🙂 Zoë's naïve tokenizer (v2.10) didn't mangle 日本語 or co-operate..."
    body = {"model": "minilm", "content": text, "add_special": True}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    slices = [tokens[start : start + 6] for start in range(len(tokens))]
    assert len(embed(server, [tokens[1:-1], *slices], encoding_format="float")) == len(tokens) + 1


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "`input` is empty"),
        ("/v1/embeddings", {"input": [1, "a"]}, "mixes token ids"),
        ("/v1/embeddings", {"input": [100_000]}, "run from 0 to 30521"),
        ("/v1/embeddings", {"input": [[100_000]]}, "check_embedding_ctx_length"),
        # "The weather is lovely today.", as LangChain sends it.
        ("/embeddings", {"input": [[791, 9282, 374, 17104, 3432, 13]]}, "ctx_length=False"),
        ("/v1/embeddings", {"input": ["a"] * 41}, "--max-inputs is 40"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "this model has 384"),
        ("/v1/embeddings", {"input": "a", "model": "marco"}, "use /v1/rerank"),
        ("/v1/embeddings", {"input": "a", "model": "llama"}, "is a chat model"),
        ("/rerank", {"query": "a", "documents": []}, "`documents` is empty"),
        (
            "/rerank",
            {"query": "a", "documents": ["a " * 600], "truncate": False},
            "604 tokens with the query",
        ),
        ("/rerank", {"query": "a"}, "`documents` is required"),
        ("/rerank", {"query": "a", "documents": ["a"], "instruction": "b"}, "`instruction`"),
        ("/v1/chat/completions", {"model": "minilm", "messages": HELLO}, "use /v1/embeddings"),
    ],
)
def test_bad_input(server, path, body, words):
    response = server.http.post(path, json=body)
    assert (response.status_code, words in response.text) == (400, True), response.text


def test_encoders_are_probed_and_take_no_chat_models_slot(server):
    for name in ("minilm", "marco", "llama"):
        assert server.http.get(f"/health?probe=1&model={name}").json()["probed"] == [name]
    assert set(server.states().values()) == {"loaded"}
    assert server.models()["minilm"]["context_length"] == 256
