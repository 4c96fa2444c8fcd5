"""Starts the followers, and ends the whole group as soon as one of them is lost."""

import contextlib
import os
import queue
import threading
import time
from pathlib import Path
from typing import NoReturn, TypeVar

import mlx.core as mx

from mlxserve.engine.distributed import messages, rank
from mlxserve.engine.distributed.hosts import portable
from mlxserve.engine.distributed.peer import Peer
from mlxserve.engine.distributed.split import Split
from mlxserve.engine.traits import Traits
from mlxserve.models.text import TextModel
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.protocol.events import Heartbeat
from mlxserve.protocol.link import Link
from mlxserve.settings.declared import Settings

T = TypeVar("T")

# When a collective fails, this long is left to learn which rank was the cause.
_BLAME_SECONDS = 1.0


class ProcessGroup:
    """Rank 0's view of all ranks."""

    def __init__(
        self, folder: Path, split: Split, float32: bool, settings: Settings, link: Link
    ) -> None:
        self._folder = folder
        self._float32 = float32
        self._settings = settings
        self._link = link
        self._hosts = split.hosts
        self.mode = split.mode
        self._ending = threading.Lock()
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
        join = messages.Join(backend, variables, files, self.mode, self._float32, self._settings)
        self.broadcast(join)
        try:
            model = rank.join(self._folder, 0, join)
        except RuntimeError as error:
            self.fail(error)
        mx.clear_cache()
        self.ranks = [wire.Rank(hosts.hosts[0].ssh, os.getpid(), mx.get_active_memory())]
        return model

    def follower_traits(self) -> list[Traits]:
        """The other ranks' traits. It waits until they have loaded."""
        joined = [self._receive(peer, messages.Joined) for peer in self._peers]
        for peer, reply in zip(self._peers, joined, strict=True):
            self.ranks.append(wire.Rank(peer.host.ssh, reply.pid, reply.weight_bytes))
        return [reply.traits for reply in joined]

    def broadcast(self, command: messages.Command) -> None:
        data = wire.frame(command)
        for peer in self._peers:
            peer.send(data)

    def fail(self, error: Exception) -> NoReturn:
        """End the group because of an error on this rank."""
        time.sleep(_BLAME_SECONDS)
        self._end(f"failed as rank 0 ({describe(error)})")

    def _introduce(self) -> list[list[str]]:
        """Every rank's addresses, once it is sure that all have the same code and weights."""
        try:
            local = rank.introduce(self._folder, self._hosts.listening(0))
        except ServeError as error:
            message = f"--hostfile: the first host must be this machine, but {error}"
            raise ServeError(message, Fault.BROKEN_CHECKPOINT) from None
        for number, peer in enumerate(self._peers, start=1):
            folder = peer.host.model or portable(self._folder)
            peer.send(wire.frame(messages.Introduce(folder, self._hosts.listening(number))))
        addresses = [local.addresses]
        for peer in self._peers:
            other = self._receive(peer, messages.Introduced)
            if other.versions != local.versions:
                message = f"{peer.name} has {other.versions}, but this machine has {local.versions}"
                raise ServeError(message, Fault.BROKEN_CHECKPOINT)
            if other.fingerprint != local.fingerprint:
                message = f"{peer.name} has other weights than {self._folder}: copy them again"
                raise ServeError(message, Fault.BROKEN_CHECKPOINT)
            addresses.append(other.addresses)
        return addresses

    def _receive(self, peer: Peer, expected: type[T]) -> T:
        while True:
            memory = peer.memory
            with contextlib.suppress(queue.Empty):
                reply = peer.replies.get(timeout=messages.HEARTBEAT_SECONDS * 2)
                assert isinstance(reply, expected)
                return reply
            # The front sees only this process, and would take a slow follower's load for a stall.
            if peer.memory != memory:
                self._link.send([(wire.NO_CHANNEL, Heartbeat())])

    def _watch(self) -> None:
        """End the group if a follower falls silent.

        Time is counted in ticks and not by a clock, so this machine's sleep is not silence.
        """
        # Sooner than the front would end this process, since the front cannot name the rank.
        seconds = self._settings.stall_timeout / 2
        while True:
            time.sleep(messages.HEARTBEAT_SECONDS)
            for peer in self._peers:
                if peer.silence is not None:
                    peer.silence += 1
                    if (peer.silence - 1) * messages.HEARTBEAT_SECONDS > seconds:
                        self._end(f"lost {peer.name}, which was silent for {seconds:g} s")

    def _end(self, cause: str) -> NoReturn:
        """Report the first cause, and exit. Followers end when they find their input closed."""
        with self._ending:
            self._link.send([(wire.NO_CHANNEL, wire.Failed(cause, Fault.INTERNAL, None))])
            os._exit(1)
