"""Anthropic's request body, and its translation to the neutral Request."""

from typing import Any, Literal

from msgspec import Struct

from mlxserve.api import options
from mlxserve.api.anthropic.messages import Block, Reader, Turn
from mlxserve.api.options import Choice, Count, Limit, Schema, Share, Temperature, unsupported
from mlxserve.core.errors import ServeError
from mlxserve.core.request import ChatPrompt, Effort, Reasoning, Request, Tools

_CHOICES: dict[str, Choice] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class ClientTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(Struct):
    type: str
    schema: Schema | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Struct, kw_only=True):
    model: str | None = None
    messages: list[Turn]
    system: str | list[Block] | None = None
    max_tokens: Count | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Limit | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    cache_salt: str | None = None
    mcp_servers: list[Any] | None = None

    def request(self) -> Request:
        if not self.messages:
            raise ServeError("`messages` is empty: it needs at least one", field="messages")
        if self.mcp_servers:
            raise unsupported("mcp_servers")
        tools, config = self._tools(), self.output_config or OutputConfig()
        reader = Reader(tools.offered)
        messages = reader.system(self.system)
        for number, turn in enumerate(self.messages):
            messages += reader.turn(turn, f"messages[{number}]")
        continues = messages[-1].role == "assistant" and not messages[-1].calls

        constraint = None
        if format := config.format or self.output_format:
            where = "output_config.format" if config.format else "output_format"
            constraint = options.json_format(where, format.type, format.schema, "schema")
        # As at Anthropic, it is off unless asked for: clients take the first block for text.
        reasoning = Reasoning(enabled=False)
        if self.thinking and self.thinking.type != "disabled":
            reasoning = Reasoning(True, config.effort, self.thinking.budget_tokens)
        return Request(
            prompts=[ChatPrompt(messages, {}, tools, reasoning, continues)],
            sampling=options.given(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
            ),
            max_tokens=self.max_tokens,
            stop=list(filter(None, self.stop_sequences or [])),
            constraint=constraint,
            cache_salt=self.cache_salt,
        )

    def _tools(self) -> Tools:
        """Those with a type of their own are Anthropic's, and come with no schema."""
        offered = [
            options.tool(
                f"tools[{number}].input_schema",
                each.name,
                each.description,
                each.input_schema,
                each.strict,
                deferred=bool(each.defer_loading) and not self._has_hosted_search(),
            )
            for number, each in enumerate(self.tools or [])
            if each.type in (None, "custom")
        ]
        choice = self.tool_choice or ToolChoice()
        only = [choice.name] if choice.type == "tool" else []
        parallel = not only and not choice.disable_parallel_tool_use
        return options.tools(offered, _CHOICES[choice.type], only, parallel)

    def _has_hosted_search(self) -> bool:
        """We run no such search, so the model could never find what is deferred."""
        return any((each.type or "").startswith("tool_search") for each in self.tools or [])
