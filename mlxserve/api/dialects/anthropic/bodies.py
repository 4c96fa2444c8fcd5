"""Anthropic's request body, and its translation to the neutral Request."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.anthropic.messages import (
    MESSAGES_HISTORY,
    AnthropicMessage,
    Block,
    ClientTool,
    MessageTranslator,
)
from mlxserve.api.dialects.options import (
    Choice,
    Count,
    Limit,
    Probability,
    Schema,
    Temperature,
    unsupported,
)
from mlxserve.protocol.request import (
    ChatPrompt,
    Constraint,
    Effort,
    Reasoning,
    Request,
    Tool,
    Tools,
)

_CHOICES: dict[str, Choice] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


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
    # Ours, as in OpenAI's APIs.
    strict: bool | None = None


class OutputConfig(Struct):
    """The `output_config` field."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Struct, kw_only=True):
    """The body of /v1/messages."""

    history: ClassVar = MESSAGES_HISTORY

    model: str | None = None
    messages: list[AnthropicMessage]
    system: str | list[Block] | None = None
    # 0 fills the prefix cache, and generates nothing.
    max_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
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
    cache_prompt: bool | None = None
    mcp_servers: list[Any] | None = None

    def request(self, has_reasoning_default: bool) -> Request:
        """Translate the body, for a model whose settings may say whether it reasons."""
        options.require_messages(self.messages)
        if self.mcp_servers:
            raise unsupported("mcp_servers")
        translator = MessageTranslator(self._offered())
        messages = translator.system(self.system) + translator.conversation(self.messages)
        tools = self._tools(translator.tools)
        continues = messages[-1].role == "assistant" and not messages[-1].calls
        reasoning = self._reasoning(has_reasoning_default)
        return Request(
            prompts=[ChatPrompt(messages, {}, tools, reasoning, continues)],
            sampling=options.given(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
            ),
            max_tokens=self.max_tokens,
            stop=options.stop_strings(self.stop_sequences),
            constraint=self._constraint(),
            cache_salt=self.cache_salt,
            reads_cache=self.cache_prompt is not False,
        )

    def _constraint(self) -> Constraint | None:
        if self.output_config and self.output_config.format:
            where, format = "output_config.format", self.output_config.format
        elif self.output_format:
            where, format = "output_format", self.output_format
        else:
            return None
        return options.json_format(where, format.type, format.schema, "schema", format.strict)

    def _reasoning(self, has_default: bool) -> Reasoning:
        if self.thinking is None and has_default:
            return Reasoning()
        # As at Anthropic, reasoning is off by default: clients expect the first block to be text.
        if self.thinking is None or self.thinking.type == "disabled":
            return Reasoning(enabled=False)
        config = self.output_config or OutputConfig()
        return Reasoning(True, config.effort, self.thinking.budget_tokens)

    def _offered(self) -> list[Tool]:
        defers = not self._has_hosted_search()
        return [
            tool
            for number, given in enumerate(self.tools or [])
            for tool in given.neutral(f"tools[{number}]", defers and bool(given.defer_loading))
        ]

    def _tools(self, offered: list[Tool]) -> Tools:
        choice = self.tool_choice or ToolChoice()
        only = [choice.name] if choice.type == "tool" else []
        parallel = not only and not choice.disable_parallel_tool_use
        missing = [
            options.vendors_tool(f"tools[{number}]", tool.name or tool.type)
            for number, tool in enumerate(self.tools or [])
            if tool.type and tool.type != "custom" and not tool.is_search
        ]
        return options.tools(offered, _CHOICES[choice.type], only, parallel, missing)

    def _has_hosted_search(self) -> bool:
        """Whether the client relies on Anthropic's tool search.

        We run no such search, so the model could never find a tool that was deferred.
        """
        return any(tool.is_search for tool in self.tools or [])
