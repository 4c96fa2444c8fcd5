"""The prefix cache: a radix tree of tokens, bounded in bytes.

Invariants:
- A node holds the span for its own tokens, in arrays of its own, so a shared prefix is stored
  once and evicting a node frees what it was charged for.
- A node's snapshot is the state after its last token. A model that needs snapshots resumes only
  at one; any other resumes at any token.
- In the recency order, a node comes after its snapshot and after its children. So the oldest
  entry is always a snapshot or a bare leaf.
- Running sequences hold copies, so anything may be evicted at any time.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

import mlx.core as mx

from mlxserve.worker.arrays import arrays_in, bytes_in
from mlxserve.worker.generate.kv_cache.cache import Cache, Rows, Snapshot, Span
from mlxserve.worker.generate.sequence import shared_length

# Splitting a node copies it, and eviction takes it whole, so nodes are kept short.
NODE_TOKENS = 1024
# Metal allows 499,000 buffers, however small.
MAX_ARRAYS = 200_000
# What a Python list takes for each integer in it.
_TOKEN_BYTES = 40

_Part = Literal["span", "snapshot"]


@dataclass(eq=False)
class _Node:
    tokens: list[int]
    end: int
    span: Span
    parent: "_Node | None" = None
    snapshot: Snapshot | None = None
    children: dict[int, "_Node"] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)


@dataclass(frozen=True)
class Stored:
    """What the tree holds of one prompt, by position."""

    length: int
    spans: list[tuple[int, Span]]
    snapshots: dict[int, Snapshot]


class PrefixCache:
    def __init__(self, capacity: int, needs_snapshots: bool) -> None:
        self._capacity = capacity
        self.needs_snapshots = needs_snapshots
        self._root = _Node([], 0, [])
        # Oldest first, each with its bytes and its count of arrays.
        self._entries: OrderedDict[tuple[_Node, _Part], tuple[int, int]] = OrderedDict()
        self._arrays = 0
        self.bytes = 0

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """How many of these tokens a sequence could skip, and how many there are spans for."""
        return self._resumable(tokens)[1:]

    def stored(self, tokens: list[int]) -> Stored:
        path, matched = self._walk(tokens)
        states = {n.end: n.snapshot for n in path if n.snapshot is not None and n.end <= matched}
        return Stored(matched, [(node.start, node.span) for node in path], states)

    def restore(self, tokens: list[int], cache: Cache) -> tuple[int, int]:
        """Fill an empty cache, and give the counts that `match` does."""
        path, length, matched = self._resumable(tokens)
        if path:
            last = path[-1]
            spans = [node.span for node in path[:-1]] + [_view(last.span, 0, length - last.start)]
            cache.restore(length, spans, last.snapshot)
            self._touch(path)
        return length, matched

    def store(self, tokens: list[int], cache: Rows, row: int, with_snapshot: bool) -> None:
        """Keep a row that holds exactly these tokens. Only what is new is copied."""
        snapshot = cache.snapshot(row) if with_snapshot and self.needs_snapshots else None
        token_bytes = bytes_in(cache.span(row, len(tokens) - 1, len(tokens))) + _TOKEN_BYTES
        fitting = (self._capacity - bytes_in(snapshot)) // token_bytes
        if fitting < len(tokens):
            if self.needs_snapshots or fitting <= 0:
                return
            tokens = tokens[:fitting]
        self.keep(tokens, cache, row, snapshot)
        self.resize(self._capacity)

    def keep(self, tokens: list[int], cache: Rows, row: int, snapshot: Snapshot | None) -> None:
        """Whether or not there is room."""
        path, matched = self._walk(tokens)
        if not tokens or (matched == len(tokens) and snapshot is None):
            self._touch(path)
            return
        if path and path[-1].end > matched:
            path[-1] = self._split(path[-1], matched)
        for start in range(matched, len(tokens), NODE_TOKENS):
            end = min(start + NODE_TOKENS, len(tokens))
            node = _Node(tokens[start:end], end, cache.span(row, start, end))
            self._attach(node, path[-1] if path else self._root)
            path.append(node)
        if snapshot is not None and path[-1].snapshot is None:
            path[-1].snapshot = snapshot
            self._charge(path[-1], "snapshot")
        self._touch(path)

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        while self.bytes > self._capacity or self._arrays > MAX_ARRAYS:
            self.evict()

    def clear(self) -> None:
        while self._entries:
            self.evict()

    def evict(self) -> None:
        (node, part), (size, count) = self._entries.popitem(last=False)
        self.bytes -= size
        self._arrays -= count
        if part == "snapshot":
            node.snapshot = None
        else:
            assert node.parent is not None and not node.children and node.snapshot is None
            del node.parent.children[node.tokens[0]]

    def _resumable(self, tokens: list[int]) -> tuple[list[_Node], int, int]:
        path, matched = self._walk(tokens)
        if not self.needs_snapshots:
            return path, matched, matched
        while path and (path[-1].snapshot is None or path[-1].end > matched):
            path.pop()
        return path, path[-1].end if path else 0, matched

    def _walk(self, tokens: list[int]) -> tuple[list[_Node], int]:
        """The nodes that match, of which the last may match only in part."""
        path, node, matched = [], self._root, 0
        while matched == node.end < len(tokens) and tokens[matched] in node.children:
            node = node.children[tokens[matched]]
            path.append(node)
            matched += shared_length(node.tokens, tokens[matched : node.end])
        return path, matched

    def _split(self, node: _Node, position: int) -> _Node:
        assert node.parent is not None
        count = position - node.start
        head = _Node(node.tokens[:count], position, _cut(node.span, 0, count))
        self._attach(head, node.parent)
        node.span = _cut(node.span, count, len(node.tokens))
        node.tokens = node.tokens[count:]
        self._attach(node, head)
        return head

    def _attach(self, node: _Node, parent: _Node) -> None:
        node.parent = parent
        parent.children[node.tokens[0]] = node
        self._charge(node, "span")

    def _charge(self, node: _Node, part: _Part) -> None:
        arrays = arrays_in(getattr(node, part))
        # Until it is evaluated, a copy keeps its whole source alive.
        mx.async_eval(arrays)
        size = bytes_in(arrays) + (len(node.tokens) * _TOKEN_BYTES if part == "span" else 0)
        old_size, old_count = self._entries.get((node, part), (0, 0))
        self._entries[node, part] = (size, len(arrays))
        self.bytes += size - old_size
        self._arrays += len(arrays) - old_count

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            # A snapshot where prompts part, as after a system prompt, is as fresh as its users.
            if node.snapshot is not None and (node is path[-1] or len(node.children) > 1):
                self._entries.move_to_end((node, "snapshot"))
            self._entries.move_to_end((node, "span"))


def _cut(span: Span, start: int, end: int) -> Span:
    return [None if each is None else mx.contiguous(each) for each in _view(span, start, end)]


def _view(span: Span, start: int, end: int) -> Span:
    return [None if array is None else array[:, :, start:end] for array in span]
