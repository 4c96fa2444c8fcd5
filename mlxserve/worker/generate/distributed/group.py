"""Starts the followers, and ends the whole group as soon as one of them is lost."""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from pathlib import Path
from typing import NoReturn, TypeVar

import mlx.core as mx

from mlxserve.core import wire
from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.events import Heartbeat
from mlxserve.core.settings import Settings
from mlxserve.worker.generate.distributed import orders, rank
from mlxserve.worker.generate.distributed.hosts import portable
from mlxserve.worker.generate.distributed.peer import Peer
from mlxserve.worker.generate.distributed.split import Split
from mlxserve.worker.generate.probe import Traits
from mlxserve.worker.link import Link
from mlxserve.worker.models.text import TextModel

T = TypeVar("T")

# When a collective fails, this long is left for the news of which rank was the cause.
_NEWS_SECONDS = 1.0


class Group:
    def __init__(
        self, folder: Path, split: Split, float32: bool, settings: Settings, link: Link
    ) -> None:
        self._folder, self._float32, self._settings, self._link = folder, float32, settings, link
        self._hosts, self.mode = split.hosts, split.mode
        self._ending = threading.Lock()
        self._untold: deque[orders.Order] = deque()
        self.ranks: list[wire.Rank] = []
        self._peers = [
            Peer(number, host, self._hosts.variables, lambda cause: self._end(f"lost {cause}"))
            for number, host in enumerate(self._hosts.hosts[1:], start=1)
        ]
        threading.Thread(target=self._watch, name="followers", daemon=True).start()

    def load(self) -> TextModel:
        hosts = self._hosts
        variables, files = hosts.environment(self._introduce())
        backend = "ring" if hosts.is_ring else "jaccl"
        variables = hosts.variables | variables
        order = orders.Join(backend, variables, files, self.mode, self._float32, self._settings)
        self.tell(order)
        try:
            model = rank.join(self._folder, 0, order)
        except RuntimeError as error:
            self.fail(error)
        mx.clear_cache()
        self.ranks = [wire.Rank(hosts.hosts[0].ssh, os.getpid(), mx.get_active_memory())]
        return model

    def others_traits(self) -> list[Traits]:
        """It waits until they have loaded."""
        joined = [self._hear(peer, orders.Joined) for peer in self._peers]
        for peer, each in zip(self._peers, joined, strict=True):
            self.ranks.append(wire.Rank(peer.host.ssh, each.pid, each.weight_bytes))
        return [each.traits for each in joined]

    def tell(self, *told: orders.Order) -> None:
        self._untold += told
        if data := b"".join(wire.frame(self._untold.popleft()) for _ in range(len(self._untold))):
            for peer in self._peers:
                peer.send(data)

    def tell_soon(self, order: orders.Order) -> None:
        """With the next `tell`. The garbage collector may call this at any point, on any thread."""
        self._untold.append(order)

    def fail(self, error: Exception) -> NoReturn:
        time.sleep(_NEWS_SECONDS)
        self._end(f"failed as rank 0 ({describe(error)})")

    def _introduce(self) -> list[list[str]]:
        """Every rank's addresses, once it is sure that all have the same code and weights."""
        try:
            own = rank.introduce(self._folder, self._hosts.listening(0))
        except ServeError as error:
            message = f"--hostfile: the first host must be this machine, but {error}"
            raise ServeError(message, Fault.BROKEN_CHECKPOINT) from None
        for number, peer in enumerate(self._peers, start=1):
            folder = peer.host.model or portable(self._folder)
            peer.send(wire.frame(orders.Introduce(folder, self._hosts.listening(number))))
        addresses = [own.addresses]
        for peer in self._peers:
            other = self._hear(peer, orders.Introduced)
            if other.versions != own.versions:
                message = f"{peer.name} has {other.versions}, but this machine has {own.versions}"
                raise ServeError(message, Fault.BROKEN_CHECKPOINT)
            if other.fingerprint != own.fingerprint:
                message = f"{peer.name} has other weights than {self._folder}: copy them again"
                raise ServeError(message, Fault.BROKEN_CHECKPOINT)
            addresses.append(other.addresses)
        return addresses

    def _hear(self, peer: Peer, expected: type[T]) -> T:
        while True:
            memory = peer.memory
            with contextlib.suppress(queue.Empty):
                word = peer.words.get(timeout=orders.BEAT_SECONDS * 2)
                assert isinstance(word, expected)
                return word
            # The front sees only this process, and would take a slow follower's load for a stall.
            if peer.memory != memory:
                self._link.send([(wire.NO_CHANNEL, Heartbeat())])

    def _watch(self) -> None:
        """In ticks and not by a clock, so that this machine's sleep is no follower's fault."""
        # Sooner than the front would end this process, which could not say who was to blame.
        seconds = self._settings.stall_timeout / 2
        while True:
            time.sleep(orders.BEAT_SECONDS)
            for peer in self._peers:
                if peer.silence is not None:
                    peer.silence += 1
                    if (peer.silence - 1) * orders.BEAT_SECONDS > seconds:
                        self._end(f"lost {peer.name}, which was silent for {seconds:g} s")

    def _end(self, cause: str) -> NoReturn:
        """The first cause is the true one. Followers end when they find their input closed."""
        with self._ending:
            self._link.send([(wire.NO_CHANNEL, wire.Failed(cause, Fault.INTERNAL, None))])
            os._exit(1)
