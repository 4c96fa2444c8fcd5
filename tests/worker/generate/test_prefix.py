"""The tree, over a model whose keys are its tokens, so that any wrong entry can be read off."""

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models.cache import ArraysCache, KVCache

from mlxserve.worker.arrays import bytes_in
from mlxserve.worker.generate.kv_cache import prefix
from mlxserve.worker.generate.kv_cache.cache import BatchCache
from mlxserve.worker.generate.kv_cache.prefix import PrefixCache

# A key and a value of four bytes, and the token in its list.
TOKEN_BYTES = 48


class Echo:
    supplies_positions = False

    def __init__(self, recurrent):
        self._recurrent = recurrent

    def make_cache(self):
        return [KVCache(), ArraysCache(1)] if self._recurrent else [KVCache()]

    def forward(self, tokens, cache, rows):
        keys = tokens.reshape(1, 1, -1, 1)
        cache[0].update_and_fetch(keys, keys)
        if self._recurrent:
            cache[1][0] = tokens


class Tree:
    def __init__(self, capacity, recurrent=False):
        self._model = Echo(recurrent)
        self.prefixes = PrefixCache(capacity, recurrent)

    def store(self, tokens):
        cache = BatchCache(self._model)
        cache.forward(mx.array([tokens]))
        self.prefixes.store(tokens, cache, 0, with_snapshot=True)

    def hit(self, tokens):
        cache = BatchCache(self._model)
        length, _ = self.prefixes.restore(tokens, cache)
        for array in cache.arrays():
            assert array.flatten().tolist()[:length] == tokens[:length]
        assert bool(cache.arrays()) == bool(length)
        return length

    def held_bytes(self):
        nodes, total = [self.prefixes._root], 0
        while nodes:
            node = nodes.pop()
            total += len(node.tokens) * TOKEN_BYTES + bytes_in(node.snapshot)
            nodes += node.children.values()
        return total


def test_a_shared_start_is_stored_once():
    tree = Tree(10**6)
    tree.store([1] * 50 + [2] * 5)
    tree.store([1] * 50 + [3] * 5)
    assert tree.prefixes.bytes == 60 * TOKEN_BYTES
    assert tree.hit([1] * 50 + [3, 3, 9]) == 52


def test_the_least_recently_used_goes_first():
    tree = Tree(25 * TOKEN_BYTES)
    tree.store([1] * 10)
    tree.store([2] * 10)
    tree.hit([1] * 10)
    tree.store([3] * 10)
    assert [tree.hit([token] * 10) for token in (1, 2, 3)] == [10, 0, 10]


def test_the_start_of_a_prompt_that_is_too_long_is_kept():
    tree = Tree(25 * TOKEN_BYTES)
    tree.store([1] * 100)
    assert tree.hit([1] * 100) == 25


def test_recurrent_state_is_never_rewound():
    tree = Tree(10**6, recurrent=True)
    tree.store([1] * 10)
    tree.store([1] * 30)
    assert [tree.hit([1] * length) for length in (9, 10, 29, 30, 40)] == [0, 10, 10, 30, 30]


def test_the_number_of_buffers_is_bounded_too(monkeypatch):
    monkeypatch.setattr(prefix, "MAX_ARRAYS", 6)
    tree = Tree(10**6)
    for token in range(5):
        tree.store([token])
    assert [tree.hit([token]) for token in range(5)] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("recurrent", [False, True])
@given(
    prompts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=15),
    capacity=st.sampled_from([0, 400, 1000, 10**6]),
)
def test_hits_are_right_and_the_bound_holds(prompts, capacity, recurrent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix, "NODE_TOKENS", 4)
        tree = Tree(capacity, recurrent)
        for prompt in prompts:
            tree.hit(prompt)
            tree.store(prompt)
            assert tree.held_bytes() == tree.prefixes.bytes <= capacity
            if capacity == 10**6:
                assert tree.hit(prompt) == len(prompt)
        tree.prefixes.clear()
        assert tree.held_bytes() == tree.prefixes.bytes == 0
