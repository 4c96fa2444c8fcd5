"""Any rank but the first. It decides nothing, and ends when its standard input does."""

import contextlib
import gc
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx

from mlxserve.core import wire
from mlxserve.core.errors import describe
from mlxserve.worker.device import Device
from mlxserve.worker.generate.distributed import orders, rank
from mlxserve.worker.generate.distributed.mirror import launch
from mlxserve.worker.generate.kv_cache.prefix import PrefixCache
from mlxserve.worker.generate.runner import ModelRunner
from mlxserve.worker.lifecycle import gc_frozen, next_message
from mlxserve.worker.link import frames


class Follower:
    def __init__(self, number: int, upstream: BinaryIO, device: Device) -> None:
        self._rank, self._upstream, self._device = number, upstream, device
        self._inbox: queue.SimpleQueue[orders.Order] = queue.SimpleQueue()
        self._saying = threading.Lock()
        self._caches: dict[int, Any] = {}

    def run(self) -> None:
        gc.enable()
        self._write(b"\n" + orders.GREETING)
        for chore in (self._listen, self._beat):
            threading.Thread(target=chore, daemon=True).start()
        try:
            while True:
                self._obey(next_message(self._inbox, self._device))
        except Exception as error:
            self._say(orders.Failed(describe(error)))

    def _obey(self, order: orders.Order) -> None:
        match order:
            case orders.Introduce(folder, ips):
                self._folder = Path(folder).expanduser()
                self._say(rank.introduce(self._folder, ips))
            case orders.Join(settings=settings):
                with gc_frozen():
                    self._decoder = ModelRunner(
                        rank.join(self._folder, self._rank, order), settings.kv_bits
                    )
                self._device.settle(settings.memory_bytes, settings.wired_limit)
                self._say(orders.Joined(os.getpid(), mx.get_active_memory(), self._decoder.traits))
            case orders.Begin(traits):
                self._decoder.traits = traits
                # It has no bound of its own: it evicts when it is told to.
                self._prefixes = PrefixCache(sys.maxsize, traits.needs_snapshots)
            case orders.Evict():
                self._prefixes.evict()
            case orders.New(number):
                self._caches[number] = self._decoder.new_cache()
            case orders.Drop(number):
                del self._caches[number]
            case _:
                self._repeat(order, self._caches[order.cache])

    def _repeat(self, order: orders.Step, cache: Any) -> None:
        match order:
            case orders.Forward(_, tokens):
                launch(cache, mx.array(tokens))
            case orders.Fill(_, tokens):
                cache.fill(mx.array(tokens))
            case orders.Reserve(_, count):
                cache.reserve(count)
            case orders.Mark(_, count):
                cache.mark(count)
            case orders.Rewind(_, kept, tokens):
                cache.rewind(kept, mx.array(tokens))
            case orders.Gather(_, seats):
                cache.gather([(self._caches[number], row) for number, row in seats])
            case orders.Restore(_, keys):
                self._prefixes.restore(keys, cache)
            case orders.Keep(_, keys, row, with_snapshot):
                self._prefixes.keep(
                    keys, cache, row, cache.snapshot(row) if with_snapshot else None
                )

    def _listen(self) -> None:
        with _last_act():
            for payload in frames(sys.stdin.buffer):
                self._inbox.put(orders.decode_order(payload))

    def _beat(self) -> None:
        """This is also how ssh finds that the other end's machine has gone."""
        with _last_act():
            while True:
                self._say(orders.Beat(mx.get_active_memory()))
                time.sleep(orders.BEAT_SECONDS)

    def _say(self, word: orders.Word) -> None:
        self._write(wire.frame(word))

    def _write(self, data: bytes) -> None:
        with self._saying:
            self._upstream.write(data)
            self._upstream.flush()


@contextlib.contextmanager
def _last_act() -> Iterator[None]:
    """The main thread may be waiting, in a collective, for a rank that is no more."""
    try:
        yield
    finally:
        os._exit(0)
