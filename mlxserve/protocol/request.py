"""The dialect-neutral request, which every dialect and the CLI translate into."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from mlxserve.protocol.client import LOCAL
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.protocol.logits import LogitsOptions
from mlxserve.protocol.parts import Clip, Media, Part, Picture, Sound, Source
from mlxserve.settings.options import Effort as Effort

T = TypeVar("T")
Role = Literal["system", "developer", "user", "assistant", "tool"]
# The `max_tokens` of a request that asks for no limit. None would get the model's default one.
NO_LIMIT = 2**31 - 1


class ToolCall(Struct, frozen=True):
    """A tool call in an assistant's earlier message."""

    id: str
    name: str
    # JSON, though a client may send back anything.
    arguments: str


class Message(Struct, frozen=True):
    """One message of a chat."""

    role: Role
    parts: list[Part]
    name: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = []
    # The call that a tool's message answers.
    call_id: str | None = None


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    # Its schema's path in the request, for error messages.
    where: str
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False
    # The prompt does not list it, but a message may introduce it.
    deferred: bool = False


class Tools(Struct, frozen=True):
    """The tools on offer, and the rules for calling them."""

    offered: list[Tool] = []
    choice: Literal["auto", "none", "required"] = "auto"
    # If not empty, only these may be called. The prompt still lists all, so it stays cached.
    only: list[str] = []
    parallel: bool = True
    # A note for the model on each tool that was asked for, and that only its vendor can run.
    missing: list[str] = []

    @property
    def allowed(self) -> list[Tool]:
        """The tools that may be called in this reply."""
        if self.choice == "none":
            return []
        return [tool for tool in self.offered if not self.only or tool.name in self.only]


class Reasoning(Struct, frozen=True):
    """Controls for the model's reasoning. None leaves a choice to its chat template."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None


class Constraint(Struct, frozen=True):
    """A structured output constraint, which is enforced with a grammar."""

    where: str
    # A JSON schema, a regular expression, a list of strings, or a grammar in Lark or GBNF.
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    # A schema is refused unless all of it can be enforced.
    strict: bool = False


class ChatPrompt(Struct, frozen=True, tag=True):
    """Messages to render with the model's chat template."""

    messages: list[Message]
    template_options: dict[str, Any] = {}
    tools: Tools = Tools()
    reasoning: Reasoning = Reasoning()
    # The last message is the assistant's, and the reply continues it.
    continues: bool = False


class TextPrompt(Struct, frozen=True, tag=True):
    """Raw text to continue, with no chat template."""

    text: str
    suffix: str | None = None
    # Unless it is None, the prompt has a placeholder for each of these, in their order.
    media: list[Part] | None = None
    # Other files' names and texts. Unless it is None, an empty suffix asks for infill too.
    files: list[tuple[str, str]] | None = None


class TokenPrompt(Struct, frozen=True, tag=True):
    """A prompt that is already tokenized."""

    tokens: list[int]
    media: list[Part] | None = None


Prompt = ChatPrompt | TextPrompt | TokenPrompt


class Sampling(Struct, frozen=True):
    """Sampling parameters. The defaults leave the model's distribution unchanged."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class PromptScoring(Struct, frozen=True):
    """Asks for the log-probabilities of the prompt's own tokens."""

    alternatives: int = 0
    # The first position to score. Earlier ones may come from the prefix cache.
    start: int = 1


class AdapterRef(Struct, frozen=True):
    """Names a LoRA adapter, which the model's worker loads when a request first needs it."""

    folder: str
    # Changes with its files. The worker reads them again for a stamp that is new to it.
    stamp: int = 0


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """Asks for `n` choices for each prompt. Choice i of prompt p has the index p * n + i."""

    prompts: list[Prompt]
    n: int = 1
    # The fields of Sampling that the caller set. The checkpoint supplies the others.
    sampling: dict[str, int | float] = {}
    logit_bias: dict[int, float] = {}
    logits_options: LogitsOptions = LogitsOptions()
    seed: int | None = None
    # With 0, the prompt is computed and cached, and each choice finishes with no output.
    max_tokens: int | None = None
    # Until there are this many, no end token is sampled and no stop string counts.
    # None leaves it to the checkpoint.
    min_tokens: int | None = None
    stop: list[str] = []
    stop_tokens: list[int] = []
    # The stop string or stop token stays in the reply.
    keeps_stop: bool = False
    # The reply ends before a line that is indented less, or at a line break after this long.
    min_indent: int = 0
    line_seconds: float | None = None
    ignore_eos: bool = False
    # How many alternatives to report beside each token's log-probability; None for neither.
    logprobs: int | None = None
    # Deltas list every token, scored or not, and the model's end token too.
    lists_tokens: bool = False
    prompt_scoring: PromptScoring | None = None
    constraint: Constraint | None = None
    # The router sets it, from the model's name. No dialect does.
    adapter: AdapterRef | None = None
    # The router sets it, with `sent_by`. No dialect does.
    client: str = LOCAL
    cache_salt: str | None = None
    # If false, no cached prefix is read, and nothing of the request is written to the disk.
    reads_cache: bool = True
    # Higher goes first.
    priority: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise field_error("min_tokens", "is more than `max_tokens`")
        chats = (prompt for prompt in self.prompts if isinstance(prompt, ChatPrompt))
        if self.constraint and any(chat.continues for chat in chats):
            where = self.constraint.where
            cause = "cannot be enforced on an answer that the last message has begun"
            raise field_error(where, cause, Fault.UNSUPPORTED)

    def parts(self, kind: type[T]) -> list[T]:
        """Every part of this type, over all prompts."""
        return [
            part for prompt in self.prompts for part in _parts(prompt) if isinstance(part, kind)
        ]

    @property
    def media(self) -> list[Media]:
        return [*self.parts(Picture), *self.parts(Clip), *self.parts(Sound)]

    def sent_by(self, client: str) -> "Request":
        """A copy that shares cached prefixes and media only with this client's other requests."""
        return replace(self, client=client, cache_salt=_scoped(client, self.cache_salt))

    def with_media(self, decoded: Iterable[list[Part]]) -> "Request":
        """A copy in which each Source is replaced by the next parts of `decoded`."""
        remaining = iter(decoded)

        def replaced(parts: list[Part]) -> list[Part]:
            new_parts: list[Part] = []
            for part in parts:
                if isinstance(part, Source):
                    new_parts += next(remaining)
                else:
                    new_parts.append(part)
            return [_for_client(part, self.client) for part in new_parts]

        def in_prompt(prompt: Prompt) -> Prompt:
            if isinstance(prompt, ChatPrompt):
                messages = [replace(turn, parts=replaced(turn.parts)) for turn in prompt.messages]
                return replace(prompt, messages=messages)
            if prompt.media is None:
                return prompt
            return replace(prompt, media=replaced(prompt.media))

        return replace(self, prompts=list(map(in_prompt, self.prompts)))


def _scoped(client: str, name: str | None) -> str | None:
    """A name that a client chose, made different from any that another client could choose."""
    if client == LOCAL and "/" not in (name or ""):
        return name
    return f"{client}/{name or ''}"


def _for_client(part: Part, client: str) -> Part:
    """Add the client to a decoded part's id, so that no other gets its cached features."""
    if not isinstance(part, Media):
        return part
    uuid = _scoped(client, part.uuid)
    if uuid == part.uuid:
        return part
    if isinstance(part, Clip):
        return replace(part, uuid=uuid, frames=[replace(frame, uuid=uuid) for frame in part.frames])
    return replace(part, uuid=uuid)


def _parts(prompt: Prompt) -> list[Part]:
    if isinstance(prompt, ChatPrompt):
        return [part for message in prompt.messages for part in message.parts]
    return prompt.media or []
