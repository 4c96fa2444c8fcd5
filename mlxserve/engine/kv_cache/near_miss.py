"""Tells a prompt that nearly matches a cached one from a prompt that is simply new.

Both part from the cache somewhere. In a near miss, such as a changed date in a system prompt, much
of what follows is in the cached prompt too, and has to be computed again.
"""

import itertools
from array import array

from mlxserve.engine.kv_cache.prefix import PrefixCache

# A miss that costs fewer tokens, or a smaller share of those compared, is not worth a report.
_MIN_LOST = 32
_MIN_SHARE = 0.25
# So many runs of tokens are sampled. A run is longer than a template's markup between messages.
_NUM_RUNS = 32
_RUN_TOKENS = 16
# Of the cached prompts that go on from the same token, the newest few are compared.
_MAX_BRANCHES = 4


def parting_in_memory(prefixes: PrefixCache, keys: list[int]) -> int:
    """The position where these keys part from a cached prompt that they nearly match, or 0."""
    num_usable, fork = prefixes.match(keys)
    # The first key holds the salt. With none matched, the branches would be other clients'.
    if not fork or fork == len(keys) or len(keys) - num_usable < _MIN_LOST:
        return 0
    branches = prefixes.branches(keys, _reach(len(keys) - fork))
    for branch in itertools.islice(branches, _MAX_BRANCHES):
        if is_near_miss(keys, num_usable, fork, branch):
            return fork
    return 0


def is_near_miss(keys: list[int], num_usable: int, fork: int, branch: list[int]) -> bool:
    """Whether these keys nearly match a cached prompt that has `branch` from `fork` on.

    A model that needs snapshots also loses what lies between `num_usable` and the fork.
    """
    shorter, longer = sorted([keys[fork : fork + _reach(len(branch))], branch], key=len)
    if not shorter:
        return False
    num_unusable = fork - num_usable
    num_lost = num_unusable + _share_found(shorter, longer) * len(shorter)
    return num_lost >= max(_MIN_LOST, _MIN_SHARE * (num_unusable + len(shorter)))


def _reach(num_tokens: int) -> int:
    """How far to look for so many tokens. This bounds the cost by that of their prefill."""
    return 2 * num_tokens + 4096


def _share_found(tokens: list[int], others: list[int]) -> float:
    """Estimate the share of these tokens that the others have too, at any position."""
    stride = max(len(tokens) // _NUM_RUNS, _RUN_TOKENS // 2)
    starts = range(0, len(tokens) - _RUN_TOKENS + 1, stride)
    if not starts:
        return 0.0
    # As bytes, so that the search runs in C.
    searched = _as_bytes(others)
    runs = (_as_bytes(tokens[start : start + _RUN_TOKENS]) for start in starts)
    return sum(run in searched for run in runs) / len(starts)


def _as_bytes(keys: list[int]) -> bytes:
    return array("q", keys).tobytes()
