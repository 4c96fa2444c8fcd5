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
from typing import BinaryIO

import mlx.core as mx

from mlxserve.engine.distributed import messages, rank
from mlxserve.engine.distributed.leader import RankRunner
from mlxserve.protocol import wire
from mlxserve.protocol.errors import describe
from mlxserve.protocol.link import frames
from mlxserve.protocol.tuning import default_choices
from mlxserve.worker.device import Device
from mlxserve.worker.lifecycle import gc_frozen, next_message


class Follower:
    """Loads its shard, and then repeats rank 0's calls of the model runner."""

    def __init__(self, number: int, upstream: BinaryIO, device: Device) -> None:
        self._rank = number
        self._upstream = upstream
        self._device = device
        self._inbox: queue.SimpleQueue[messages.Command] = queue.SimpleQueue()
        self._sending = threading.Lock()

    def run(self) -> None:
        gc.enable()
        self._write(b"\n" + messages.GREETING)
        for target in (self._read_commands, self._send_heartbeats):
            threading.Thread(target=target, daemon=True).start()
        try:
            while True:
                self._handle(next_message(self._inbox, self._device))
                self._device.after_step()
        except Exception as error:
            self._send(messages.RankFailed(describe(error)))

    def _handle(self, command: messages.Command) -> None:
        match command:
            case messages.Introduce(folder, ips):
                self._folder = Path(folder).expanduser()
                self._send(rank.introduce(self._folder, ips))
            case messages.Join(settings=settings):
                with gc_frozen():
                    model = rank.join(self._folder, self._rank, command)
                    self._runner = RankRunner(model, settings.kv_bits, default_choices(settings))
                self._device.settle(settings.memory_bytes, settings.wired_limit)
                memory = mx.get_active_memory()
                self._send(messages.Joined(os.getpid(), memory, self._runner.traits))
            case messages.Begin(traits):
                self._runner.traits = traits
                self._runner.caches.prefixes.needs_snapshots = traits.needs_snapshots
            case _:
                self._repeat(command)

    def _repeat(self, call: messages.Call) -> None:
        runner, caches = self._runner, self._runner.caches
        match call:
            case messages.Execute(inputs, tokens):
                output = runner.execute(inputs, mx.array(tokens, mx.uint32), {})
                is_finite = runner.launch(inputs, output)
                if inputs.chunks:
                    # This wait lets the reader run, for rank 0 may write more before it launches.
                    mx.eval(is_finite)
                    runner.finish_prefill()
            case messages.Accept(id, kept):
                runner.accept(id, kept)
            case messages.Publish(id, end, keys):
                runner.publish(id, end, keys)
            case messages.Allocate(id, cached):
                caches.allocate(id, cached)
            case messages.Release(id, keys):
                caches.release(id, keys)
            case messages.Discard(id):
                caches.discard(id)
            case messages.Arrange(groups):
                caches.arrange(groups)
            case messages.Touch(keys):
                caches.prefixes.touch(keys)
            case messages.Evict(count):
                caches.prefixes.evict(count)

    def _read_commands(self) -> None:
        with _exiting_after():
            for payload in frames(sys.stdin.buffer):
                self._inbox.put(messages.decode_command(payload))

    def _send_heartbeats(self) -> None:
        """Report in at intervals. This is also how ssh finds that rank 0's machine has gone."""
        with _exiting_after():
            while True:
                self._send(messages.RankHeartbeat(mx.get_active_memory()))
                time.sleep(messages.HEARTBEAT_SECONDS)

    def _send(self, reply: messages.Reply) -> None:
        self._write(wire.frame(reply))

    def _write(self, data: bytes | bytearray) -> None:
        with self._sending:
            self._upstream.write(data)
            self._upstream.flush()


@contextlib.contextmanager
def _exiting_after() -> Iterator[None]:
    """End the process after the block. The main thread may be stuck waiting for a lost rank."""
    try:
        yield
    finally:
        os._exit(0)
