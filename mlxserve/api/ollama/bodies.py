"""Ollama's request bodies, and their translation to the neutral Request."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Raw
from msgspec.structs import replace

from mlxserve.api.models import Named
from mlxserve.api.ollama.messages import OllamaMessage, neutral_messages, pictures
from mlxserve.api.openai.tools import ChatTool, neutral_tools
from mlxserve.api.openai.unsupported import Refused, refuse_unsupported
from mlxserve.api.options import (
    Alternatives,
    Count,
    Factor,
    Limit,
    Penalty,
    Schema,
    Share,
    Temperature,
    given,
    unsupported,
)
from mlxserve.core.encoding import EncodeRequest
from mlxserve.core.errors import ServeError
from mlxserve.core.request import (
    ChatPrompt,
    Constraint,
    Effort,
    Message,
    Prompt,
    Reasoning,
    Request,
    TextPrompt,
)
from mlxserve.core.units import parse_duration

# Go writes a duration in several parts, as 1h30m.
_PART = re.compile(r"[\d.]+[^\d.]*")
# Beyond this a time has no date.
_FOR_EVER = 10**9


class Options(Refused, kw_only=True):
    # -1 is no limit, and -2 is "until the context is full".
    num_predict: Annotated[int, Meta(ge=-2, lt=2**31)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Limit | None = None
    min_p: Share | None = None
    repeat_penalty: Factor | None = None
    repeat_last_n: Limit | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: list[str] | str | None = None

    def sampling(self) -> dict[str, int | float]:
        # Ollama has one window for all three penalties, and a window of 0 turns them off.
        if self.repeat_last_n == 0:
            off = {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
            return replace(self, repeat_last_n=None, **off).sampling()
        repeats = (self.repeat_penalty or 1) != 1
        refuse_unsupported(self, bool(repeats or self.presence_penalty or self.frequency_penalty))
        return given(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )


class Body(Named, kw_only=True):
    keep_alive: float | str | None = None

    def seconds_alive(self) -> float | None:
        """None is for ever."""
        seconds = self.keep_alive or 0.0
        if isinstance(seconds, str):
            text = seconds.strip()
            parts = _PART.findall(text[:100])
            try:
                if "".join(parts) != text.removeprefix("-") or not parts:
                    raise ValueError("expected a duration such as 30, 30s or 5m")
                seconds = sum(map(parse_duration, parts)) * (-1 if text[0] == "-" else 1)
            except ValueError as error:
                raise ServeError(f"`keep_alive`: {error}", field="keep_alive") from None
        return seconds if 0 <= seconds < _FOR_EVER else None

    @property
    def sets_keep_alive(self) -> bool:
        return self.keep_alive not in (None, "")


class Generating(Body, kw_only=True):
    stream: bool | None = None
    options: Options | None = None
    format: Literal["", "json"] | Schema | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def request(self) -> Request | None:
        """None if there is nothing to answer, which is how a model is loaded or unloaded."""
        if (prompt := self._prompt()) is None:
            return None
        options = self.options or Options()
        stops = [options.stop] if isinstance(options.stop, str) else options.stop or []
        schema = {"type": "object"} if self.format == "json" else self.format
        return Request(
            prompts=[prompt],
            sampling=options.sampling(),
            seed=None if options.seed == -1 else options.seed,
            max_tokens=max(options.num_predict or 0, 0) or None,
            stop=[stop for stop in stops if stop],
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            constraint=Constraint("format", "json", schema) if schema else None,
        )

    def _reasoning(self) -> Reasoning:
        if isinstance(self.think, str):
            return Reasoning(effort=self.think)
        return Reasoning(enabled=self.think)

    def _prompt(self) -> Prompt | None:
        raise NotImplementedError


class ChatBody(Generating, kw_only=True):
    messages: list[OllamaMessage] | None = None
    tools: list[ChatTool] | None = None

    def _prompt(self) -> Prompt | None:
        if not self.messages:
            return None
        messages = neutral_messages(self.messages)
        last = messages[-1]
        # Some clients end with the empty message that they are about to fill.
        if last.role == "assistant" and not (any(last.parts) or last.calls) and messages[1:]:
            messages.pop()
        continues = messages[-1].role == "assistant" and not messages[-1].calls
        # Ollama has only functions, and its Go client sends an empty type if given none.
        functions = [replace(each, type=each.type or "function") for each in self.tools or []]
        tools = neutral_tools(functions, None, None)
        return ChatPrompt(messages, {}, tools, self._reasoning(), continues)


class GenerateBody(Generating, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: list[Raw] | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[int] | None = None

    def _prompt(self) -> Prompt | None:
        if self.context:
            raise unsupported("context", ": send the conversation to /api/chat")
        # Editors send this one to mean no template.
        bare = re.sub(r"[\s-]", "", self.template or "") == "{{.Prompt}}"
        if self.template and not bare:
            raise unsupported("template", ": write out the prompt, and set `raw`")
        if not (self.prompt or self.images or self.suffix):
            return None
        text, shown = self.prompt or "", pictures(self.images, "images")
        if not (self.raw or bare or self.suffix):
            system = [Message("system", [self.system])] if self.system else []
            messages = [*system, Message("user", [*shown, text])]
            return ChatPrompt(messages, reasoning=self._reasoning())
        if self.system or shown:
            raise unsupported("system" if self.system else "images", " with `raw` or `suffix`")
        return TextPrompt(text, self.suffix)


class EmbedBody(Body, kw_only=True):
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


class EmbeddingsBody(Body, kw_only=True):
    """Of the older route, which takes one text."""

    prompt: str | None = None

    def request(self) -> EncodeRequest | None:
        if not self.prompt:
            return None
        return EncodeRequest(inputs=[self.prompt], where="prompt", truncate=True)
