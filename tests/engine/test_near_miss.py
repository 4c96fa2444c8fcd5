"""Which prompts count as near misses, at the length of an agent's conversation."""

import random

import pytest

from mlxserve.engine.kv_cache import near_miss
from mlxserve.engine.kv_cache.near_miss import parting_in_memory
from mlxserve.engine.kv_cache.prefix import PrefixCache


def tokens(count, seed):
    return random.Random(seed).choices(range(10, 150_000), k=count)


CACHED = tokens(100_000, 0)


def cache_of(*prompts, snapshots=None):
    prefixes = PrefixCache(needs_snapshots=snapshots is not None)
    for prompt in prompts:
        prefixes.insert(prompt, lambda start, end: [], {at: [] for at in snapshots or ()})
    return prefixes


@pytest.mark.parametrize(
    ("start", "end", "inserted", "position"),
    [
        pytest.param(30, 32, [1, 2, 3], 30, id="a new date"),
        pytest.param(1024, 1025, [1], 1024, id="at a node's end"),
        pytest.param(500, 40_000, [], 500, id="the oldest turns dropped"),
        pytest.param(500, 500, tokens(9000, 1), 500, id="a document put in"),
        pytest.param(99_000, 99_800, [], 99_000, id="reasoning dropped"),
        pytest.param(100_000, 100_000, tokens(900, 1), 0, id="the next turn"),
        pytest.param(5000, 100_000, tokens(9000, 1), 0, id="another conversation"),
        pytest.param(5000, 100_000, [], 0, id="an earlier turn again"),
        pytest.param(99_990, 99_991, [1], 0, id="too little lost"),
        pytest.param(0, 1, [-7], 0, id="another salt"),
    ],
)
def test_where_a_prompt_parts(start, end, inserted, position):
    prompt = CACHED[:start] + inserted + CACHED[end:]
    assert parting_in_memory(cache_of(CACHED), prompt) == position


def test_without_a_snapshot_the_shared_tokens_are_lost_too():
    prompt = CACHED[:9000] + tokens(50, 1)
    assert parting_in_memory(cache_of(CACHED[:9100], snapshots=[9100]), prompt) == 9000
    assert parting_in_memory(cache_of(CACHED[:9100], snapshots=[8990]), prompt) == 0


def test_the_search_is_bounded_by_what_the_prompt_has_to_compute(monkeypatch):
    others = [CACHED[:500] + tokens(10_000, seed) for seed in range(1, 20)]
    sizes, as_bytes = [], near_miss._as_bytes
    monkeypatch.setattr(
        near_miss, "_as_bytes", lambda keys: sizes.append(len(keys)) or as_bytes(keys)
    )
    assert parting_in_memory(cache_of(*others, CACHED), CACHED[:500] + tokens(100, 99)) == 0
    assert 0 < sum(sizes) < 20_000
