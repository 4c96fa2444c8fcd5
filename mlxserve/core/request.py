"""The neutral request, which every dialect and the CLI translate into."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from mlxserve.core.parts import Clip, Media, Part, Picture, Sound, Source

T = TypeVar("T")
Role = Literal["system", "developer", "user", "assistant"]


class Message(Struct, frozen=True):
    role: Role
    parts: list[Part]
    name: str | None = None
    reasoning: str | None = None


class ChatPrompt(Struct, frozen=True, tag=True):
    messages: list[Message]
    template_options: dict[str, Any] = {}


class TextPrompt(Struct, frozen=True, tag=True):
    text: str
    suffix: str | None = None


class TokenPrompt(Struct, frozen=True, tag=True):
    tokens: list[int]


Prompt = ChatPrompt | TextPrompt | TokenPrompt


class Sampling(Struct, frozen=True):
    """How tokens are drawn. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Request(Struct, frozen=True, kw_only=True):
    """Asks for `n` choices for each prompt. Choice i of prompt p has the index p * n + i."""

    prompts: list[Prompt]
    n: int = 1
    # The fields of Sampling that the caller set. The checkpoint supplies the others.
    sampling: dict[str, int | float] = {}
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    max_tokens: int | None = None
    stop: list[str] = []
    ignore_eos: bool = False
    # How many alternatives to report beside each token's log-probability; None for neither.
    logprobs: int | None = None

    def parts(self, kind: type[T]) -> list[T]:
        chats = (prompt for prompt in self.prompts if isinstance(prompt, ChatPrompt))
        parts = (part for chat in chats for message in chat.messages for part in message.parts)
        return [part for part in parts if isinstance(part, kind)]

    @property
    def media(self) -> list[Media]:
        return [*self.parts(Picture), *self.parts(Clip), *self.parts(Sound)]

    def with_media(self, decoded: Iterable[Part]) -> "Request":
        """The same request, with these in the places of its sources."""
        remaining = iter(decoded)

        def swapped(message: Message) -> Message:
            parts = [next(remaining) if isinstance(p, Source) else p for p in message.parts]
            return replace(message, parts=parts)

        prompts = [
            replace(each, messages=list(map(swapped, each.messages)))
            if isinstance(each, ChatPrompt)
            else each
            for each in self.prompts
        ]
        return replace(self, prompts=prompts)
