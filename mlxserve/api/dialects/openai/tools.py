"""The tools of a chat completion, and the fields in which servers ask for structured output."""

from typing import Annotated

from msgspec import Meta, Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.options import Choice, Schema, required, unsupported
from mlxserve.protocol.errors import ServeError, Wording
from mlxserve.protocol.request import Constraint, Tool, Tools

Choices = Annotated[list[str], Meta(min_length=1)]


class FunctionDefinition(Struct):
    """A tool's name, description and schema."""

    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ChatTool(Struct):
    """An item of `tools`."""

    type: str = "function"
    function: FunctionDefinition | None = None

    def neutral(self, where: str) -> Tool:
        """Translate a tool that the client runs."""
        if self.type == "custom":
            raise unsupported(f"{where}.type", " as 'custom' here: use /v1/responses")
        function = self.function
        if function is None:
            raise required(f"{where}.function")
        field = f"{where}.function.parameters"
        return options.tool(
            field, function.name, function.description, function.parameters, function.strict
        )


class AllowedTools(Struct):
    """A subset of the tools that the model may call."""

    mode: Choice
    tools: list[ChatTool]


class ChatToolChoice(ChatTool):
    """A `tool_choice` that names one function, or a subset of them."""

    allowed_tools: AllowedTools | None = None


def neutral_tools(
    listed: list[ChatTool] | None, choice: Choice | ChatToolChoice | None, parallel: bool | None
) -> Tools:
    """Translate `tools`, `tool_choice` and `parallel_tool_calls`."""
    offered, missing = [], []
    for index, given in enumerate(listed or []):
        where = f"tools[{index}]"
        if given.type in ("function", "custom"):
            offered.append(given.neutral(where))
        else:
            missing.append(options.vendors_tool(where, given.type))
    if not isinstance(choice, ChatToolChoice):
        return options.tools(offered, choice or "auto", [], parallel, missing)
    if choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools if tool.function]
        mode = choice.allowed_tools.mode if names else "none"
        return options.tools(offered, mode, names, parallel, missing)
    if choice.function is None:
        raise required("tool_choice.function")
    return options.tools(
        offered, "required", [choice.function.name], parallel=False, missing=missing
    )


class NamedSchema(Struct):
    """The `json_schema` of a response format."""

    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    """The `response_format` field."""

    type: str = "text"
    json_schema: NamedSchema | None = None
    # llama-server takes the schema here.
    schema: Schema | None = None

    def neutral(self) -> Constraint | None:
        named = self.json_schema or NamedSchema(self.schema)
        return options.json_format(
            "response_format", self.type, named.schema, "json_schema.schema", named.strict
        )


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's `structured_outputs` field."""

    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def neutral(self, prefix: str) -> list[Constraint]:
        schema = {"type": "object"} if self.json_object else self.json
        found = [
            Constraint(f"{prefix}json", "json", schema),
            Constraint(f"{prefix}regex", "regex", self.regex),
            Constraint(f"{prefix}choice", "choice", self.choice),
            Constraint(f"{prefix}grammar", "grammar", self.grammar or None),
        ]
        return [constraint for constraint in found if constraint.value is not None]


def only_one(constraints: list[Constraint]) -> Constraint | None:
    """Return the constraint, if any, and refuse a request that has several."""
    if len(constraints) > 1:
        first, second = (constraint.where for constraint in constraints[:2])
        wording = Wording(f"`{second}`", " cannot be used together", lead=f"`{first}` and ")
        raise ServeError(wording, field=second)
    return constraints[0] if constraints else None
