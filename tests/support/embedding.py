"""Runs embedding and rerank requests without a server."""

import mlx.core as mx
import numpy as np

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox
from mlxserve.worker.tasks.embed.task import EmbedTask


class Driver:
    """Drives an EmbedTask as the worker does, on one thread."""

    def __init__(self, folder, **settings):
        name = Entry.at(folder.name, folder).task
        self.task = EmbedTask(wire.Open(str(folder), Settings(**settings), name), Device(mx))
        self.task.load(link=None)
        self.answers = {}

    def start(self, channel, **request):
        job, _ = self.task.prepare(wire.Prepare(EncodeRequest(**request)), {})
        self.task.add(channel, job, Outbox(self.task.cancel))

    def finish(self, channel):
        while channel not in self.answers:
            outbox = Outbox(self.task.cancel)
            self.task.step(outbox)
            self.answers |= outbox.answers
        return np.array([np.frombuffer(row, "<f4") for row in self.answers.pop(channel).rows])

    def encode(self, inputs, **request):
        self.start(0, inputs=inputs, **request)
        return self.finish(0)
