"""The Responses API's request body, and its translation to the neutral Request."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.answer import Json
from mlxserve.api.dialects.options import (
    Choice,
    Count,
    Probability,
    Temperature,
    TopLogprobs,
    unsupported,
)
from mlxserve.api.dialects.responses.conversation import Conversation
from mlxserve.api.dialects.responses.items import (
    RESPONSES_HISTORY,
    InputItem,
    ReasoningOptions,
    TextFormat,
    TextOptions,
)
from mlxserve.api.dialects.responses.tools import ResponseTool, Toolset
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request, Tools


class ResponseToolChoice(ResponseTool, omit_defaults=True):
    """A `tool_choice` that names one tool, or in `tools` a subset of them."""

    mode: Choice | None = None


class ResponsesBody(Struct, kw_only=True):
    """The body of /v1/responses."""

    history: ClassVar = RESPONSES_HISTORY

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
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None
    return_progress: bool | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None

    @property
    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem(role="user", content=self.input)]
        return self.input or []

    def translated(self, items: list[InputItem]) -> Conversation:
        """Translate the whole conversation, as the store has resolved it. It ends with `input`."""
        conversation = Conversation(
            Toolset.of(self.tools or []),
            self.text or TextOptions(),
            self.reasoning or ReasoningOptions(),
        )
        num_earlier = len(items) - len(self.items)
        for item in items[:num_earlier]:
            conversation.add(item, "previous_response_id")
        for index, item in enumerate(items[num_earlier:]):
            conversation.add(item, f"input[{index}]")
        return conversation

    def request(self, conversation: Conversation) -> Request:
        for name in ("background", "conversation", "prompt"):
            if getattr(self, name):
                raise unsupported(name)
        system = [Message("system", [self.instructions])] if self.instructions else []
        if not conversation.messages and not system:
            raise field_error("input", "is empty: it needs at least one item")
        tools = self._tools(conversation)
        reasoning = Reasoning(effort=conversation.effort)
        template_kwargs = self.chat_template_kwargs or {}
        format = conversation.format or TextFormat()
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        return Request(
            prompts=[
                ChatPrompt([*system, *conversation.messages], template_kwargs, tools, reasoning)
            ],
            sampling=options.given(temperature=self.temperature, top_p=self.top_p),
            cache_salt=self.cache_salt,
            reads_cache=self.cache_prompt is not False,
            max_tokens=self.max_output_tokens,
            logprobs=options.num_alternatives(bool(with_logprobs), self.top_logprobs),
            constraint=options.json_format(
                "text.format", format.type or "text", format.schema, "schema", format.strict
            ),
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
            "tools": msgspec.to_builtins(
                [tool for tool in self.tools or [] if tool.is_run_by_client]
            ),
            "text": {"format": {"type": "text"}} | msgspec.to_builtins(self.text or TextOptions()),
            "reasoning": msgspec.to_builtins(self.reasoning or ReasoningOptions()),
            "truncation": self.truncation or "disabled",
            "store": self.store is not False,
        }

    def _tools(self, conversation: Conversation) -> Tools:
        toolset = conversation.tools
        choice = self.tool_choice
        parallel = self.parallel_tool_calls
        mode: Choice
        only: list[str] = []
        if not isinstance(choice, ResponseToolChoice):
            mode = choice or "auto"
            if conversation.withdrawn:
                only = [name for name in toolset.calls if name not in conversation.withdrawn]
                if not only:
                    mode = "none"
        elif choice.type == "allowed_tools":
            mode = choice.mode or "auto"
            only = [name for tool in choice.tools or [] for name in toolset.names(tool)]
            if not only:
                mode = "none"
        else:
            mode = "required"
            only = toolset.names(choice) or [choice.type]
            parallel = False
        return options.tools(toolset.offered, mode, only, parallel, toolset.missing)
