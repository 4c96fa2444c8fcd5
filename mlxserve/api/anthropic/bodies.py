"""Anthropic's request body, and its translation to the neutral Request."""

from typing import Any, Literal

from msgspec import Struct

from mlxserve.api import options
from mlxserve.api.anthropic.messages import AnthropicMessage, Block, MessageTranslator
from mlxserve.api.options import Choice, Count, Limit, Probability, Schema, Temperature, unsupported
from mlxserve.core.request import ChatPrompt, Effort, Reasoning, Request, Tools

_CHOICES: dict[str, Choice] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class ClientTool(Struct):
    """An item of `tools`."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    """The `thinking` field."""

    type: str
    budget_tokens: Count | None = None


class OutputFormat(Struct):
    """A request for structured output."""

    type: str
    schema: Schema | None = None


class OutputConfig(Struct):
    """The `output_config` field."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Struct, kw_only=True):
    """The body of /v1/messages."""

    model: str | None = None
    messages: list[AnthropicMessage]
    system: str | list[Block] | None = None
    max_tokens: Count | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Limit | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    cache_salt: str | None = None
    mcp_servers: list[Any] | None = None

    def request(self) -> Request:
        options.require_messages(self.messages)
        if self.mcp_servers:
            raise unsupported("mcp_servers")
        tools, config = self._tools(), self.output_config or OutputConfig()
        translator = MessageTranslator(tools.offered)
        messages = translator.system(self.system)
        for number, turn in enumerate(self.messages):
            messages += translator.message(turn, f"messages[{number}]")
        continues = messages[-1].role == "assistant" and not messages[-1].calls

        constraint = None
        if format := config.format or self.output_format:
            where = "output_config.format" if config.format else "output_format"
            constraint = options.json_format(where, format.type, format.schema, "schema")
        # As at Anthropic, reasoning is off by default: clients take the first block for text.
        reasoning = Reasoning(enabled=False)
        if self.thinking and self.thinking.type != "disabled":
            reasoning = Reasoning(True, config.effort, self.thinking.budget_tokens)
        return Request(
            prompts=[ChatPrompt(messages, {}, tools, reasoning, continues)],
            sampling=options.given(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
            ),
            max_tokens=self.max_tokens,
            stop=options.stop_strings(self.stop_sequences),
            constraint=constraint,
            cache_salt=self.cache_salt,
        )

    def _tools(self) -> Tools:
        """Translate the client's tools. Those with another type are Anthropic's, with no schema."""
        offered = [
            options.tool(
                f"tools[{number}].input_schema",
                tool.name,
                tool.description,
                tool.input_schema,
                tool.strict,
                deferred=bool(tool.defer_loading) and not self._has_hosted_search(),
            )
            for number, tool in enumerate(self.tools or [])
            if tool.type in (None, "custom")
        ]
        choice = self.tool_choice or ToolChoice()
        only = [choice.name] if choice.type == "tool" else []
        parallel = not only and not choice.disable_parallel_tool_use
        return options.tools(offered, _CHOICES[choice.type], only, parallel)

    def _has_hosted_search(self) -> bool:
        """Whether the client relies on Anthropic's tool search.

        We run no such search, so the model could never find a tool that was deferred.
        """
        return any((tool.type or "").startswith("tool_search") for tool in self.tools or [])
