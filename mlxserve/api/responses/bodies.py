"""The Responses API's request body, and its translation to the neutral Request."""

from typing import Any

import msgspec
from msgspec import Struct

from mlxserve.api import options
from mlxserve.api.answer import Json
from mlxserve.api.options import (
    Choice,
    Count,
    Probability,
    Schema,
    Temperature,
    TopLogprobs,
    unsupported,
)
from mlxserve.api.responses.items import InputItem
from mlxserve.core.errors import ServeError
from mlxserve.core.request import ChatPrompt, Effort, Message, Reasoning, Request, Tool, Tools


class CustomToolFormat(Struct, omit_defaults=True):
    """The grammar of a custom tool's input."""

    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponseTool(Struct, omit_defaults=True):
    """An item of `tools`."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None

    def neutral(self, where: str) -> Tool:
        if self.type == "function":
            field = f"{where}.parameters"
            return options.tool(field, self.name, self.description, self.parameters, self.strict)
        # Models know only functions, so a custom tool is one whose parameter is its text.
        text: Schema = {"type": "string", "description": "The tool's whole input, as plain text"}
        grammar = self.format.definition if self.format else None
        is_regex = bool(self.format and self.format.syntax == "regex" and grammar)
        if is_regex:
            text["pattern"] = f"^(?:{grammar})$"
        elif grammar:
            text["description"] += f", in this grammar:\n{grammar}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return options.tool(f"{where}.format", self.name, self.description, schema, is_regex)


class ResponseToolChoice(Struct, omit_defaults=True):
    """A `tool_choice` that names one tool, or a subset of them."""

    type: str
    name: str | None = None
    mode: Choice | None = None
    tools: list[ResponseTool] | None = None


class TextFormat(Struct):
    """A request for plain text or structured output."""

    type: str = "text"
    schema: Schema | None = None


class TextOptions(Struct):
    """The `text` field."""

    format: TextFormat | None = None


class ReasoningOptions(Struct):
    """The `reasoning` field."""

    effort: Effort | None = None


class ResponsesBody(Struct, kw_only=True):
    """The body of /v1/responses."""

    model: str | None = None
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool | None = None
    store: bool | None = None
    max_output_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_logprobs: TopLogprobs | None = None
    include: list[str] | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Choice | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None

    @property
    def items(self) -> list[InputItem]:
        return (
            [InputItem(role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input or []
        )

    @property
    def usable_tools(self) -> dict[int, ResponseTool]:
        """The function and custom tools, by index. Others, such as `web_search`, are skipped."""
        numbered = enumerate(self.tools or [])
        return {number: tool for number, tool in numbered if tool.type in ("function", "custom")}

    def request(self, conversation: list[Message]) -> Request:
        """Translate the body, given its whole conversation as the store has resolved it."""
        for name in ("background", "conversation", "prompt"):
            if getattr(self, name):
                raise unsupported(name)
        system = [Message("system", [self.instructions])] if self.instructions else []
        if not conversation and not system:
            raise ServeError("`input` is empty: it needs at least one item", field="input")
        reasoning = Reasoning(effort=self.reasoning.effort if self.reasoning else None)
        template_kwargs = self.chat_template_kwargs or {}
        format = self.text.format if self.text and self.text.format else TextFormat()
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        return Request(
            prompts=[
                ChatPrompt([*system, *conversation], template_kwargs, self._tools(), reasoning)
            ],
            sampling=options.given(temperature=self.temperature, top_p=self.top_p),
            cache_salt=self.cache_salt,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs or 0 if with_logprobs else None,
            constraint=options.json_format("text.format", format.type, format.schema, "schema"),
        )

    def echo(self) -> Json:
        """Return the fields that a response repeats from its request."""
        names = (
            "instructions",
            "max_output_tokens",
            "previous_response_id",
            "temperature",
            "top_p",
        )
        return {name: getattr(self, name) for name in names} | {
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": msgspec.to_builtins(self.tool_choice or "auto"),
            "tools": msgspec.to_builtins(list(self.usable_tools.values())),
        }

    def _tools(self) -> Tools:
        offered = [tool.neutral(f"tools[{number}]") for number, tool in self.usable_tools.items()]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if not isinstance(choice, ResponseToolChoice):
            return options.tools(offered, choice or "auto", [], parallel)
        if choice.type == "allowed_tools":
            names = [tool.name for tool in choice.tools or [] if tool.name]
            return options.tools(
                offered, choice.mode or "auto" if names else "none", names, parallel
            )
        return options.tools(offered, "required", [choice.name or choice.type], parallel=False)
