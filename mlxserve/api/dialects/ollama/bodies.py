"""Ollama's request bodies, and their translation to the neutral Request."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Raw
from msgspec.structs import replace

from mlxserve.api.dialects.logits import LogitsFields
from mlxserve.api.dialects.models import ModelBody
from mlxserve.api.dialects.ollama.context import from_context
from mlxserve.api.dialects.ollama.messages import OllamaMessage, image_sources, neutral_messages
from mlxserve.api.dialects.openai.tools import ChatTool, neutral_tools
from mlxserve.api.dialects.openai.unsupported import refuse_unsupported
from mlxserve.api.dialects.options import (
    Count,
    Factor,
    Limit,
    Penalty,
    Probability,
    Schema,
    Temperature,
    TopLogprobs,
    given,
    num_alternatives,
    stop_strings,
    unsupported,
)
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.request import (
    NO_LIMIT,
    ChatPrompt,
    Constraint,
    Effort,
    Message,
    Prompt,
    Reasoning,
    Request,
    TextPrompt,
)
from mlxserve.settings.units import parse_duration

# Go writes a duration in several parts, as 1h30m.
_DURATION_PART = re.compile(r"[\d.]+[^\d.]*")
# A longer keep-alive means for ever, since its expiry could not be written as a date.
_FOREVER_SECONDS = 10**9


def _parse_go_duration(text: str) -> float:
    parts = _DURATION_PART.findall(text[:100])
    if not parts or "".join(parts) != text.removeprefix("-"):
        raise ValueError("expected a duration such as 30, 30s or 5m")
    seconds = sum(map(parse_duration, parts))
    return -seconds if text.startswith("-") else seconds


class OllamaOptions(LogitsFields, kw_only=True):
    """The `options` field: sampling parameters and limits."""

    # -1 is no limit, and -2 is "until the context is full".
    num_predict: Annotated[int, Meta(ge=-2, lt=2**31)] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Limit | None = None
    min_p: Probability | None = None
    repeat_penalty: Factor | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: list[str] | str | None = None

    def token_limit(self) -> int | None:
        if not self.num_predict:
            return None
        return NO_LIMIT if self.num_predict < 0 else self.num_predict

    def sampling(self) -> dict[str, int | float]:
        refuse_unsupported(self)
        return given(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )


class OllamaBody(ModelBody, kw_only=True):
    """The fields of every request that uses a model."""

    keep_alive: float | str | None = None

    def keep_alive_seconds(self) -> float | None:
        """Parse `keep_alive`. None means for ever."""
        seconds = self.keep_alive or 0.0
        if isinstance(seconds, str):
            try:
                seconds = _parse_go_duration(seconds.strip())
            except ValueError as error:
                raise field_error("keep_alive", f": {error}") from None
        return seconds if 0 <= seconds < _FOREVER_SECONDS else None

    @property
    def sets_keep_alive(self) -> bool:
        return self.keep_alive not in (None, "")


class OllamaGenerationBody(OllamaBody, kw_only=True):
    """The fields that /api/chat and /api/generate share."""

    stream: bool | None = None
    options: OllamaOptions | None = None
    format: Literal["", "json"] | Schema | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def request(self) -> Request | None:
        """Translate the body. None means no prompt, which asks only to load or unload the model."""
        prompt = self._prompt()
        if prompt is None:
            return None
        options = self.options or OllamaOptions()
        schema = {"type": "object"} if self.format == "json" else self.format
        return Request(
            prompts=[prompt],
            sampling=options.sampling(),
            logits_options=options.logits_options(),
            seed=options.seed,
            max_tokens=options.token_limit(),
            stop=stop_strings(options.stop),
            logprobs=num_alternatives(self.logprobs, self.top_logprobs),
            constraint=Constraint("format", "json", schema) if schema else None,
        )

    def _reasoning(self) -> Reasoning:
        if isinstance(self.think, str):
            return Reasoning(effort=self.think)
        return Reasoning(enabled=self.think)

    def _prompt(self) -> Prompt | None:
        raise NotImplementedError


class OllamaChatBody(OllamaGenerationBody, kw_only=True):
    """The body of /api/chat."""

    messages: list[OllamaMessage] | None = None
    tools: list[ChatTool] | None = None

    def _prompt(self) -> Prompt | None:
        if not self.messages:
            return None
        messages = neutral_messages(self.messages)
        last = messages[-1]
        # Some clients end with the empty message that they are about to fill.
        is_empty = not any(last.parts) and not last.calls
        if last.role == "assistant" and is_empty and len(messages) > 1:
            messages.pop()
        continues = messages[-1].role == "assistant" and not messages[-1].calls
        # Ollama has only functions, and its Go client sends an empty type if given none.
        functions = [replace(tool, type=tool.type or "function") for tool in self.tools or []]
        tools = neutral_tools(functions, None, None)
        return ChatPrompt(messages, {}, tools, self._reasoning(), continues)


class OllamaGenerateBody(OllamaGenerationBody, kw_only=True):
    """The body of /api/generate."""

    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: list[Raw] | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[int] | None = None

    def _prompt(self) -> Prompt | None:
        # Editors send this template to mean no template.
        bare = re.sub(r"[\s-]", "", self.template or "") == "{{.Prompt}}"
        if self.template and not bare:
            raise unsupported("template", ": write out the prompt, and set `raw`")
        if not (self.prompt or self.images or self.suffix):
            return None
        text, images = self.prompt or "", image_sources(self.images, "images")
        if not (self.raw or bare or self.suffix):
            messages = from_context(self.context or [])
            if self.system:
                # A new system prompt takes the place of the old one.
                turns = [message for message in messages if message.role != "system"]
                messages = [Message("system", [self.system]), *turns]
            messages.append(Message("user", [*images, text]))
            return ChatPrompt(messages, reasoning=self._reasoning())
        for field in ("system", "images", "context"):
            if getattr(self, field):
                raise unsupported(field, " with `raw` or `suffix`")
        return TextPrompt(text, self.suffix)


class OllamaEmbedBody(OllamaBody, kw_only=True):
    """The body of /api/embed."""

    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Count | None = None

    def request(self) -> EncodeRequest | None:
        if not self.input:
            return None
        return EncodeRequest(
            inputs=[self.input] if isinstance(self.input, str) else list(self.input),
            truncate=self.truncate is not False,
            dimensions=self.dimensions,
            normalize=True,
        )


class OllamaEmbeddingsBody(OllamaBody, kw_only=True):
    """The body of /api/embeddings, the older route that takes one text."""

    prompt: str | None = None

    def request(self) -> EncodeRequest | None:
        if not self.prompt:
            return None
        return EncodeRequest(inputs=[self.prompt], where="prompt", truncate=True)
