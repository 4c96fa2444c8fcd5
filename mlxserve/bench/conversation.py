"""A chat of several turns, in which the server's own replies are sent back to it."""

from dataclasses import dataclass, field
from typing import Any

from mlxserve.bench.client import Client, Timing


@dataclass
class Conversation:
    """A client, and the history that it sends with each message."""

    client: Client
    history: list[dict[str, str]] = field(default_factory=list)

    async def say(self, message: str, max_tokens: int, **options: Any) -> Timing:
        """Take a turn, and add the message and its reply to the history."""
        reply = await self.client.chat(message, max_tokens, history=self.history, **options)
        self.history.append({"role": "user", "content": message})
        self.history.append({"role": "assistant", "content": reply.text})
        return reply
