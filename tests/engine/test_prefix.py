"""The tree, over a model whose keys are its tokens, so that any wrong entry can be read off."""

import itertools

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import ArraysCache
from mlx_lm.models.cache import KVCache as LibraryKVCache

from mlxserve.engine.kv_cache import buffers, prefix
from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.kv_cache.manager import KVCacheManager
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.models.arrays import bytes_in

# A key and a value of four bytes, and the token in its list.
TOKEN_BYTES = 48


class Tree:
    """Plays the runner's part. A token's key, value and recurrent state are all its id."""

    def __init__(self, capacity, recurrent=False):
        self._capacity, self._recurrent = capacity, recurrent
        self.prefixes = PrefixCache(recurrent)
        self._caches = KVCacheManager(self._new_caches, self.prefixes)
        self._ids = itertools.count()

    def _new_caches(self):
        return [KVCache([LibraryKVCache(), ArraysCache(1)][: 1 + self._recurrent])]

    def start(self, tokens):
        """Begin a sequence on the longest cached prefix, and check what it was given."""
        id, (length, _) = next(self._ids), self.prefixes.match(tokens)
        self.prefixes.resize(self._capacity, spared=[tokens[:length]])
        self._caches.allocate(id, tokens[:length])
        (cache,) = self._caches.batches[id].caches
        for array in cache.arrays():
            assert array.flatten().tolist()[:length] == tokens[:length]
        assert bool(cache.arrays()) == bool(length)
        return id, length

    def compute(self, id, tokens):
        (cache,) = self._caches.batches[id].caches
        if new := tokens[cache.lengths[0] :]:
            keys = mx.array(new).reshape(1, 1, -1, 1)
            with attention_pass([Feed(cache, [len(new)])], 0, handles=False):
                cache.layers[0].update_and_fetch(keys, keys)
            if self._recurrent:
                cache.layers[1][0] = mx.array([tokens])
        self._caches.publish(id, tokens, {})

    def finish(self, id, tokens):
        self._caches.release(id, tokens)
        self.prefixes.resize(self._capacity)

    def store(self, tokens):
        id, _ = self.start(tokens)
        self.compute(id, tokens)
        self.finish(id, tokens)

    def hit(self, tokens):
        id, length = self.start(tokens)
        self.finish(id, tokens[:length])
        return length

    def held_bytes(self):
        """What its nodes really keep alive, with no sequence running."""
        nodes, total, holders = [self.prefixes._root], 0, set()
        while nodes:
            node = nodes.pop()
            own = isinstance(node.span, list)
            total += len(node.tokens) * 40 + bytes_in([node.span if own else [], node.snapshot])
            holders |= set() if own else {node.span}
            nodes += node.children.values()
        return total + bytes_in([holder.buffers for holder in holders])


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


@pytest.mark.parametrize("recurrent", [False, True])
@settings(max_examples=300)
@given(
    moves=st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 24), st.lists(st.integers(0, 1), max_size=9)),
        max_size=14,
    ),
    capacity=st.sampled_from([0, 700, 2000, 10**6]),
)
def test_hits_are_right_while_buffers_change_hands(moves, capacity, recurrent):
    """Up to three sequences run at once. Each goes on from part of an earlier one."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(prefix, "NODE_TOKENS"), (prefix, "LONG_TOKENS")]:
            patch.setattr(module, name, 4)
        for module in (prefix, buffers):
            patch.setattr(module, "CACHE_GROWTH", 2)
        tree, earlier, running = Tree(capacity, recurrent), [[0] * 12], []
        for choice, shared, own in moves:
            tokens = [*earlier[choice % len(earlier)][: 24 - shared], *own] or [1]
            earlier.append(tokens)
            running.append((tree.start(tokens)[0], tokens))
            tree.compute(*running[-1])
            while len(running) > choice % 3:
                tree.finish(*running.pop(shared % len(running)))
        for sequence in running:
            tree.finish(*sequence)
        assert tree.held_bytes() <= tree.prefixes.bytes <= capacity
        hits = [tree.hit(tokens) for tokens in earlier[1:]]
        assert capacity < 10**6 or hits == list(map(len, earlier[1:]))
