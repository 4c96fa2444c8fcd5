"""The prefix cache: a radix tree of tokens, bounded in bytes.

Invariants:
- A node's span is in one place: in arrays of the node's own, in the row of a running sequence, or
  in the buffers that a finished one left behind. So a long conversation's KV cache exists once. It
  is copied only where another sequence forks from it.
- Only a running sequence's row is not the tree's to free, and it is not counted in `bytes`.
- A node's snapshot is the state after its last token. A model that needs snapshots resumes only
  at one; any other resumes at any token.
- In the recency order, a node comes after its snapshot and after its children. So the oldest
  entry is always a snapshot or a bare leaf.
- No running sequence depends on the tree, so anything may be evicted at any time.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import copied, sliced
from mlxserve.engine.kv_cache.cache import Snapshot, Span
from mlxserve.engine.kv_cache.damage import changes_caches
from mlxserve.engine.sequence import shared_length
from mlxserve.hub.checkpoint.footprint import CACHE_GROWTH, capacity_for
from mlxserve.models.arrays import LONG_TOKENS, arrays_in, bytes_in, convert_in_turn

# Splitting a node may copy it, and eviction takes it whole, so nodes are kept short.
NODE_TOKENS = 1024
# Metal allows 499,000 buffers, however small.
MAX_ARRAYS = 200_000
# What a Python list takes for each integer in it.
_TOKEN_BYTES = 40
# Up to an eighth of a buffer may be wasted or stored twice, where that saves copying the rest.
_WASTE_DIVISOR = 8

_Part = Literal["span", "snapshot"]


@dataclass(eq=False)
class SpanHolder:
    """A row of KV buffers, from position 0, in which some nodes' spans lie."""

    # Views of a running sequence's row, wherever that is at the moment. None once it has finished.
    view: Callable[[], Span] | None
    # The buffers that a finished sequence left, and what each token of its nodes is charged.
    buffers: Span = field(default_factory=list)
    token_bytes: int = 0
    keys: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Node:
    tokens: list[int]
    end: int
    span: Span | SpanHolder
    parent: "_Node | None" = None
    snapshot: Snapshot | None = None
    children: dict[int, "_Node"] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)

    @property
    def finished_holder(self) -> SpanHolder | None:
        """The buffers that its span lies in, if a finished sequence left them."""
        if isinstance(self.span, SpanHolder) and not self.span.view:
            return self.span
        return None

    @property
    def has_own_arrays(self) -> bool:
        return isinstance(self.span, list)


class _Size(NamedTuple):
    """What an entry counts against the cache's two bounds."""

    bytes: int = 0
    num_arrays: int = 0


class PrefixMatch(NamedTuple):
    """How much of a prompt is cached."""

    # The tokens that a sequence could skip. For some models, that is up to the last snapshot.
    num_usable: int
    # The tokens that there are spans for.
    num_matched: int


class Evicted(NamedTuple):
    """An entry that is about to go: a snapshot, or else the span of these tokens."""

    start: int
    tokens: list[int]
    snapshot: Snapshot | None


class PrefixCache:
    """The KV cache of earlier prompts. Each node's span and snapshot are evicted separately."""

    def __init__(self, needs_snapshots: bool) -> None:
        self.needs_snapshots = needs_snapshots
        self.capacity = 0
        self.bytes = 0
        # It is called while the entries can still be read.
        self.before_eviction: Callable[[list[Evicted]], None] | None = None
        self._root = _Node([], 0, [])
        # Least recently used first.
        self._entries: OrderedDict[tuple[_Node, _Part], _Size] = OrderedDict()
        self._num_arrays = 0
        # The bytes and keys of the sequence that has ended since the last `resize`.
        self._last_ended_bytes = 0
        self._last_ended_keys: list[int] = []

    def match(self, keys: list[int]) -> PrefixMatch:
        path, matched = self._walk(keys)
        if not self.needs_snapshots:
            return PrefixMatch(matched, matched)
        return PrefixMatch(max(_snapshots(path, matched), default=0), matched)

    def branches(self, keys: list[int], limit: int) -> Iterator[list[int]]:
        """What cached prompts have where these keys leave the tree, up to `limit` tokens of each.

        The newest comes first. At least one of the keys must match.
        """
        path, matched = self._walk(keys)
        last = path[-1]
        firsts = [last] if matched < last.end else reversed(last.children.values())
        for node in firsts:
            tokens = node.tokens[matched - node.start :]
            while node.children and len(tokens) < limit:
                node = next(reversed(node.children.values()))
                tokens += node.tokens
            yield tokens[:limit]

    def snapshots(self, keys: list[int]) -> dict[int, Snapshot]:
        """The snapshots along these tokens, by position."""
        return _snapshots(*self._walk(keys))

    def read(self, keys: list[int], start: int) -> Span:
        """A copy of the span of these tokens from `start` on. The tree must hold them all."""
        path = [node for node in self._walk(keys)[0] if node.end > start]
        pieces = [sliced(_view(n), max(start - n.start, 0), len(keys) - n.start) for n in path]
        columns = (arrays_in(column) for column in zip(*pieces, strict=True))
        return copied([mx.concatenate(column, axis=2) if column else None for column in columns])

    def touch(self, keys: list[int]) -> None:
        """Count these tokens as just used, and not what follows them."""
        self._touch(self._path_to(keys))

    def insert(
        self,
        keys: list[int],
        source: SpanHolder | Callable[[int, int], Span],
        snapshots: dict[int, Snapshot],
    ) -> None:
        """Add these tokens, and snapshots along them, whether or not there is room.

        New nodes' spans stay in the source's row, or are what it returns for a start and an end.
        """
        if isinstance(source, SpanHolder):
            source.keys = keys
        for stop in sorted({*snapshots, len(keys)}):
            path = self._path_to(keys[:stop])
            num_cached = path[-1].end if path else 0
            for start in range(num_cached, stop, NODE_TOKENS):
                end = min(start + NODE_TOKENS, stop)
                span = source if isinstance(source, SpanHolder) else source(start, end)
                path.append(self._attach(_Node(keys[start:end], end, span), path))
            if stop in snapshots and path[-1].snapshot is None:
                path[-1].snapshot = snapshots[stop]
                self._charge(path[-1], "snapshot")
            self._touch(path)

    def take(self, keys: list[int], holder: SpanHolder) -> tuple[Span, Snapshot]:
        """Buffers that hold these tokens, for a new sequence, and the snapshot after them.

        `match` must have found them all. What no other running sequence holds moves to the new one.
        """
        path = self._path_to(keys)
        self._touch(path)
        last = path[-1].finished_holder
        if last and len(last.keys) - len(keys) <= max(len(keys) // _WASTE_DIVISOR, CACHE_GROWTH):
            # The next turn of a conversation takes the last turn's buffers. Nodes past the point
            # where the two differ are copied out first, since the new turn will write over them.
            buffers = last.buffers
            rewritten = [node for node in self._nodes_in(last) if node.end > len(keys)]
            self._copy_out(rewritten, list(buffers))
            moved = [node for node in path if node.span is last or node.has_own_arrays]
        else:
            buffers, moved = self._fork(path, holder)
        holder.keys = keys
        for node in moved:
            node.span = holder
            self._charge(node, "span")
        return buffers, path[-1].snapshot or []

    def _fork(self, path: list[_Node], holder: SpanHolder) -> tuple[Span, list[_Node]]:
        """New buffers with a copy of this path's spans, and the nodes that now lie in them."""
        length = path[-1].end
        # A finished sequence's buffers can only be freed whole. So they are split into nodes if
        # much of them would otherwise be stored twice.
        shared_lengths = {node.finished_holder: node.end for node in path}
        for other, num_shared in shared_lengths.items():
            if other and num_shared > len(other.keys) // _WASTE_DIVISOR:
                self._copy_out(self._nodes_in(other), other.buffers)
        moved = []
        if length >= LONG_TOKENS:
            moved = [node for node in path if node.has_own_arrays]
        spans = list(map(_view, path))
        # These nodes let go of their arrays now, so that each is freed as soon as it is copied.
        for node in moved:
            node.span = holder
        return _joined(spans, length), moved

    def adopt(self, holder: SpanHolder, buffers: Span, is_sole_row: bool) -> None:
        """Take over from a sequence that has ended. The list of its row's arrays is emptied.

        If the buffers have no other row, and nearly all of them is wanted, they are not copied.
        """
        nodes = self._nodes_in(holder)
        holder.view = None
        num_tokens = sum(len(node.tokens) for node in nodes)
        num_slots = max((array.shape[2] for array in arrays_in(buffers)), default=0)
        is_nearly_full = num_slots <= capacity_for(num_tokens + num_tokens // _WASTE_DIVISOR)
        if is_sole_row and num_tokens >= LONG_TOKENS and is_nearly_full:
            holder.buffers = list(buffers)
            buffers.clear()
            holder.token_bytes = math.ceil(bytes_in(holder.buffers) / num_tokens)
            for node in nodes:
                self._charge(node, "span")
        else:
            self._copy_out(nodes, buffers)
        path, _ = self._walk(holder.keys)
        self._last_ended_bytes = sum(self._entries[node, "span"].bytes for node in path)
        self._last_ended_keys = holder.keys

    @changes_caches()
    def resize(self, capacity: int, spared: Sequence[list[int]] = ()) -> None:
        """Evict down to this many bytes, not counting the prefixes that are about to be taken."""
        self.capacity = capacity
        ended_bytes, ended_keys = self._last_ended_bytes, self._last_ended_keys
        self._last_ended_bytes = 0
        self._last_ended_keys = []
        # Of a sequence that is too long to keep whole, as much of its start is kept as fits.
        if ended_bytes > capacity > 0 and not self.needs_snapshots:
            self.touch(ended_keys[: len(ended_keys) * capacity // ended_bytes])
        for keys in spared:
            self.touch(keys)
        victims = self._victims({node for keys in spared for node in self._walk(keys)[0]})
        if victims:
            if self.before_eviction:
                self.before_eviction(victims)
            self.evict(len(victims))

    def _victims(self, spared: set[_Node]) -> list[Evicted]:
        """The least recently used entries that must go for the rest to fit."""
        total_bytes, total_arrays = self.bytes, self._num_arrays
        for entry in itertools.product(spared, get_args(_Part)):
            total_bytes -= self._entries.get(entry, _Size()).bytes
        victims = []
        for (node, part), size in self._entries.items():
            if total_bytes <= self.capacity and total_arrays <= MAX_ARRAYS:
                break
            if node not in spared:
                total_bytes -= size.bytes
            total_arrays -= size.num_arrays
            snapshot = node.snapshot if part == "snapshot" else None
            victims.append(Evicted(node.start, node.tokens, snapshot))
        return victims

    def clear(self) -> None:
        """Drop everything. It relies on no invariant, for an error may have cut a change short."""
        # Nodes refer to each other, so their arrays would wait for the garbage collector.
        for node, _ in self._entries:
            node.span = []
            node.snapshot = None
        self._root.children.clear()
        self._entries.clear()
        self.bytes = self._num_arrays = 0

    def evict(self, count: int) -> None:
        """Drop this many of the least recently used entries."""
        shrunk = set()
        for (node, part), size in list(itertools.islice(self._entries.items(), count)):
            del self._entries[node, part]
            self.bytes -= size.bytes
            self._num_arrays -= size.num_arrays
            if part == "snapshot":
                node.snapshot = None
                continue
            assert node.parent is not None and not node.children and node.snapshot is None
            del node.parent.children[node.tokens[0]]
            shrunk.add(node.finished_holder)
            node.span = []
        # Part of a buffer cannot be freed, so what remains in it moves out.
        for holder in filter(None, shrunk):
            self._copy_out(self._nodes_in(holder), holder.buffers)

    def _walk(self, keys: list[int]) -> tuple[list[_Node], int]:
        """The nodes that match, the last perhaps only in part, and how many tokens match."""
        path = []
        node = self._root
        matched = 0
        while matched == node.end < len(keys) and keys[matched] in node.children:
            node = node.children[keys[matched]]
            path.append(node)
            matched += shared_length(node.tokens, keys[matched : node.end])
        return path, matched

    def _path_to(self, keys: list[int]) -> list[_Node]:
        """The nodes that match, after splitting one that matches only in part."""
        path, matched = self._walk(keys)
        if path and path[-1].end > matched:
            node = path.pop()
            count = matched - node.start
            head = _Node(node.tokens[:count], matched, node.span)
            if isinstance(node.span, list):
                head.span = copied(sliced(node.span, 0, count))
                node.span = copied(sliced(node.span, count, len(node.tokens)))
            node.tokens = node.tokens[count:]
            path.append(self._attach(head, path))
            self._attach(node, path)
        return path

    def _attach(self, node: _Node, path: list[_Node]) -> _Node:
        node.parent = path[-1] if path else self._root
        node.parent.children[node.tokens[0]] = node
        self._charge(node, "span")
        return node

    def _nodes_in(self, holder: SpanHolder) -> list[_Node]:
        return [node for node in self._walk(holder.keys)[0] if node.span is holder]

    def _copy_out(self, nodes: list[_Node], buffers: Span) -> None:
        """Give these nodes arrays of their own, out of a row's. The list of those is emptied."""

        def cut(_: int, buffer: mx.array) -> Span:
            return copied([buffer[:, :, node.start : node.end] for node in nodes])

        columns = convert_in_turn(buffers, cut, sum(len(node.tokens) for node in nodes))
        for index, node in enumerate(nodes):
            node.span = [column[index] if column else None for column in columns]
            self._charge(node, "span")

    def _charge(self, node: _Node, part: _Part) -> None:
        """Count an entry's bytes and arrays, in the place of its earlier count."""
        content = node.span if part == "span" else node.snapshot
        arrays = [] if isinstance(content, SpanHolder) else arrays_in(content)
        # Until it is evaluated, a copy keeps its whole source alive.
        mx.async_eval(arrays)
        size = bytes_in(arrays)
        if part == "span":
            size += len(node.tokens) * _TOKEN_BYTES
        if isinstance(content, SpanHolder):
            size += len(node.tokens) * content.token_bytes
        old = self._entries.get((node, part), _Size())
        self._entries[node, part] = _Size(size, len(arrays))
        self.bytes += size - old.bytes
        self._num_arrays += len(arrays) - old.num_arrays

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            # A snapshot where prompts branch, as after a system prompt, is used by all of them.
            if node.snapshot is not None and (node is path[-1] or len(node.children) > 1):
                self._entries.move_to_end((node, "snapshot"))
            self._entries.move_to_end((node, "span"))


def _snapshots(path: list[_Node], matched: int) -> dict[int, Snapshot]:
    reached = (node for node in path if node.end <= matched)
    return {node.end: node.snapshot for node in reached if node.snapshot is not None}


def _view(node: _Node) -> Span:
    """A node's span, in a new list."""
    if isinstance(node.span, list):
        return list(node.span)
    row = node.span.view() if node.span.view else node.span.buffers
    return sliced(row, node.start, node.end)


def _joined(spans: list[Span], length: int) -> Span:
    """Buffers of these spans in their order, with room to spare. The spans' lists are emptied."""
    spare = capacity_for(length + 1) - length

    def join(index: int, first: mx.array) -> mx.array:
        parts = [first, *arrays_in([span[index] for span in spans[1:]])]
        for span in spans[1:]:
            span[index] = None
        _, heads, _, width = first.shape
        return mx.concatenate([*parts, mx.zeros((1, heads, spare, width), first.dtype)], axis=2)

    return convert_in_turn(spans[0], join, length)
