"""Holds a conversation over /v1/realtime, with the official client."""

import base64
import contextlib

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.speech import RATE, RealtimeClient, spoken

_SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


class Talker(RealtimeClient):
    """A conversation. Every event must fit the official client's types."""

    def next(self):
        event = super().next()
        # Those types allow only one sample rate.
        if "session" not in event:
            _SERVER_EVENT.validate_python(event)
        return event

    def configure(self, **settings):
        self.link.session.update(session={"type": "realtime", **settings})
        return self.until("session.updated")

    def add(self, **item):
        self.link.conversation.item.create(item=item)
        return self.until("conversation.item.done")["item"]

    def write(self, text):
        return self.add(type="message", role="user", content=[{"type": "input_text", "text": text}])

    def say(self, text, silence=1.0):
        self.append(np.concatenate([spoken(text), np.zeros(round(silence * RATE), "<i2")]))

    def respond(self, **options):
        self.link.response.create(response=options)
        return self.until("response.done")["response"]

    def refusal(self, **event):
        self.link.send(event)
        return self.until("error")["error"]

    def item(self, item_id):
        self.link.conversation.item.retrieve(item_id=item_id)
        return self.until("retrieved")["item"]

    def audio(self, response):
        deltas = self.of("output_audio.delta")
        own = [delta["delta"] for delta in deltas if delta["response_id"] == response["id"]]
        return b"".join(map(base64.b64decode, own))


@contextlib.contextmanager
def converse(server, model, **settings):
    """Open a conversation whose input is at 16 kHz."""
    with server.client.realtime.connect(model=model) as connection:
        talker = Talker(connection)
        assert talker.next()["session"]["type"] == "realtime"
        talker.configure(audio={"input": {"format": {"rate": RATE}}})
        if settings:
            talker.configure(**settings)
        yield talker


def words_of(response):
    """The text or the transcript of a response's first message."""
    (part,) = response["output"][0]["content"]
    return part.get("text", part.get("transcript"))
