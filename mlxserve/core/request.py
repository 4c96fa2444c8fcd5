"""The neutral request, which every dialect and the CLI translate into."""

from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "developer", "user", "assistant"]


class Message(Struct, frozen=True):
    role: Role
    text: str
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
