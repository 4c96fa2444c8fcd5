"""The prompts that a model writes, and a head's training on made-up hidden states."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxserve.engine.spec_decode.mtp import run_head
from mlxserve.models.embeddings import Embeddings
from mlxserve.protocol import wire
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import Device
from mlxserve.worker.jobs.distill import head
from mlxserve.worker.jobs.distill.answers import Answers, PromptWriter
from mlxserve.worker.jobs.distill.corpus import Corpus, Tokens
from mlxserve.worker.jobs.distill.whitening import WhitenedLinear, measure_whitening
from mlxserve.worker.tasks.generate.task import GenerateTask
from tests.support.drafters import uncompiled
from tests.support.engine import text_model

VOCABULARY, USED = 256, 32


@pytest.fixture(autouse=True)
def seeded_and_uncompiled():
    mx.random.seed(0)
    with uncompiled():
        yield


class TestPromptsThatTheModelWrites:
    @pytest.fixture
    def task(self, models):
        settings = Settings(memory_limit=2**31, max_batch=1, disk_cache_size=0)
        task = GenerateTask(wire.Open(str(models / "llama"), settings), Device(mx))
        task.load()
        return task

    def test_one_is_a_users_turn_without_the_template(self, task):
        writer, tokenizer = PromptWriter(task), task.inputs.tokenizer
        sequence = writer.begin(seed=0)
        assert tokenizer.decode(sequence.tokens) == "<|im_start|>user\n"
        sequence.tokens += tokenizer.encode("Why?<|im_end|>")
        writer.collect(sequence)
        assert [prompt.text for prompt in writer.written] == ["Why?"]

    def test_each_is_answered_next(self, task):
        class OnlyTheModels:
            def make(self, number):
                return None

        answers, texts = Answers(task, OnlyTheModels(), first=0), []
        while len(texts) < 2:
            texts += [
                task.inputs.tokenizer.decode(own.following.tolist()) for own in answers.step()
            ]
        assert ["<|im_start|>assistant" in text for text in texts] == [False, True]


def test_whitening_evens_out_the_inputs_and_folds_into_a_plain_layer():
    # One part lies mostly along one direction, and the other has no variance in half of its own.
    lopsided = mx.random.normal((4000, 8)) + 3 * mx.random.normal((4000, 1))
    flat = mx.random.normal((4000, 8)) * (mx.arange(8) < 4)
    samples = zip(mx.split(lopsided, 4), mx.split(flat, 4), strict=True)
    layer = WhitenedLinear(nn.Linear(16, 4, bias=False), measure_whitening(map(list, samples)))

    def spread(rows):
        variances = mx.linalg.eigvalsh(rows.T @ rows, stream=mx.cpu)
        return (variances.max() / variances.min()).item()

    assert spread(lopsided) > 60 and spread(lopsided @ layer.whitening[0]) < 5
    assert mx.square(flat @ layer.whitening[1]).mean().item() == pytest.approx(1, abs=0.01)
    assert list(layer.trainable_parameters()) == ["weight"]
    unseen = mx.random.normal((5, 16))
    assert mx.allclose(layer.folded()(unseen), layer(unseen), atol=1e-4)


def test_a_head_that_was_interrupted_is_stored_with_what_it_learnt(models, tmp_path):
    """Each state follows from the token before it, and has one huge component, as real ones do."""
    target = Embeddings(text_model(models / "llama").language_model, VOCABULARY)
    states = mx.random.normal((USED, target.width)) + 50 * (mx.arange(target.width) == 0)
    following = mx.random.randint(0, USED, (2048,)).astype(mx.uint32)
    hidden = states[mx.roll(following, 1)].astype(mx.bfloat16)
    corpus = Corpus(tmp_path)
    corpus.add([Tokens(hidden, following, mx.zeros(len(following), mx.uint32))])

    def trainer(seed, checkpoint=None):
        batches = corpus.batches(1, 32, seed)
        config = head.head_config(target, target.width)
        return head.HeadTrainer(
            config, target, list(range(VOCABULARY)), batches, checkpoint
        ), batches

    def right(module):
        """The share of its predictions that point most nearly at the state that does follow."""
        inputs = target.embed(following[None, :64]), hidden[None, :64].astype(mx.float32)
        predicted = run_head(module, *inputs, mx.arange(64)[None], "causal", [None])[0]
        nearest = (predicted[:, 1:] @ states[:, 1:].T).argmax(axis=-1)
        return (nearest == following[:64]).mean().item()

    first, batches = trainer(seed=1)
    assert right(first.module) < 0.3
    for step in range(60):
        first.step(next(batches), step / 60)
    resumed, _ = trainer(seed=2, checkpoint=first.state())
    resumed.finish(quantized=False)
    stored = head.Model(head.ModelConfig.from_dict(head.head_config(target, target.width)))
    assert right(stored.load_weights(list(resumed.weights().items()))) > 0.9
