"""MPNet, on real weights."""

import numpy as np
import pytest

from mlxserve.worker.tasks.embed.mpnet import _buckets
from tests.support.embedding import Driver

SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]


def test_it_reproduces_the_similarities_in_sentence_transformers_documentation(download_weights):
    driver = Driver(download_weights("sentence-transformers/all-mpnet-base-v2"))
    # The last is two tokens longer, so the others are padded.
    vectors = driver.encode([*SENTENCES, "He drove to the stadium last night."])[:3]
    assert (vectors @ vectors.T)[np.triu_indices(3, 1)] == pytest.approx(
        [0.6817, 0.0492, 0.0421], abs=1e-4
    )
    assert driver.task.describe().context_length == 384


def test_distances_fall_into_the_buckets_of_t5():
    buckets = _buckets(200)
    earlier, later = buckets[:, 0], buckets[0]
    first_distances = [*range(9), 12, 16, 23, 32, 46, 64, 91]
    assert np.unique(earlier, return_index=True)[1].tolist() == first_distances
    assert np.unique(earlier).tolist() == list(range(16))
    assert (later[1:] == earlier[1:] + 16).all()
